"""Check a requirement: its name, then its version, its extras and, if asked, its import."""

from __future__ import annotations

from depcheck._cache import cached
from depcheck._importing import import_if_present
from depcheck._locate import locate
from depcheck._names import is_import_name, normalize, public
from depcheck._requirement import Requirement
from depcheck._resolve import broken, name_and_version, resolve, resolve_distribution
from depcheck._running import running_version
from depcheck._status import Problem, Status, Subject
from depcheck._text import redact

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from depcheck._metadata import Distribution

    Visited = frozenset[tuple[str, str]]


@public
def check(requirement: str, *, module: str | None = None, deep: bool = False) -> Status:
    """Say whether a requirement is satisfied, and if not, why and which command fixes it.

    Args:
        requirement: An import name or a distribution name, with optional extras, specifier and
            marker: `"yaml"`, `"PyYAML>=6"`, `"ray[tune]>=2.43"`. An import name wins if both fit.
        module: The import name. With it, the name in `requirement` is a distribution name.
        deep: Also import the module. Otherwise neither it nor its parent packages are run.

    Raises:
        ValueError: The requirement or the module's name is malformed.

    Examples:
        >>> bool(check("packaging>=24")), check("no-such-package").reason
        (True, 'missing')
    """

    def run_check() -> tuple[str, Status]:
        wanted = Requirement(requirement)
        name = module or wanted.name
        if deep:
            return name, _check_deep(lambda: _check_shallow(wanted, module), name)
        return name, _check_shallow(wanted, module)

    return cached((requirement, module, deep) if isinstance(requirement, str) else None, run_check)


@public
def is_available(requirement: str, *, module: str | None = None, deep: bool = False) -> bool:
    """Return `check(...)` as a bool."""
    return bool(check(requirement, module=module, deep=deep))


def check_distribution(
    wanted: Requirement, visited: Visited = frozenset(), *, deep: bool = False
) -> Status:
    """Check a requirement, taking its name as a distribution name and never as an import name."""
    if deep:
        return _check_deep(lambda: check_distribution(wanted, visited), "")
    return _evaluate(wanted, *resolve_distribution(wanted), visited)


def check_module(name: str) -> Status:
    """Check a name that is an import name, and never a distribution name."""
    return Status(name, *resolve(Requirement(name), name, only_module=True))


def _check_shallow(wanted: Requirement, module: str | None) -> Status:
    if module is not None and not is_import_name(module):
        raise ValueError(f"module={module!r} is not an import name, such as 'cv2' or 'ray.tune'.")
    if not wanted.applies():
        return Status(wanted.text, None)
    return _evaluate(wanted, *resolve(wanted, module), frozenset())


def _evaluate(
    wanted: Requirement, subject: Subject, problem: Problem | None, visited: Visited
) -> Status:
    running = running_version(subject.module, subject.distribution) if wanted.specifier else None
    if wanted.specifier and not wanted.allows(subject.version):
        if problem is None:
            problem = _wrong_version(wanted, subject)
        elif problem.remedy and subject.distribution:
            # Reinstalling the same version would not satisfy the specifier.
            problem.remedy = _wrong_version(wanted, subject).remedy
    elif running and not wanted.allows(running):
        problem = problem or _needs_restart(wanted, subject, running)
    if not wanted.extras or (problem and not subject.distribution):
        return Status(wanted.text, subject, problem)
    distribution = subject.distribution
    if distribution is None:
        problem = Problem("broken", f"{wanted.name} has no metadata that lists its extras")
        return Status(wanted.text, subject, problem)
    below = _check_extras(distribution, wanted.extras, visited)
    problem = problem or _unmet_extras(wanted, distribution, below)
    return Status(wanted.text, subject, problem, below)


def _wrong_version(wanted: Requirement, subject: Subject) -> Problem:
    if owner := subject.distribution:
        # Upgrade the distribution that is installed. For example, installing opencv-python would
        # overwrite the files of opencv-python-headless.
        is_safe = owner.is_from_an_index or owner.key == normalize(wanted.name)
        remedy = wanted.named(owner.name) if is_safe else None
        detail = f"{name_and_version(owner)} is installed"
        return Problem("wrong-version", detail, ("install", remedy, owner))
    if subject.module is None:
        return Problem("wrong-version", f"this is Python {subject.version}")
    place = f"the copy at {subject.module.file}" if subject.module.file else subject.module.name
    version = f"is version {subject.version}" if subject.version else "declares no version"
    # Suggest no command: after an install, this copy would still be imported first.
    return Problem("wrong-version", f"{place} {version}")


def _needs_restart(wanted: Requirement, subject: Subject, running: str) -> Problem:
    need = f"Python must restart to use {wanted.name} {subject.version}"
    return Problem("wrong-version", f"{need}: it has already imported {running}")


def _check_extras(
    distribution: Distribution, extras: list[str], visited: Visited
) -> tuple[Status, ...]:
    fresh = [extra for extra in extras if (distribution.key, extra) not in visited]
    visited |= {(distribution.key, extra) for extra in fresh}
    # Parsing is slow, and some distributions have hundreds of requirements for other extras.
    texts = [text for text in distribution.requirements if any(e in normalize(text) for e in fresh)]
    added = {
        each.text: each
        for each in parse_declared(texts)
        if not each.applies() and any(map(each.applies, fresh))
    }
    return tuple(check_distribution(each, visited) for each in added.values())


def parse_declared(texts: list[str]) -> list[Requirement]:
    """Parse the requirements in a distribution's metadata."""
    import re

    found = []
    for text in texts:
        # Old metadata has specifiers that no longer parse, such as ">=1.0.*". Drop such a
        # specifier, and still check the name.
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
        detail = f"{name_and_version(distribution)} has no extra {unknown[0]!r} (it has {known})"
        return Problem("wrong-version", detail, ("upgrade", request, distribution))
    problems = [each._problem for each in below if each._problem]
    if not problems:
        return None
    detail = "; ".join(dict.fromkeys(_detail_of(each) for each in below if not each))
    for each in problems:
        if each.remedy and each.remedy[0] != "reinstall":
            return Problem(each.reason, detail, ("install", request, distribution))
    return Problem(problems[0].reason, detail, problems[0].remedy)


def _detail_of(status: Status) -> str:
    assert status._problem is not None
    is_version = status.reason == "wrong-version" and not status.requirements
    return status._problem.detail + (f", and not {status.requirement}" if is_version else "")


def _check_deep(check_shallow: Callable[[], Status], asked: str) -> Status:
    status = check_shallow()
    name = _module_to_import(status, asked)
    if name is None:
        return status
    try:
        import_if_present(name)
    except (Exception, SystemExit) as error:
        assert status._subject is not None
        problem = _failed_import(status._subject, name, error)
        return Status(status.requirement, status._subject, problem, status.requirements)
    return check_shallow()


def _module_to_import(status: Status, name: str) -> str | None:
    """Return the module that a deep check imports, or None if no import could make it pass."""
    subject = status._subject
    if subject and subject.module:
        # An unknown version may be a `__version__` that the module computes when it is imported.
        return subject.module.name if status or subject.version is None else None
    # A package may create submodules when it is imported, as six creates `six.moves`.
    is_submodule = status.reason == "missing" and "." in name and is_import_name(name)
    return name if is_submodule and locate(name.partition(".")[0]) else None


def _failed_import(subject: Subject, name: str, error: BaseException) -> Problem:
    detail = f"importing {name} fails with {type(error).__name__}: {str(error).strip().rstrip('.')}"
    problem = broken(subject.distribution, detail)
    problem.cause = error
    needed = error.name if isinstance(error, ModuleNotFoundError) else None
    if needed and is_import_name(needed) and needed.partition(".")[0] != name.partition(".")[0]:
        # Prefer an unmet dependency from the metadata, which has its distribution's name.
        declared = parse_declared(subject.distribution.requirements if subject.distribution else [])
        unmet = (check_distribution(each) for each in declared if each.applies())
        for status in *unmet, check_module(needed):
            if status._problem:
                problem.remedy = status._problem.remedy
                break
    return problem
