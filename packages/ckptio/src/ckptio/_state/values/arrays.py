"""NumPy's arrays as tensors over the same memory, and its scalars and dtypes as plain data."""

import functools
import importlib
import sys
import warnings
from typing import Any

import torch


def is_array(cls: type) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and cls in (numpy.ndarray, numpy.memmap)


def as_tensor(array: Any) -> tuple[torch.Tensor, dict[str, Any]]:
    """Return the tensor, and what else `from_tensor` needs. Only a strided view is copied."""
    if not (array.flags.c_contiguous or array.flags.f_contiguous) or 0 in array.shape:
        array = array.copy()
    details = {}
    if not _has_torch_dtype(array.dtype):
        details = {"dtype": describe(array.dtype), "shape": list(array.shape)}
        array = _numpy().frombuffer(array.ravel(), "u1") if array.size else _numpy().empty(0, "u1")
    if min(array.strides, default=0) < 0:  # Along an axis of length 1.
        array = array.copy()
    if array.flags.writeable:
        return torch.from_numpy(array), details
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of writing to it, and a save only reads.
        return torch.from_numpy(array), details


def from_tensor(tensor: torch.Tensor, details: dict[str, Any]) -> Any:
    array = tensor.cpu().numpy()
    if "dtype" not in details:
        return array
    return _numpy().ndarray(details["shape"], _without_pointers(details["dtype"]), array)


def empty_of_objects(shape: list[int]) -> Any:
    return _numpy().empty(shape, object)


def describe(dtype: Any) -> Any:
    """Describe a dtype as the header of a .npy file does."""
    return _numpy().lib.format.dtype_to_descr(dtype)


def dtype_from(description: Any) -> Any:
    return _numpy().lib.format.descr_to_dtype(description)


def encode_scalar(scalar: Any) -> Any:
    """Return a Python number or string if that loses nothing, and else the bytes."""
    if _has_torch_dtype(scalar.dtype) or scalar.dtype.kind == "U":
        return scalar.item()
    return list(scalar.tobytes())


def decode_scalar(data: Any, description: Any) -> Any:
    dtype = _without_pointers(description)
    if isinstance(data, list):
        return _numpy().ndarray((), dtype, bytearray(data))[()]
    return dtype.type(data)


def _without_pointers(description: Any) -> Any:
    dtype = dtype_from(description)
    if dtype.hasobject:  # NumPy would take the file's bytes for addresses.
        raise ValueError(f"The checkpoint has raw bytes for the dtype {dtype}.")
    return dtype


@functools.lru_cache(maxsize=256)
def _has_torch_dtype(dtype: Any) -> bool:
    largest = {"b": 1, "i": 8, "u": 8, "f": 8, "c": 16}.get(dtype.kind, 0)
    return bool(dtype.isbuiltin == 1 and 0 < dtype.itemsize <= largest and dtype.char != "Q")


def _numpy() -> Any:
    return importlib.import_module("numpy")
