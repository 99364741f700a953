"""The store for local paths."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ckptio._storage import atomic, direct, tempfiles
from ckptio._storage.progress import SILENT, Progress
from ckptio._storage.source import Source, open_file
from ckptio._storage.store import NO_CACHE, Download, Produce, Store, counting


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

    def kind(self) -> str | None:
        path = self.address
        return "directory" if os.path.isdir(path) else "file" if os.path.exists(path) else None

    @contextlib.contextmanager
    def open(self, download: Download = NO_CACHE) -> Iterator[Source]:
        if os.path.isdir(path := self.address):
            problem = "Found a folder; name a checkpoint file in it"
            raise IsADirectoryError(errno.EISDIR, problem, path)
        with (
            open(path, "rb") as file,
            open_file(file, path, path) as source,
            direct.open_reader(file.fileno(), source.size) as source.bypass,
        ):
            yield source

    def put(
        self, size: int, produce: Produce, progress: Progress = SILENT, *, durable: bool = True
    ) -> None:
        atomic.replace_file(self.address, size, counting(produce, progress), durable=durable)

    def list_names(self) -> list[str]:
        try:
            return os.listdir(self.address)
        except FileNotFoundError:
            return []

    def rename(self, new: Store) -> None:
        os.rename(self.address, new.address)
        atomic.sync_folder(os.path.dirname(new.address))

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
