"""Write to a file object that the caller opened."""

import errno
import io
from typing import IO

from ckptio._format.zip.batches import Piece


def require_binary(file: object, method: str) -> None:
    """Refuse what is neither a path nor a binary file that has `method`."""
    if isinstance(file, io.TextIOBase):
        raise TypeError(f"The file is open in text mode. Open it with '{method[0]}b'.")
    if not hasattr(file, method):
        raise TypeError(
            f"Expected a path, a URL or an open binary file, got {type(file).__name__}."
        )


def write_pieces(file: IO[bytes], pieces: list[Piece]) -> None:
    # Joined into a copy, because the file may keep what it is given.
    data = b"".join(pieces)
    while data:
        written: int | None = file.write(data)
        if not isinstance(file, io.RawIOBase):
            return
        if not written:  # Only a raw file may take less than all.
            raise BlockingIOError(errno.EAGAIN, "The file accepted no bytes; is it non-blocking?")
        data = data[written:]
