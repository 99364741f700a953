"""`Store`: the interface to a path or a URL, whatever is behind it."""

import contextlib
import os
from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol, TypeAlias

from ckptio._storage.locks import FolderLock
from ckptio._storage.network import ReplacedError
from ckptio._storage.progress import SILENT, Progress
from ckptio._storage.source import Source

PathLike: TypeAlias = str | os.PathLike[str]
CacheOption: TypeAlias = PathLike | Literal[False] | None

Piece: TypeAlias = bytes | memoryview
# Writes the pieces in order. Their memory may be reused as soon as it returns.
Write: TypeAlias = Callable[[list[Piece]], None]
# Passes a whole file to a `Write`. A store may call it a second time, to start over.
Produce: TypeAlias = Callable[[Write], None]


class Download(NamedTuple):
    """Options for a store that downloads a file before it is read. Other stores ignore them.

    Attributes:
        cache_dir: As for `ckptio.load`.
        progress: Counts the downloaded bytes.
        partly: Whether only a part will be read, so that range requests beat a download.
    """

    cache_dir: CacheOption = False
    progress: Progress = SILENT
    partly: bool = False


NO_CACHE = Download()


class Stat(NamedTuple):
    """What a store knows about a file.

    Attributes:
        size: Its length in bytes.
        modified: The Unix time of its last write, if the store tells.
        version: A string that changes when the file's contents do.
    """

    size: int
    modified: float | None
    version: str


class File(Protocol):
    """Something that can be read and written as a whole. `str` gives its name for messages."""

    def identity(self) -> str:
        """Return a string that is the same for every name of this file."""

    def open(self, download: Download = NO_CACHE) -> contextlib.AbstractContextManager[Source]:
        """Open one version of the file. Raise `ReplacedError` if versions could have been mixed."""

    def put(
        self, size: int, produce: Produce, progress: Progress = SILENT, *, durable: bool = True
    ) -> None:
        """Replace the file by the `size` bytes that `produce` writes, and create its folder.

        A store then holds the old file or the new one, never a part, even after a kill.
        """


class Store(File, Protocol):
    """A file or a folder at a path or URL. Nothing needs to exist there yet.

    Attributes:
        address: The path or URL. Unlike `str(store)`, it includes any credentials.
    """

    address: str

    def child(self, name: str) -> "Store":
        """Return the entry `name` of this folder."""

    def parent(self) -> "Store":
        """Return the folder that holds this entry."""

    def stat(self) -> Stat:
        """Describe this file, or raise `FileNotFoundError`."""

    def kind(self) -> str | None:
        """Return "file" or "directory", or None if nothing is there."""

    def list_names(self) -> list[str]:
        """Return the names in this folder. A folder that does not exist has none."""

    def list_files(self, prefix: str) -> dict[str, Stat]:
        """Describe the files here that start with `prefix`, and those in folders that do.

        The latter are named `folder/file`. If a bucket is missing, this raises.
        """

    def lock(self) -> FolderLock | None:
        """Create this folder and return its lock, or None if not every writer would see one."""
        return None

    def rename(self, new: "Store") -> None:
        """Rename this file or folder within its store.

        If the store can't rename a folder at once, it moves the files in alphabetical order.
        """

    def can_rename(self) -> bool:
        """Tell whether `rename` moves even a folder in one step."""
        return False

    def remove(self) -> None:
        """Remove this file, link or local folder, if it exists."""

    def remove_if_empty(self) -> None:
        """Remove this folder if it is empty. An object store has no empty folders."""

    def copy(self, target: "Store", check: Callable[[Source], object] | None = None) -> None:
        """Copy this file to any store, whole or not at all.

        `check` reads the version that was copied. If it raises, the target stays as it was.
        """
        with self.open() as first:
            size = first.size

        def produce(write: Write) -> None:
            # Open it in here, because closing is what notices a replaced file.
            with self.open() as source:
                if source.size != size:
                    raise ReplacedError(str(self))
                for chunk in source.chunks():
                    write([chunk])
                if check:
                    check(source)

        target.put(size, produce)


def counting(produce: Produce, progress: Progress) -> Produce:
    """Wrap `produce` so that `progress` counts each batch after it is written."""

    def produce_and_count(write: Write) -> None:
        def write_and_count(pieces: list[Piece]) -> None:
            write(pieces)
            progress.advance(sum(map(len, pieces)))

        produce(write_and_count)

    return produce_and_count
