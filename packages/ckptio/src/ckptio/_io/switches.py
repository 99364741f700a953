"""The modes and environment variables by which torch's own `save` and `load` are steered."""

import os
import tempfile
import warnings

import torch

from ckptio._storage import atomic
from ckptio._storage.local import LocalStore
from ckptio._storage.source import FileSource
from ckptio._storage.store import File, Write

_FORCE = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"
_FORCE_NOT = "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"


def is_restricted(weights_only: bool | None) -> bool:
    """Decide as `torch.load` does, with the two switches that it reads from the environment."""
    is_on, is_off = (
        os.environ.get(name, "").lower() in ("1", "y", "yes", "true")
        for name in (_FORCE, _FORCE_NOT)
    )
    if is_on and is_off:
        raise RuntimeError(f"{_FORCE} and {_FORCE_NOT} are both set. Unset one of them.")
    if is_off and weights_only is None:
        warnings.warn(
            f"{_FORCE_NOT} is set, so this load can run any code that the file holds. Pass "
            "weights_only=True to prevent that.",
            stacklevel=3,
        )
        return False
    return is_on or weights_only is None or weights_only


def save_without_data(obj: object, file: File, *, durable: bool) -> None:
    """Have torch write the file under `skip_data`. On a disk, the tensors' bytes are holes."""

    def write_in_place(fd: int, is_stream: bool) -> None:
        with open(fd, "wb", closefd=False) as output:
            torch.save(obj, output)

    if isinstance(file, LocalStore) and file.can_rename():
        atomic.replace_with(file.address, write_in_place, durable=durable)
        return
    with tempfile.TemporaryFile() as spool:
        torch.save(obj, spool)
        spool.seek(0)
        source = FileSource(spool, str(file))

        def produce(write: Write) -> None:
            for chunk in source.chunks():
                write([chunk])

        file.put(source.size, produce, durable=durable)
