"""The store for local paths."""

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ckptio._storage import atomic, direct, locks, mounts, tempfiles
from ckptio._storage.network import ReplacedError
from ckptio._storage.progress import SILENT, Progress
from ckptio._storage.source import Source, open_file
from ckptio._storage.store import NO_CACHE, Download, Produce, Stat, Store, counting


@dataclass(frozen=True)
class LocalStore(Store):
    """A path on a disk or a mounted file system."""

    address: str

    def __str__(self) -> str:
        return self.address

    def identity(self) -> str:
        return os.path.realpath(self.address)

    def child(self, name: str) -> Store:
        return replace(self, address=os.path.join(self.address, name))

    def parent(self) -> Store:
        return replace(self, address=os.path.dirname(self.address.rstrip(os.sep)) or os.curdir)

    def stat(self) -> Stat:
        return _described(_status(self.address))

    def kind(self) -> str | None:
        path = self.address
        return "directory" if os.path.isdir(path) else "file" if os.path.exists(path) else None

    @contextlib.contextmanager
    def open(self, download: Download = NO_CACHE) -> Iterator[Source]:
        path = self.address
        if os.path.isdir(path):
            problem = "Found a folder; name a checkpoint file in it"
            raise IsADirectoryError(errno.EISDIR, problem, path)
        try:
            with (
                open(path, "rb") as file,
                open_file(file, path, path) as source,
                direct.open_reader(file.fileno(), source.size) as source.bypass,
            ):
                yield source
        except OSError as error:
            if error.errno == errno.ESTALE:  # Another host has replaced the file, or deleted it.
                raise ReplacedError(path) from error
            raise

    def put(
        self, size: int, produce: Produce, progress: Progress = SILENT, *, durable: bool = True
    ) -> None:
        atomic.replace_file(self.address, size, counting(produce, progress), durable=durable)

    def list_names(self) -> list[str]:
        try:
            return os.listdir(self.address)
        except FileNotFoundError:
            return []

    def list_files(self, prefix: str) -> dict[str, Stat]:
        files = {}
        for name in sorted(each for each in self.list_names() if each.startswith(prefix)):
            with contextlib.suppress(FileNotFoundError):
                path = os.path.join(self.address, name)
                status = _status(path)
                if not stat.S_ISDIR(status.st_mode):
                    files[name] = _described(status)
                    continue
                for inner in os.listdir(path):
                    with contextlib.suppress(FileNotFoundError):
                        files[f"{name}/{inner}"] = _described(_status(os.path.join(path, inner)))
        return files

    def lock(self) -> locks.FolderLock | None:
        atomic.make_folders(os.path.realpath(self.address), durable=True)
        return locks.lock_of(self.address)

    def rename(self, new: Store) -> None:
        if self.can_rename():
            os.rename(self.address, new.address)
            atomic.sync_folder(os.path.dirname(new.address))
        elif self.kind() == "directory":
            for name in sorted(self.list_names()):
                self.child(name).rename(new.child(name))
            self.remove_if_empty()
        else:
            self.copy(new)
            self.remove()

    def can_rename(self) -> bool:
        return not mounts.is_mountpoint_for_s3(self.address)

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            if os.path.isdir(self.address) and not os.path.islink(self.address):
                shutil.rmtree(self.address)
            else:
                os.unlink(self.address)

    def remove_if_empty(self) -> None:
        tempfiles.sweep(self.address)
        with contextlib.suppress(OSError):
            os.rmdir(self.address)


def _status(path: str) -> os.stat_result:
    try:
        return os.stat(path)
    except FileNotFoundError:
        return os.lstat(path)  # A broken link must fail when it is read, and not look like no file.


def _described(status: os.stat_result) -> Stat:
    return Stat(
        status.st_size, status.st_mtime, f"{status.st_ino} {status.st_mtime_ns} {status.st_size}"
    )
