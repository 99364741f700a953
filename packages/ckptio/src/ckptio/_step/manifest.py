"""A folder's manifest: each file's size and CRC-32, for files whose formats carry no checksum."""

import json
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ckptio._base.crc import crc32
from ckptio._base.errors import CorruptCheckpointError, damaged, unreadable
from ckptio._storage import atomic
from ckptio._storage.source import Source
from ckptio._storage.store import Piece, Produce, Store, Write

NAME = "ckptio.json"
_VERSION = 1


class Manifest(NamedTuple):
    """What a folder must hold. The field names are part of the stored format.

    Attributes:
        files: The `size` and `crc32` of each file, by its POSIX path in the folder.
        is_complete: False while the writer is still adding files.
        nan_weights: Whether the weights have gone NaN. It is stored only if so.
        nan_retry_from: As in `StepMetadata`. It is stored only if there are any.
    """

    files: dict[str, dict[str, int]]
    is_complete: bool = True
    nan_weights: bool = False
    nan_retry_from: tuple[int, ...] = ()

    @classmethod
    def read(cls, folder: Store) -> "Manifest | None":
        """Return the folder's manifest, or None if it has none."""
        try:
            file = folder.child(NAME)
            with file.open() as source:
                data = source.read(0, source.size)
        except FileNotFoundError:
            return None
        try:
            fields = json.loads(data)
            if fields["version"] <= _VERSION:
                files = {inside(name): _entry(**each) for name, each in fields["files"].items()}
                retries = tuple(map(int, fields.get("nan_retry_from", ())))
                return cls(files, fields["is_complete"], fields.get("nan_weights", False), retries)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise damaged(str(file), "it is not a valid manifest") from error
        raise ValueError(f"A later ckptio wrote {file}. Upgrade ckptio.")

    def write(self, folder: Store) -> None:
        data = self._encode()
        folder.child(NAME).put(len(data), lambda write: write([data]))

    def checksum(self) -> int:
        """Return a number that tells this folder's contents from another's. It is never 0."""
        return crc32(self._encode()) + 1

    def verify(self, folder: Store) -> None:
        """Read every file, and raise `CorruptCheckpointError` if one is not as it was written."""
        if not self.is_complete:
            raise unreadable(str(folder), "is incomplete: its save was interrupted.")
        for name in self.files:
            try:
                with folder.child(name).open() as source:
                    self.check(name, source)
            except FileNotFoundError:
                raise _changed(str(folder), f"{name} is missing") from None

    def check(self, name: str, source: Source) -> None:
        if _measure(source) != self.files[name]:
            raise _changed(source.name, "it fails its checksum")

    def _encode(self) -> bytes:
        fields = {"version": _VERSION, **self._asdict()}
        for name in "nan_weights", "nan_retry_from":
            if not fields[name]:
                del fields[name]
        return json.dumps(fields, indent=2).encode()


class Sealer:
    """Makes the manifest of a local folder. It does not read a file whose checksum it knows.

    Attributes:
        nan_weights: What the manifest will say about the weights.
        lacks_files: Whether other ranks have yet to add theirs.
    """

    def __init__(self, nan_retry_from: tuple[int, ...] = ()) -> None:
        self.nan_weights = False
        self.lacks_files = False
        self._nan_retry_from = nan_retry_from
        self._known: dict[tuple[str, str], dict[str, int]] = {}  # By name and version.

    def put(self, folder: Store, name: str, size: int, produce: Produce) -> None:
        """Write and sync a file, and take its checksum on the way."""
        entry = _entry(size, 0)

        def produce_and_sum(write: Write) -> None:
            def write_and_sum(pieces: list[Piece]) -> None:
                for piece in pieces:
                    entry["crc32"] = crc32(piece, entry["crc32"])
                write(pieces)

            entry["crc32"] = 0
            produce(write_and_sum)

        file = folder.child(name)
        file.put(size, produce_and_sum)
        self._known[name, file.stat().version] = entry

    def seal(self, folder: Store, *, is_complete: bool = True) -> None:
        """Sync all the files, and then write the manifest, unless it is up to date."""
        files = {}
        for name, version in versions_in(folder):
            if (name, version) not in self._known:
                file = folder.child(name)
                atomic.sync_file(file.address)
                atomic.sync_folder(file.parent().address)
                with file.open() as source:
                    self._known[name, version] = _measure(source)
            files[name] = self._known[name, version]
        manifest = Manifest(files, is_complete, self.nan_weights, self._nan_retry_from)
        if manifest != Manifest.read(folder):
            manifest.write(folder)


def versions_in(folder: Store) -> Iterator[tuple[str, str]]:
    """Yield the path and version of each file below a local folder, but for the manifest."""
    for path in sorted(Path(folder.address).rglob("*")):
        name = path.relative_to(folder.address).as_posix()
        if path.is_file() and name != NAME:
            yield name, folder.child(name).stat().version


def _changed(path: str, fact: str) -> CorruptCheckpointError:
    return unreadable(
        path,
        f"is damaged: {fact}. If you have changed the checkpoint on purpose, delete the {NAME} in "
        "its folder to accept that. Otherwise load an earlier one.",
    )


def _entry(size: int, crc32: int) -> dict[str, int]:
    return {"size": size, "crc32": crc32}


def _measure(source: Source) -> dict[str, int]:
    checksum = 0
    for chunk in source.chunks():
        checksum = crc32(chunk, checksum)
    return _entry(source.size, checksum)


def inside(name: str) -> str:
    """Return a path from a list of files, which must not lead out of its folder."""
    if os.path.isabs(name) or ".." in PurePosixPath(name.replace(os.sep, "/")).parts:
        raise ValueError(f"{name!r} leads out of the folder")
    return name
