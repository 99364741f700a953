"""Check a requirement: its name, then its version, its extras and, if asked, its import."""

from __future__ import annotations

from depcheck._cache import remembered
from depcheck._importing import import_if_present
from depcheck._locate import locate
from depcheck._names import is_import_name, public
from depcheck._requirement import Requirement
from depcheck._resolve import broken, resolve, resolve_distribution, title
from depcheck._status import Problem, Status, Subject
from depcheck._text import redact

TYPE_CHECKING = False
if TYPE_CHECKING:
    from depcheck._metadata import Distribution

    Visited = frozenset[tuple[str, str]]


@public
def check(requirement: str, *, module: str | None = None, deep: bool = False) -> Status:
    """Say whether a requirement holds here, and if not, why and what to run.

    Args:
        requirement: An import name or a distribution name, with optional extras, specifier and
            marker: `"yaml"`, `"PyYAML>=6"`, `"ray[tune]>=2.43"`. An import name wins if both fit.
        module: The import name, if the requirement's name is to be the distribution's.
        deep: Also import it. Without this, none of its code runs, nor its parents'.

    Raises:
        ValueError: The requirement or the module's name is malformed.
    """
    examine = _examine_deeply if deep else _examine
    key = (requirement, module, deep) if isinstance(requirement, str) else None
    return remembered(key, lambda: examine(Requirement(requirement), module))


@public
def is_available(requirement: str, *, module: str | None = None, deep: bool = False) -> bool:
    """Return `check(...)` as a bool."""
    return bool(check(requirement, module=module, deep=deep))


def check_distribution(wanted: Requirement, visited: Visited = frozenset()) -> Status:
    """Check a requirement whose name can only be a distribution's."""
    return _judge(wanted, *resolve_distribution(wanted), visited)


def _examine(wanted: Requirement, module: str | None) -> Status:
    if module is not None and not is_import_name(module):
        raise ValueError(f"module={module!r} is not an import name, such as 'cv2' or 'ray.tune'.")
    if not wanted.applies():
        return Status(wanted.text, None)
    return _judge(wanted, *resolve(wanted, module), frozenset())


def _judge(
    wanted: Requirement, subject: Subject, problem: Problem | None, visited: Visited
) -> Status:
    if wanted.specifier and not wanted.allows(subject.version):
        if problem is None:
            problem = _wrong_version(wanted, subject)
        elif problem.remedy and subject.distribution:  # Reinstalling this version would not do.
            problem.remedy = _wrong_version(wanted, subject).remedy
    if not wanted.extras or (problem and not subject.distribution):
        return Status(wanted.text, subject, problem)
    distribution = subject.distribution
    if distribution is None:
        problem = Problem("broken", f"{wanted.name} has no metadata to say what its extras need")
        return Status(wanted.text, subject, problem)
    below = _check_extras(distribution, wanted.extras, visited)
    problem = problem or _unmet_extras(wanted, distribution, below)
    return Status(wanted.text, subject, problem, below)


def _wrong_version(wanted: Requirement, subject: Subject) -> Problem:
    if owner := subject.distribution:
        # Under the owner's name: opencv-python would write over opencv-python-headless.
        remedy = wanted.named(owner.name)
        return Problem("wrong-version", f"{title(owner)} is installed", ("install", remedy, owner))
    assert subject.module is not None
    place = f"the copy at {subject.module.file}" if subject.module.file else subject.module.name
    version = f"is version {subject.version}" if subject.version else "states no version"
    # No fix, since that copy would still come first.
    return Problem("wrong-version", f"{place} {version}")


def _check_extras(
    distribution: Distribution, extras: list[str], visited: Visited
) -> tuple[Status, ...]:
    fresh = [extra for extra in extras if (distribution.key, extra) not in visited]
    visited |= {(distribution.key, extra) for extra in fresh}
    added = {
        each.text: each
        for each in _requirements_of(distribution)
        if not each.applies() and any(map(each.applies, fresh))
    }
    return tuple(check_distribution(each, visited) for each in added.values())


def _requirements_of(distribution: Distribution) -> list[Requirement]:
    import re

    found = []
    for text in distribution.requirements:
        # Old metadata has specifiers that no longer parse, such as ">=1.0.*". Its names count.
        for attempt in text, re.sub(r"[\s(]*[<>=!~][^;]*", "", text, count=1):
            try:
                requirement = Requirement(attempt)
            except ValueError:
                continue
            requirement.text = redact(requirement.named(requirement.name))
            found.append(requirement)
            break
    return found


def _unmet_extras(
    wanted: Requirement, distribution: Distribution, below: tuple[Status, ...]
) -> Problem | None:
    request = wanted.named(distribution.name)
    if unknown := [extra for extra in wanted.extras if extra not in distribution.extras]:
        known = ", ".join(sorted(distribution.extras)) or "none"
        fact = f"{title(distribution)} has no extra {unknown[0]!r} (it has {known})"
        return Problem("wrong-version", fact, ("upgrade", request, distribution))
    problems = [each._problem for each in below if each._problem]
    if not problems:
        return None
    fact = "; ".join(dict.fromkeys(_own_fact(each) for each in below if not each))
    for each in problems:
        if each.remedy and each.remedy[0] != "reinstall":
            return Problem(each.reason, fact, ("install", request, distribution))
    return Problem(problems[0].reason, fact, problems[0].remedy)


def _own_fact(status: Status) -> str:
    assert status._problem is not None
    is_version = status.reason == "wrong-version" and not status.requirements
    return status._problem.fact + (f", and not {status.requirement}" if is_version else "")


def _examine_deeply(wanted: Requirement, module: str | None) -> Status:
    status = _examine(wanted, module)
    name = _worth_importing(status, module or wanted.name)
    if name is None:
        return status
    try:
        import_if_present(name)
    except (Exception, SystemExit) as error:
        assert status._subject is not None
        problem = _failed_import(status._subject, name, error)
        return Status(status.requirement, status._subject, problem, status.requirements)
    return _examine(wanted, module)


def _worth_importing(status: Status, name: str) -> str | None:
    """Return the module to import, unless the answer is no whatever the import does."""
    subject = status._subject
    if subject and subject.module:
        # Only running it gives a computed `__version__`.
        return subject.module.name if status or subject.version is None else None
    # A parent may make its submodules as it runs, as six does `six.moves`.
    is_submodule = status.reason == "missing" and "." in name and is_import_name(name)
    return name if is_submodule and locate(name.partition(".")[0]) else None


def _failed_import(subject: Subject, name: str, error: BaseException) -> Problem:
    fact = f"importing {name} fails with {type(error).__name__}: {str(error).strip().rstrip('.')}"
    problem = broken(subject.distribution, fact)
    problem.cause = error
    needed = error.name if isinstance(error, ModuleNotFoundError) else None
    if needed and is_import_name(needed) and needed.partition(".")[0] != name.partition(".")[0]:
        # What it declares is safer advice than a name that is guessed from an import.
        declared = _requirements_of(subject.distribution) if subject.distribution else []
        unmet = (check_distribution(each) for each in declared if each.applies())
        for status in *unmet, _examine(Requirement(needed), None):
            if status._problem:
                problem.remedy = status._problem.remedy
                break
    return problem
