"""Read and write safetensors files. A whole file is loaded by the library of that name."""

import contextlib
import functools
import importlib
import json
import math
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from ckptio._base import torch_compat
from ckptio._base.errors import damaged, printable
from ckptio._base.memory import Blob, Capture, DeviceBytes, view_of
from ckptio._base.staging import DeviceReader
from ckptio._base.trees import KeyPath
from ckptio._format.pickles import inert
from ckptio._format.pickles.keys import prune
from ckptio._format.pickles.scan import Claim
from ckptio._format.pickles.storages import MapLocation
from ckptio._storage.source import Source
from ckptio._storage.store import Write

NO_DTYPE = "safetensors.Tensor"  # The stand-in for a tensor that this torch can't hold.
_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_DTYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_PAIRED = {"F4": "float4_e2m1fn_x2"}  # The header counts values, and torch counts pairs of them.
_CODES = {getattr(torch, name, None): code for code, name in (_DTYPES | _PAIRED).items()}
_global_named = functools.cache(inert.global_named)  # Each is a new class, which takes time.


def load(
    source: Source, map_location: MapLocation, keys: list[KeyPath] | None
) -> dict[str, torch.Tensor]:
    restore = torch_compat.restorer(map_location)
    tensors = {}
    with _opened(source) as file:
        names = dict.fromkeys(file.keys())
        for key in names if keys is None else prune(names, keys, source.name):
            # Copy it, because the tensor maps a file that may change or be deleted.
            tensor = file.get_tensor(key).clone()
            storage = restore(tensor.untyped_storage(), "cpu")
            placed = torch.empty(0, dtype=tensor.dtype, device=storage.device)
            tensors[key] = placed.set_(storage, 0, tensor.shape, tensor.stride())
    return tensors


def count_tensors(source: Source) -> int:
    """Check the header against the file's size; the format has no checksums."""
    with _opened(source) as file:
        return len(file.keys())


def describe(source: Source) -> tuple[dict[str, inert.Call], dict[str, int]]:
    """Return stand-ins for what torch would pickle, and say where each storage's bytes start.

    The library can't do this from a header alone, as it must be for a file behind a URL.
    """
    data_start = _LENGTH_BYTES + int.from_bytes(source.read(0, _LENGTH_BYTES), "little")
    tree = {}
    starts = {}
    try:
        if data_start > min(source.size, _MAX_HEADER_BYTES):
            raise ValueError("the header is too large")
        header = json.loads(source.read(_LENGTH_BYTES, data_start - _LENGTH_BYTES))
        for name, entry in header.items():
            if name != "__metadata__":
                start, end = entry["data_offsets"]
                if not 0 <= start <= end <= source.size - data_start:
                    raise ValueError(f"{name} lies outside the file")
                starts[name] = data_start + start
                tree[name] = _stand_in(source.name, name, entry, end - start)
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise _broken(source, error) from error
    return tree, starts


class Form(NamedTuple):
    """What a header says about a tensor."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def header_for(
    forms: Mapping[str, Form], metadata: dict[str, str] | None
) -> tuple[bytes, list[str]]:
    """Return the start of a file, and the order in which the tensors' bytes must follow."""
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    # The widest dtypes come first, so that every tensor is aligned.
    names = sorted(forms, key=lambda name: (-forms[name].dtype.itemsize, name))
    end = 0
    for name in names:
        dtype, shape = forms[name]
        if dtype not in _CODES:
            raise ValueError(
                printable(f"{name} is a {dtype}, and safetensors has no dtype for it.")
            )
        if _CODES[dtype] in _PAIRED:
            shape = *shape[:-1], 2 * shape[-1]
        start = end
        end += forms[name].nbytes
        header[name] = {"dtype": _CODES[dtype], "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text, names


def capture(tensors: dict[str, torch.Tensor], metadata: dict[str, str] | None) -> Capture | None:
    """Return the file's header and its tensors' live memory, or None for unusual tensors.

    The library's own writer holds the GIL, so it would stop training from a background thread.
    """
    if not all(_is_dense(each) and each.dtype in _CODES for each in tensors.values()):
        return None
    forms = {name: Form(each.dtype, each.shape) for name, each in tensors.items()}
    header, names = header_for(forms, metadata)
    blobs: list[Blob] = []
    for name in names:
        tensor = tensors[name].detach().resolve_conj().contiguous()
        storage = (tensor.clone() if tensor.storage_offset() else tensor).untyped_storage()
        blobs.append((view_of if tensor.is_cpu else DeviceBytes)(storage, tensor.nbytes))
    return Capture(header, blobs)


def size_of(captured: Capture) -> int:
    return len(captured.pickled) + sum(blob.nbytes for blob in captured.blobs)


def write_to(captured: Capture, write: Write) -> None:
    write([captured.pickled])
    reader = DeviceReader(captured.blobs)
    for blob in captured.blobs:
        if isinstance(blob, DeviceBytes):
            for piece in reader.read(blob):
                write([piece])
        elif blob.nbytes:
            write([blob])


def _is_dense(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return is_plain and tensor.layout is torch.strided and not tensor.is_meta


def _stand_in(file: str, key: str, entry: dict[str, Any], nbytes: int) -> inert.Call:
    code = entry["dtype"]
    shape = entry["shape"]
    named = _global_named
    fields = "storage", named("torch.storage", "UntypedStorage"), key, "cpu", nbytes
    storage = inert.StorageRef(fields, Claim(key, torch.uint8, nbytes), file)
    dtype = (_DTYPES | _PAIRED).get(code, "")
    if not hasattr(torch, dtype) or (code in _PAIRED and shape[-1] % 2):
        return named(*NO_DTYPE.split("."))(code, str(shape), storage)
    if code in _PAIRED:
        shape = [*shape[:-1], shape[-1] // 2]
    hollow = torch.empty(shape, dtype=getattr(torch, dtype), device="meta")
    if hollow.nbytes != nbytes:
        raise ValueError(f"{key} has the wrong size for its shape")
    args: tuple[Any, ...] = storage, 0, tuple(shape), hollow.stride(), False, OrderedDict()
    return named("torch._utils", "_rebuild_tensor_v3")(*args, named("torch", dtype))


def _library(module: str, name: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{printable(name)} is a safetensors file. Install the `safetensors` extra of ckptio, "
            "or run `pip install safetensors numpy`."
        ) from error


def _broken(source: Source, error: Exception) -> Exception:
    return damaged(source.name, f"it is a cut-off or broken safetensors file ({error})")


@contextlib.contextmanager
def _opened(source: Source) -> Iterator[Any]:
    library = _library("safetensors", source.name)
    try:
        with source.as_path() as path, library.safe_open(path, "pt") as file:
            yield file
    except library.SafetensorError as error:
        raise _broken(source, error) from error
