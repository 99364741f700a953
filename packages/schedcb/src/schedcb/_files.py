"""Writes a schedule's state to a file, and reads it back."""

import contextlib
import io
import os
import shutil
import uuid
from collections.abc import Mapping
from typing import IO, Any

import torch

File = str | os.PathLike[str] | IO[bytes]


def write_state(state: Mapping[str, Any], file: File) -> None:
    """Write `state`. A path is replaced atomically, so it never holds a partial file."""
    buffer = io.BytesIO()
    torch.save(state, buffer)
    if not isinstance(file, str | os.PathLike):
        file.write(buffer.getvalue())
        return
    path = os.path.realpath(file)
    if os.path.exists(file) and not os.path.isfile(file):  # Never replace a device or a pipe.
        with open(file, "wb") as stream:
            stream.write(buffer.getvalue())
        return
    temporary = os.path.join(os.path.dirname(path), f".{uuid.uuid4().hex}.tmp")
    try:
        with open(temporary, "xb") as stream:
            stream.write(buffer.getvalue())
            stream.flush()
            os.fsync(stream.fileno())
        if os.path.exists(path):
            shutil.copymode(path, temporary)
        os.replace(temporary, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(file)) from error
    finally:
        with contextlib.suppress(OSError):
            os.remove(temporary)


def read_state(file: File) -> Any:
    """Read a state without running code from it."""
    allowed = torch.serialization.get_safe_globals()
    with torch.serialization.safe_globals([x for x in _numpy_scalars() if x not in allowed]):
        return torch.load(file, map_location="cpu", weights_only=True)


def _numpy_scalars() -> list[Any]:
    """List the globals to allow for loading NumPy scalars in a bare scheduler's state."""
    try:
        import numpy
    except ImportError:
        return []
    scalar = numpy.float64().__reduce__()[0]
    return [
        *((scalar, f"numpy.{module}.multiarray.scalar") for module in ("core", "_core")),
        numpy.dtype,
        *(type(numpy.dtype(name)) for name in ("float32", "float64", "int32", "int64")),
    ]
