"""Move a distribution's files: into a target folder, out of it, and back after a failure.

pip can't uninstall from a `--target` folder. To upgrade a package there, it deletes whole top-level
folders, including files that belong to other distributions. So depcheck moves the files itself.
"""

import contextlib
import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from depcheck._files import is_within
from depcheck._metadata import Distribution, distributions_in, has_digest


@contextlib.contextmanager
def temporary_folder_in(folder: str) -> Iterator[Path]:
    """Yield a temporary folder on the same file system, so that links and renames work."""
    with tempfile.TemporaryDirectory(
        prefix=".depcheck-", dir=folder, ignore_cleanup_errors=True
    ) as path:
        yield Path(path)


@contextlib.contextmanager
def restore_files_on_failure(paths: list[Path], folder: str) -> Iterator[None]:
    """Put these files back as they were if the block raises."""
    with temporary_folder_in(folder) as scratch:
        kept = {path: scratch / str(at) for at, path in enumerate(paths) if path.is_file()}
        for path, copy in kept.items():
            try:
                # A hard link is a safe backup, since installers unlink a file before they write it.
                os.link(path, copy)
            except OSError:
                shutil.copy2(path, copy)
        try:
            yield
        except BaseException:
            for path, copy in kept.items():
                if not (path.exists() and path.samefile(copy)):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    shutil.move(copy, path)
            raise


@contextlib.contextmanager
def restore_version_on_failure(old: Distribution | None) -> Iterator[None]:
    """Restore the installed version if an upgrade fails halfway. uv does not do that itself."""
    if old is None or not os.access(old.root, os.W_OK):
        yield
        return
    before = {each.path for each in distributions_in(old.root)}
    with restore_files_on_failure([Path(old.root, path) for path in old.files()], old.root):
        try:
            yield
        except BaseException:
            for new in distributions_in(old.root):
                if new.key == old.key and new.path not in before:
                    _delete(_own_files([new], old.root), old.root)
            raise


def merge(staged: Path, target: str) -> None:
    """Move what was installed in `staged` into `target`, replacing older versions."""
    keys = {each.key for each in distributions_in(str(staged))}
    old = _own_files([each for each in distributions_in(target) if each.key in keys], target)
    moves = {
        path: Path(target, path.relative_to(staged))
        for path in staged.rglob("*")
        if not path.is_dir() and path != staged / ".lock"  # uv creates this file.
    }
    with restore_files_on_failure(list({*old, *moves.values()}), target):
        try:
            # The others are replaced in one step each, as another process may be importing them.
            _delete(list(set(old) - set(moves.values())), target)
            for source, destination in moves.items():
                destination.parent.mkdir(parents=True, exist_ok=True)
                source.replace(destination)
        except BaseException:
            _delete([new for source, new in moves.items() if not source.exists()], target)
            raise


def remove(distributions: list[Distribution], target: str) -> None:
    for each in distributions:
        if not each.has_record:
            raise RuntimeError(f"{each.path} has no RECORD to say which files to remove.")
    paths = _own_files(distributions, target)
    with restore_files_on_failure(paths, target):
        _delete(paths, target)


def _own_files(distributions: list[Distribution], target: str) -> list[Path]:
    """Return the distributions' files in `target`, except those that another one also lists."""
    leaving = {each.path for each in distributions}
    staying = [each for each in distributions_in(target) if each.path not in leaving]
    shared = {name for each in staying for name in each.files()}
    paths = {path for each in distributions for path in Path(each.path).rglob("*")}
    for each in distributions:
        for name, digest in each.files().items():
            # pip records a script as ../../bin/name, and then moves it to bin/name.
            path = Path(target, *(part for part in name.split("/") if part != ".."))
            is_known = ".." not in name.split("/") or has_digest(str(path), digest)
            if is_known and name not in shared and not os.path.isabs(name):
                paths.add(path)
                if path.suffix == ".py":
                    paths.update(path.parent.glob(f"__pycache__/{glob.escape(path.stem)}.*.pyc"))
    inside = {each for each in {path.parent for path in paths} if is_within(str(each), target)}
    return [path for path in paths if path.parent in inside and not path.is_dir()]


def _delete(paths: list[Path], target: str) -> None:
    for path in paths:
        path.unlink(missing_ok=True)
    # Remove empty folders too, or Python could still import them as namespace packages.
    folders = {
        folder for path in paths for folder in path.parents if Path(target) in folder.parents
    }
    for folder in sorted(folders, reverse=True):
        with contextlib.suppress(OSError):
            folder.rmdir()
