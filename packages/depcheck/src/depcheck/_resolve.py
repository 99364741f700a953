"""Find the module or distribution that a requirement names, or explain why there is none."""

from __future__ import annotations

import os
import sys

from depcheck._locate import Module, blocked_name, locate
from depcheck._names import (
    DROPPED,
    FOR_FILES,
    alias_of,
    distribution_for,
    is_distribution_name,
    is_import_name,
    is_well_known,
    normalize,
    with_parents,
)
from depcheck._owners import installed, main_module_of, owner_of, provides
from depcheck._status import Problem, Subject
from depcheck._unowned import name_collision

TYPE_CHECKING = False
if TYPE_CHECKING:
    from depcheck._metadata import Distribution
    from depcheck._requirement import Requirement

    Resolution = tuple[Subject, Problem | None]


def resolve(wanted: Requirement, module: str | None, *, only_module: bool = False) -> Resolution:
    """Try the name as an import name first, and then as a distribution name.

    With `only_module`, the author has written no requirement, and `wanted` just repeats `module`.
    """
    name = module or wanted.name
    if not is_import_name(name) or name.lower() == "python":
        return resolve_distribution(wanted)
    found, conflict = _find(name)
    if found and not conflict:
        return Subject(found, _metapackage_of(wanted, found) if module else None), None
    if conflict and (conflict.reason == "broken" or blocked_name(name)):
        return Subject(None), conflict
    if not module and not alias_of(name) and (distribution := installed(name)):
        return _verify_files(distribution)
    # Only a distribution has a version, extras or a URL. A bare name may be just an import name.
    is_given = bool(module or wanted.specifier or wanted.extras or wanted.url)
    return _explain_missing(wanted, name, conflict, is_given=is_given and not only_module)


def resolve_distribution(wanted: Requirement) -> Resolution:
    if wanted.name.lower() == "python":
        python = Subject(None)
        python.known_version = ".".join(map(str, sys.version_info[:3]))
        return python, None
    if distribution := installed(wanted.name):
        return _verify_files(distribution)
    return Subject(None), _as_file(wanted.name) or _not_installed(wanted, wanted.name)


def broken(distribution: Distribution | None, detail: str) -> Problem:
    if distribution is None:
        return Problem("broken", detail)
    # Pin the installed version. The reinstall skips dependencies, which a newer one might not fit.
    pin = f"=={distribution.version}" if distribution.version else ""
    return Problem("broken", detail, ("reinstall", distribution.name + pin, distribution))


def name_and_version(distribution: Distribution) -> str:
    return f"{distribution.name} {distribution.version or ''}".strip()


def _find(name: str) -> tuple[Module | None, Problem | None]:
    """Return the module if it exists, and a problem if its name is blocked or shadowed."""
    if blocked := blocked_name(name):
        detail = f"sys.modules[{blocked!r}] is None, which blocks the import"
        return None, Problem("missing", detail)
    found = locate(name)
    nearest = locate(name.partition(".")[0]) if found is None and "." in name else found
    if nearest and (collision := name_collision(nearest)):
        detail, shadows = collision
        return found, Problem("broken" if shadows else "missing", detail)
    return found, None


def _metapackage_of(wanted: Requirement, module: Module) -> Distribution | None:
    """Return the named distribution if it is installed but doesn't contain the module itself."""
    named = installed(wanted.name) if wanted.name != module.name else None
    return named if named and not provides(named, module.name) else None


def _verify_files(distribution: Distribution) -> Resolution:
    """Check that the main module exists, since metadata can remain after its files are deleted."""
    subject = Subject(None, distribution)
    detail = f"the files of {name_and_version(distribution)} are gone, except for its metadata"
    files_missing = broken(distribution, detail)
    name = main_module_of(distribution)
    if name is None:  # A metapackage, a program or data.
        if not distribution.has_record or distribution.project_folder():
            return subject, files_missing
        paths = [path for path in distribution.files() if "-info/" not in path]
        exists = any(os.path.exists(os.path.join(distribution.root, path)) for path in paths)
        is_intact = exists or (not paths and distribution.requirements)
        return subject, None if is_intact else files_missing
    found, conflict = _find(name)
    if conflict and (conflict.reason == "broken" or blocked_name(name)):
        return subject, conflict
    if found is None or conflict:
        return subject, files_missing
    if found.file and not found.is_standard and distribution.root not in found.roots:
        return Subject(found), None  # An editable install, or another copy that comes first.
    return Subject(found, distribution), None


def _explain_missing(
    wanted: Requirement, name: str, conflict: Problem | None, *, is_given: bool
) -> Resolution:
    """Explain a module that can't be found. With `is_given`, `wanted` names a distribution."""
    is_named = name != wanted.name
    if name.partition(".")[0] in sys.stdlib_module_names and not is_named:
        return Subject(None), Problem("missing", f"this Python's standard library has no {name}")
    if problem := _as_file(name):
        return Subject(None), problem
    expected = (alias_of(wanted.name) or wanted.name) if is_named else distribution_for(name)
    parent = next(filter(None, map(locate, reversed(with_parents(name)[:-1]))), None)
    is_inside = parent is not None and parent.file is not None and not conflict
    distribution = installed(expected) or (owner_of(parent) if parent and is_inside else None)
    last_versions = None if parent else DROPPED.get(name.partition(".")[0])
    if distribution is None:
        if parent and is_inside and not is_named:
            return Subject(None), Problem("missing", f"{parent.file} has no submodule {name}")
        is_as_written = is_given and normalize(expected) == normalize(wanted.name)
        if is_as_written or is_well_known(wanted.name):
            problem = _not_installed(wanted, expected)
        else:  # On the index, a guessed name may be a stranger's package, as apex and clip are.
            problem = Problem("missing", f"there is no module {name}", ("install", None, None))
        if last_versions:
            problem.remedy = "install", last_versions, None
        if conflict:
            problem.detail += f": {conflict.detail}"
        return Subject(None), problem
    subject = Subject(None, distribution)
    if provides(distribution, name):
        detail = f"{name_and_version(distribution)} is missing its module {name}"
        return subject, broken(distribution, detail)
    detail = f"{name_and_version(distribution)} has no module {name}"
    if last_versions:
        return Subject(None), Problem("missing", detail, ("install", last_versions, distribution))
    remedy = wanted.named(distribution.name)
    return subject, Problem("missing", detail, ("upgrade", remedy, distribution))


def _as_file(name: str) -> Problem | None:
    """Recognize the name of a file, for which `pip install` would fetch a stranger's package."""
    is_typical = name.lower().endswith((".txt", ".in", "pyproject.toml"))
    if is_typical or ("." in name and os.path.isfile(name)):
        return Problem("missing", f"that is the name of a file. {FOR_FILES}")
    return None


def _not_installed(wanted: Requirement, name: str) -> Problem:
    if not is_distribution_name(name):
        return Problem("missing", f"there is no module {wanted.name}")
    return Problem("missing", f"{name} is not installed", ("install", wanted.named(name), None))
