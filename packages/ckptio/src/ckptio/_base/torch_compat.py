"""Every private torch name that ckptio uses, each with its reason.

torch's file format is defined by these names, and has no public API below `save` and `load`.
"""

import contextlib
import importlib
import inspect
import io
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._weights_only_unpickler

_torch: Any = torch  # Private names are untyped, and differ between versions.

# The function that a dense tensor's pickle calls.
rebuild_tensor: Callable[..., torch.Tensor] = _torch._utils._rebuild_tensor_v2

# A pickle gives a storage's dtype as a class, such as `torch.FloatStorage`. Newer dtypes have none.
STORAGE_CLASSES: dict[torch.dtype, type] = {
    dtype: getattr(torch, name)
    for dtype, name in _torch.storage._dtype_to_storage_type_map().items()
}

# Also right for the quantized dtypes, where `dtype.itemsize` is not on every version.
ELEMENT_SIZES: dict[torch.dtype, int] = {
    dtype: _torch._utils._element_size(dtype) for dtype in STORAGE_CLASSES
}

_PLAIN_DTYPES = {dtype for dtype in STORAGE_CLASSES if not str(dtype).startswith("torch.q")}
_flags_of = _torch._C._get_tensor_metadata
_HAS_NAMED_TENSORS = hasattr(torch.Tensor, "has_names")


def is_plain(tensor: Any) -> bool:
    """Tell whether dtype, storage, shape and `requires_grad` are all that torch would pickle."""
    return (
        (tensor.is_cpu or tensor.is_cuda)
        and tensor.layout is torch.strided
        and tensor.dtype in _PLAIN_DTYPES
        and not (tensor.is_nested or tensor.__dict__ or tensor._backward_hooks)
        and not (_HAS_NAMED_TENSORS and tensor.has_names())
        and not _flags_of(tensor)  # Lazy conjugation and negation.
    )


# The public ways in and out of a TypedStorage warn that it is deprecated, yet pickles need it.
def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> object:
    return _torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def untyped(storage: Any) -> torch.UntypedStorage:
    inner: torch.UntypedStorage = storage._untyped_storage
    return inner


def storage_type(name: str) -> Any:
    """Return a stand-in with a `dtype` for a class such as FloatStorage, or raise KeyError."""
    return _torch.serialization.StorageType(name)


def location_tag(storage: torch.UntypedStorage) -> str:
    """Name a storage's device as files do, honouring `torch.serialization.register_package`."""
    tag: str = _torch.serialization.location_tag(storage)
    return tag


def restorer(map_location: object) -> Callable[[torch.UntypedStorage, str], torch.UntypedStorage]:
    """Turn any form of `map_location` into one function, exactly as `torch.load` does."""
    return _torch.serialization._get_restore_location(map_location)  # type: ignore[no-any-return]


def restricted_unpickler(pickled: bytes) -> Any:
    """Return the unpickler behind `weights_only=True`, which honours `safe_globals`."""
    if b"ctorch.nested._internal.nested_tensor\n" in pickled:
        importlib.import_module("torch._dynamo")  # This puts jagged tensors on torch's list.
    return _torch._weights_only_unpickler.Unpickler(io.BytesIO(pickled), encoding="utf-8")


@contextlib.contextmanager
def rebuilding_tensors(map_location: object, *, weights_only: bool) -> Iterator[None]:
    """Do what `torch.load` does around unpickling.

    Tensor subclasses read `map_location` from a thread-local, and sparse tensors queue up to have
    their indices checked at the end.
    """
    state = _torch.serialization._serialization_tls
    outer, state.map_location = state.map_location, map_location
    try:
        yield
    finally:
        state.map_location = outer
    validate = _torch._utils._validate_loaded_sparse_tensors
    if "weights_only" in inspect.signature(validate).parameters:
        validate(weights_only=weights_only)
    else:
        validate()


def shard_place(file: str, offset: int, length: int) -> object:
    """Describe an item's location, in the class that torch's own reader of sharded folders expects."""
    module = importlib.import_module("torch.distributed.checkpoint.filesystem")
    return module._StorageInfo(file, offset, length)
