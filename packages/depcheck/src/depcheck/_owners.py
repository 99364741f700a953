"""Match modules with the distributions that installed them, in both directions."""

from __future__ import annotations

import os

from depcheck._files import is_within, list_names, real
from depcheck._locate import Module, locate, search_path
from depcheck._metadata import Distribution, distributions_in, has_digest
from depcheck._names import (
    ALIASES,
    distribution_for,
    is_import_name,
    normalize,
    share_a_word,
    with_parents,
)

# A package vendored in one of these folders has its own version, not that of its distribution.
_VENDOR_FOLDERS = {"_vendor", "_vendored", "extern", "externals", "vendor", "vendored"}
_MAX_FILES_COMPARED = 64


def installed(name: str, roots: list[str] | None = None) -> Distribution | None:
    """Return the distribution of this name that comes first on `sys.path`, or in `roots`."""
    key = normalize(name)
    for root in search_path() if roots is None else roots:
        if found := [each for each in distributions_in(root) if each.key == key and each.headers]:
            return _last_written(found)
    return None


def owner_of(module: Module) -> Distribution | None:
    """Return the distribution that installed the files which importing this module would run."""
    if module.is_standard or _VENDOR_FOLDERS.intersection(module.name.split(".")[1:-1]):
        return None
    beside = [each for root in module.roots for each in distributions_in(root)]
    # Reading every RECORD is slow, so first try the distributions with a similar name.
    similar = (each for each in beside if share_a_word(module.name, each.key))
    owners = [each for each in similar if _owns(each, module)]
    if not any(_is_unchanged(each, module) for each in owners):
        owners = [each for each in beside if _owns(each, module)] or _editable_owners(module)
    if module.is_namespace and len({each.key for each in owners}) > 1:
        # Plugins share it, as optimum-onnx shares optimum. It belongs to the one of its own name.
        name = normalize(ALIASES.get(module.name, module.name))
        owners = [each for each in owners if each.key == name]
    return _last_written(owners) if owners else None


def modules_of(distribution: Distribution) -> list[str]:
    """Return a distribution's outermost modules. The one that it is named after comes first."""
    if distribution.has_record and not distribution.project_folder():
        names = _recorded_modules(distribution)
    else:
        names = distribution.top_level or _guessed_modules(distribution)

    def rank(name: str) -> tuple[bool, bool, bool, int, str]:
        has_its_name = normalize(distribution_for(name)) == distribution.key
        is_auxiliary = name.startswith(("_", "test", "doc", "example", "benchmark"))
        is_alike = share_a_word(name, distribution.key)
        return not has_its_name, is_auxiliary, not is_alike, len(name), name

    return sorted(filter(is_import_name, names), key=rank)


def main_module_of(distribution: Distribution) -> str | None:
    namesake = distribution.key.replace("-", "_")
    if distribution.records(f"{namesake}/__init__.py"):  # This spares parsing a long RECORD.
        return namesake
    return next(iter(modules_of(distribution)), None)


def provides(distribution: Distribution, name: str) -> bool:
    """Say whether a distribution claims to have installed this module."""
    path = name.replace(".", "/")
    is_recorded = distribution.records(f"{path}/") or distribution.records(f"{path}.py")
    return is_recorded or name in modules_of(distribution)


def _owns(distribution: Distribution, module: Module) -> bool:
    if distribution.has_record:
        is_listed = distribution.records(_recorded_path(distribution, module))
    else:
        is_listed = _owns_by_name(distribution, module)
    return is_listed and bool(distribution.headers)


def _recorded_path(distribution: Distribution, module: Module) -> str:
    if module.file is None:
        return f"{module.name.replace('.', '/')}/"
    path = os.path.relpath(module.file, distribution.root).replace(os.sep, "/")
    is_stripped = path.endswith(".pyc") and not distribution.records(path)  # Slim images drop .py.
    return path[:-1] if is_stripped else path


def _is_unchanged(distribution: Distribution, module: Module) -> bool:
    if module.file is None:
        return False
    digest = distribution.digest_of(_recorded_path(distribution, module))
    return not digest or has_digest(module.file, digest)


def _owns_by_name(distribution: Distribution, module: Module) -> bool:
    """Decide ownership by name, for system packages and editable installs, which list no files."""
    top, _, below = module.name.partition(".")
    if normalize(distribution_for(module.name)) == distribution.key:
        return True
    if not set(with_parents(module.name)) & set(distribution.top_level or _guesses(distribution)):
        return False
    parent = locate(top) if below else None
    # Every distribution in a shared namespace lists it in top_level.txt, so compare the subpackage.
    return not (parent and parent.is_namespace) or share_a_word(below, distribution.key)


def _editable_owners(module: Module) -> list[Distribution]:
    """Return the editable installs that provide this module. Their metadata is not beside it."""
    owners = []
    for root in search_path():
        for each in distributions_in(root):
            project = each.project_folder()
            if project and _is_in_editable(each, project, module) and each.headers:
                owners.append(each)
    return [each for each in owners if _owns_by_name(each, module)] or owners


def _is_in_editable(distribution: Distribution, project: str, module: Module) -> bool:
    added = set(map(real, distribution.added_folders())) & set(map(real, module.roots))
    if _owns_by_name(distribution, module):
        paths = [module.file] if module.file else module.folders
        return bool(added) or any(is_within(path, project) for path in paths)
    # A single file in a project's root folder is a script, not part of the distribution.
    is_script = real(project) in added and not module.folders and "." not in module.name
    return bool(added) and not distribution.top_level and not is_script


def _last_written(candidates: list[Distribution]) -> Distribution:
    """Of distributions that claim the same files, return the one that wrote them last."""
    if len(candidates) == 1:
        return candidates[0]
    claims = [candidate.files() for candidate in candidates]

    def score(candidate: Distribution, files: dict[str, str]) -> tuple[int, bool, float]:
        digests = {
            path: digest for path, digest in files.items() if digest and "-info/" not in path
        }
        disputed = [p for p in digests if any(other.get(p) != digests[p] for other in claims)]
        # Start with the files that every candidate lists, as they tell the candidates apart best.
        # Put .py files before binaries, which are slow to hash.
        disputed.sort(key=lambda p: (any(p not in other for other in claims), p[-3:] != ".py"))
        changed = sum(
            not has_digest(os.path.join(candidate.root, path), digests[path])
            for path in disputed[:_MAX_FILES_COMPARED]
        )
        written = os.path.getmtime(candidate.path) if os.path.exists(candidate.path) else 0
        return -changed, bool(digests), written

    return max(zip(candidates, claims, strict=True), key=lambda pair: score(*pair))[0]


def _recorded_modules(distribution: Distribution) -> list[str]:
    names = set()
    for path in distribution.files():
        folder, _, file = path.rpartition("/")
        stem, _, suffix = file.partition(".")
        # Inside a folder, a `.so` without a Python tag is a shared library, not a module.
        is_extension = suffix.endswith(("pyd", ".so")) or (suffix == "so" and not folder)
        if suffix in ("py", "pyc") or is_extension:
            names.add((folder if stem == "__init__" else f"{folder}/{stem}").strip("/"))
    dotted = {name.replace("/", ".") for name in names if "." not in name}
    return [name for name in dotted if dotted.isdisjoint(with_parents(name)[:-1])]


def _guessed_modules(distribution: Distribution) -> list[str]:
    folders = distribution.added_folders()
    listed = [name.removesuffix(".py") for folder in folders for name in list_names(folder)]
    found = (locate(name) for name in [*_guesses(distribution), *listed] if is_import_name(name))
    return [module.name for module in found if module and module.file]


def _guesses(distribution: Distribution) -> list[str]:
    key = distribution.key
    known = [module for module, name in ALIASES.items() if normalize(name) == key]
    short = key.removeprefix("python-").removesuffix("-python").replace("-", "_")
    return [*known, distribution.name.replace("-", "_"), key.replace("-", "."), short]
