"""Read safetensors files, through the library of that name."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ckptio import _torch_compat
from ckptio._errors import damaged, printable
from ckptio._source import Source
from ckptio._storages import MapLocation


def load(source: Source, map_location: MapLocation) -> dict[str, torch.Tensor]:
    restore = _torch_compat.restorer(map_location)
    tensors = {}
    with _opened(source) as file:
        for key in file.keys():  # noqa: SIM118 (it is no dict)
            # A copy, or the tensor would be a window on a file that may change or go.
            tensor = file.get_tensor(key).clone()
            storage = restore(tensor.untyped_storage(), "cpu")
            placed = torch.empty(0, dtype=tensor.dtype, device=storage.device)
            tensors[key] = placed.set_(storage, 0, tensor.shape, tensor.stride())
    return tensors


def count_tensors(source: Source) -> int:
    """Check the header against the file's size; the format has no checksums."""
    with _opened(source) as file:
        return len(file.keys())


@contextlib.contextmanager
def _opened(source: Source) -> Iterator[Any]:
    try:
        import safetensors
    except ImportError as error:
        advice = "Install the `safetensors` extra of ckptio, or run `pip install safetensors`."
        raise ImportError(printable(f"{source.name} is a safetensors file. {advice}")) from error
    try:
        with source.as_path() as path, safetensors.safe_open(path, "pt") as file:
            yield file
    except safetensors.SafetensorError as error:
        fact = f"it is a cut-off or broken safetensors file ({error})"
        raise damaged(source.name, fact) from error
