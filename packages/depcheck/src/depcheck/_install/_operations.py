"""Install and uninstall, and make the running process see the change."""

import importlib
import os
import site
import sys
import sysconfig
import warnings

from depcheck import _cache
from depcheck._check import check_distribution
from depcheck._files import list_names, real
from depcheck._importlib_compat import forget_listings
from depcheck._install._folder import merge, remove, restore_version_on_failure, temporary_folder_in
from depcheck._install._installer import refuse_if_externally_managed, run_installer
from depcheck._install._lock import locked
from depcheck._locate import search_path
from depcheck._metadata import Distribution, distributions_in
from depcheck._names import ALIASES, is_distribution_name, normalize, public
from depcheck._owners import installed, modules_of
from depcheck._requirement import Requirement
from depcheck._running import record
from depcheck._status import Status
from depcheck._text import redact

PathLike = str | os.PathLike[str]


@public
def install(
    requirement: str, *, target: PathLike | None = None, index_url: str | None = None
) -> Status:
    """Install a requirement with pip, or with uv if there is no pip, ready to be imported.

    If another version is already imported, a `RuntimeWarning` says that Python must restart.
    If another process is installing into the same place, this waits for it.

    Args:
        requirement: A distribution's name, with optional extras, specifier or URL, and marker.
        target: A folder to install into, with all dependencies. It is put first on `sys.path`.
        index_url: The package index to use instead of the configured one.

    Returns:
        The requirement's status afterwards.

    Raises:
        ValueError: The requirement is malformed, or is an option.
        RuntimeError: The installer failed, or this Python is externally managed.
    """
    status, outdated = install_quietly(requirement, target, index_url)
    warn_to_restart(outdated)
    return status


@public
def uninstall(distribution: str, *, target: PathLike | None = None) -> bool:
    """Remove the distribution with exactly this name, and return whether it was installed.

    Its dependencies stay, and so do modules that are already imported.

    Args:
        distribution: Its name, without a version.
        target: The folder that it was installed into, if it is not in the environment.

    Raises:
        RuntimeError: The installer failed, or this Python is externally managed.
    """
    if not isinstance(distribution, str) or not is_distribution_name(distribution):
        shown = redact(repr(distribution))
        raise ValueError(f"{shown} is not a distribution's name, such as 'ray'.")
    roots = _site_folders() if target is None else [os.path.abspath(target)]
    found = _copies(distribution, roots)
    try:
        if target is not None and found:
            with locked(roots[0]):
                remove(_copies(distribution, roots), roots[0])
        elif found:
            _uninstall_from_environment(distribution, found)
    finally:
        _refresh()
    return bool(found)


def install_quietly(
    requirement: str, target: PathLike | None, index_url: str | None
) -> tuple[Status, list[str]]:
    """Install without warning. Return the status, and the imported modules that are now stale."""
    wanted = Requirement(requirement)
    name = wanted.name if wanted.url else ALIASES.get(wanted.name, wanted.name)
    # An installer would treat a name such as "a.whl" as the path of a file.
    if not is_distribution_name(name) or name.lower().endswith((".whl", ".zip", ".tar.gz")):
        raise ValueError(f"{name!r} is not a distribution's name. For a file, write 'name @ URL'.")
    if not wanted.applies():
        return Status(wanted.text, None), []
    request = wanted.named(name)
    wanted.name = name
    folders = _site_folders() if target is None else [os.path.abspath(target)]
    versions = _versions()
    hooks = _pth_files(folders)
    try:
        if target is None:
            refuse_if_externally_managed("install", request)
            with locked(None), restore_version_on_failure(installed(name, folders)):
                run_installer("install", request, index_url=index_url)
        else:
            _install_into(folders[0], request, index_url)
            hooks = hooks if folders[0] in search_path() else set()
            sys.path[:] = [folders[0], *(entry for entry in sys.path if entry != folders[0])]
        _activate(folders, hooks)
    finally:
        _refresh()
    outdated = _outdated(versions)
    for module, key in outdated.items():
        record(key, module, versions.get(key))
    return check_distribution(wanted), sorted(outdated)


def warn_to_restart(modules: list[str]) -> None:
    if modules:
        warnings.warn(
            f"Another version of {', '.join(modules)} was already imported, and stays in use. "
            "Restart Python to use the one that was installed.",
            RuntimeWarning,
            stacklevel=3,
        )


def _install_into(target: str, request: str, index_url: str | None) -> None:
    os.makedirs(target, exist_ok=True)
    with locked(target), temporary_folder_in(target) as staged:
        run_installer("install", request, "--target", str(staged), index_url=index_url)
        merge(staged, target)


def _uninstall_from_environment(name: str, copies: list[Distribution]) -> None:
    refuse_if_externally_managed("uninstall", name)
    # pip removes one copy per run. It also reports success for a copy that it refuses to remove.
    with locked(None):
        for _ in copies:
            if any(os.path.exists(each.path) for each in copies):
                run_installer("uninstall", name)
    if left := [each.path for each in copies if os.path.exists(each.path)]:
        raise RuntimeError(f"Could not uninstall {name}: the installer left {left[0]} in place.")


def _site_folders() -> list[str]:
    """Return the folders in which an installer may put this environment's packages."""
    user = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    own = [sysconfig.get_path("purelib"), sysconfig.get_path("platlib")]
    return list({real(folder): folder for folder in reversed([*user, *own])}.values())[::-1]


def _copies(name: str, roots: list[str]) -> list[Distribution]:
    present = (each for root in roots for each in distributions_in(root))
    return [each for each in present if each.key == normalize(name) and each.headers]


def _pth_files(folders: list[str]) -> set[tuple[str, str]]:
    return {(each, name) for each in folders for name in list_names(each) if name.endswith(".pth")}


def _activate(folders: list[str], known: set[tuple[str, str]]) -> None:
    """Do what Python's next start would: add a new site folder, and run new `.pth` files."""
    on_path = set(map(real, search_path()))
    sys.path += [each for each in folders if os.path.isdir(each) and real(each) not in on_path]
    for folder, name in sorted(_pth_files(folders) - known):
        site.addpackage(folder, name, None)


def _refresh() -> None:
    importlib.invalidate_caches()
    forget_listings()
    _cache.clear()


def _visible_distributions() -> dict[str, Distribution]:
    return {each.key: each for root in search_path()[::-1] for each in distributions_in(root)}


def _versions() -> dict[str, str | None]:
    return {key: each.version for key, each in _visible_distributions().items()}


def _outdated(before: dict[str, str | None]) -> dict[str, str]:
    """Map each imported module whose distribution has changed to that distribution."""
    return {
        name: key
        for key, each in _visible_distributions().items()
        if each.version != before.get(key)
        for name in modules_of(each)
        if sys.modules.get(name)
    }
