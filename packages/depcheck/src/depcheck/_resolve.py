"""Decide what a requirement's name stands for here, or why it stands for nothing."""

from __future__ import annotations

import os
import sys

from depcheck._locate import Module, blocker, locate
from depcheck._names import (
    alias_of,
    distribution_for,
    is_distribution_name,
    is_import_name,
    lineage,
)
from depcheck._owners import installed, modules_of, owner_of, provides
from depcheck._status import Problem, Subject
from depcheck._unowned import impostor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from depcheck._metadata import Distribution
    from depcheck._requirement import Requirement

    Resolution = tuple[Subject, Problem | None]


def resolve(wanted: Requirement, module: str | None) -> Resolution:
    """Take the name as an import name where that fits, and else as a distribution's."""
    name = module or wanted.name
    if not is_import_name(name):
        return resolve_distribution(wanted)
    found, obstacle = _find(name)
    if found and not obstacle:
        return Subject(found, _named_beside(wanted, found) if module else None), None
    if obstacle and (obstacle.reason == "broken" or blocker(name)):
        return Subject(None), obstacle
    if not module and not alias_of(name) and (distribution := installed(name)):
        return _inspect(distribution)
    return _absent(wanted, name, obstacle, is_named=module not in (None, wanted.name))


def resolve_distribution(wanted: Requirement) -> Resolution:
    if distribution := installed(wanted.name):
        return _inspect(distribution)
    return Subject(None), _not_installed(wanted, wanted.name)


def broken(distribution: Distribution | None, fact: str) -> Problem:
    if distribution is None:
        return Problem("broken", fact)
    # The same version, or it might no longer fit the dependencies, which are left alone.
    pin = f"=={distribution.version}" if distribution.version else ""
    return Problem("broken", fact, ("reinstall", distribution.name + pin, distribution))


def title(distribution: Distribution) -> str:
    return f"{distribution.name} {distribution.version or ''}".strip()


def _find(name: str) -> tuple[Module | None, Problem | None]:
    """Return the module, and what other than its absence stands in the way."""
    if blocked := blocker(name):
        return None, Problem("missing", f"sys.modules[{blocked!r}] is None, which switches it off")
    found = locate(name)
    nearest = locate(name.partition(".")[0]) if found is None and "." in name else found
    if nearest and (verdict := impostor(nearest)):
        fact, hides = verdict
        return found, Problem("broken" if hides else "missing", fact)
    return found, None


def _named_beside(wanted: Requirement, module: Module) -> Distribution | None:
    """Return the named distribution if it is not the module's own, as a metapackage isn't."""
    named = installed(wanted.name) if wanted.name != module.name else None
    return named if named and not provides(named, module.name) else None


def _inspect(distribution: Distribution) -> Resolution:
    """Metadata outlives its files, so see that the main module is there."""
    subject = Subject(None, distribution)
    gone = broken(distribution, f"only the metadata of {title(distribution)} is there")
    names = modules_of(distribution)
    if not names:  # A metapackage, a program or data.
        if not distribution.has_record or distribution.project_folder():
            return subject, gone
        paths = [path for path in distribution.files() if "-info/" not in path]
        exists = any(os.path.exists(os.path.join(distribution.root, path)) for path in paths)
        return subject, None if exists or (not paths and distribution.requirements) else gone
    found, obstacle = _find(names[0])
    if obstacle and (obstacle.reason == "broken" or blocker(names[0])):
        return subject, obstacle
    if found is None or obstacle:
        return subject, gone
    if found.file and not found.is_standard and distribution.root not in found.roots:
        return Subject(found), None  # An editable install, or another copy that comes first.
    return Subject(found, distribution), None


def _absent(
    wanted: Requirement, name: str, obstacle: Problem | None, *, is_named: bool
) -> Resolution:
    """Explain a module that can't be found."""
    if name.partition(".")[0] in sys.stdlib_module_names and not is_named:
        return Subject(None), Problem("missing", f"this Python's standard library has no {name}")
    expected = (alias_of(wanted.name) or wanted.name) if is_named else distribution_for(name)
    parent = next(filter(None, map(locate, reversed(lineage(name)[:-1]))), None)
    is_inside = parent is not None and parent.file is not None and not obstacle
    distribution = installed(expected) or (owner_of(parent) if parent and is_inside else None)
    if distribution is None:
        if parent and is_inside and not is_named:
            return Subject(None), Problem("missing", f"{parent.file} has no submodule {name}")
        problem = _not_installed(wanted, expected)
        if obstacle:
            problem.fact += f": {obstacle.fact}"
        return Subject(None), problem
    subject = Subject(None, distribution)
    if provides(distribution, name):
        return subject, broken(distribution, f"{title(distribution)} has lost its module {name}")
    fact = f"{title(distribution)} has no module {name}"
    remedy = wanted.named(distribution.name)
    return subject, Problem("missing", fact, ("upgrade", remedy, distribution))


def _not_installed(wanted: Requirement, name: str) -> Problem:
    if not is_distribution_name(name):
        return Problem("missing", f"there is no module {wanted.name}")
    return Problem("missing", f"{name} is not installed", ("install", wanted.named(name), None))
