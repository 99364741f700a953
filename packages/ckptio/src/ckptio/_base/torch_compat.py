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

PLAIN_DTYPES = {dtype for dtype in STORAGE_CLASSES if not str(dtype).startswith("torch.q")}
NEWER_DTYPES: set[torch.dtype] = _torch.storage._new_dtypes()
_flags_of = _torch._C._get_tensor_metadata
_HAS_NAMED_TENSORS = hasattr(torch.Tensor, "has_names")


def is_plain(tensor: Any) -> bool:
    """Tell whether dtype, storage, shape and `requires_grad` are all that torch would pickle."""
    return (
        (tensor.is_cpu or tensor.is_cuda)
        and tensor.layout is torch.strided
        and tensor.dtype in PLAIN_DTYPES
        and not (tensor.is_nested or tensor.__dict__ or tensor._backward_hooks)
        and not (_HAS_NAMED_TENSORS and tensor.has_names())
        and not _flags_of(tensor)  # Lazy conjugation and negation.
    )


def has_flat_storage(tensor: Any) -> bool:
    """Tell whether a tensor's elements lie in its one storage, by its strides."""
    is_special = tensor.is_nested or tensor.is_quantized or tensor.is_meta
    return tensor.layout is torch.strided and not is_special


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


CHECKS_ITEM_TARGETS = torch.__version__ >= "2.10"


def item_target(unpickler: Any, *, has_mark: bool) -> object:
    """Return the object to which the restricted unpickler's next opcode assigns an item."""
    return unpickler.metastack[-1][-1] if has_mark else unpickler.stack[-3]


def restricted_unpickler(file: io.BytesIO, pickled: bytes) -> Any:
    """Return torch's unpickler for `weights_only=True`, on a file that holds `pickled`."""
    if b"ctorch.nested._internal.nested_tensor\n" in pickled:
        importlib.import_module("torch._dynamo")  # This puts jagged tensors on torch's list.
    return _torch._weights_only_unpickler.Unpickler(file, encoding="utf-8")


class _DeviceMap(dict[Any, Any]):
    """Poses as a dict, because torch refuses to place a wrapper subclass by a function."""

    def __init__(self, map_location: object) -> None:
        self._restore = restorer(map_location)

    def get(self, device: Any, default: Any = None) -> torch.device:
        return self._restore(torch.UntypedStorage(0), str(device)).device


@contextlib.contextmanager
def rebuilding_tensors(map_location: object, *, weights_only: bool) -> Iterator[None]:
    """Do what `torch.load` does around unpickling.

    Tensor subclasses read `map_location` from a thread-local, and sparse tensors queue up to have
    their indices checked at the end.
    """
    state = _torch.serialization._serialization_tls
    mapping = _DeviceMap(map_location) if callable(map_location) else map_location
    outer = state.map_location
    state.map_location = mapping
    try:
        yield
    finally:
        state.map_location = outer
    validate = _torch._utils._validate_loaded_sparse_tensors
    if "weights_only" in inspect.signature(validate).parameters:
        validate(weights_only=weights_only)
    else:
        validate()


def skips_data() -> bool:
    """Tell whether this thread is inside `torch.serialization.skip_data`."""
    return bool(_torch.serialization._serialization_tls.skip_data)


def loads_no_data() -> bool:
    """Tell whether `torch.load` would leave the tensors' bytes unread, as for fake tensors."""
    is_fake = _torch._C._get_dispatch_mode(_torch._C._TorchDispatchModeKey.FAKE) is not None
    return is_fake or skips_data()


# Where DDP, torch.compile, activation checkpointing and FSDP keep the module that they wrap.
WRAPPER_ATTRIBUTES = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}


def without_storage(cls: type, like: torch.Tensor) -> Any:
    """Return a CPU tensor of a subclass whose `__torch_dispatch__` supplies the values."""
    geometry = like.shape, like.stride(), like.storage_offset()
    return _torch.Tensor._make_wrapper_subclass(cls, *geometry, dtype=like.dtype, device="cpu")


def plain_dispatch() -> contextlib.AbstractContextManager[None]:
    """Leave `__torch_function__` out. The inherited one would make each result a subclass too."""
    context: contextlib.AbstractContextManager[None] = _torch._C.DisableTorchFunctionSubclass()
    return context


def loading_code(module: torch.nn.Module) -> set[str]:
    """Name the Python modules whose hooks or overrides take part when `module` loads its state.

    FSDP2's own hooks convert nothing, and don't count.
    """
    methods = [
        getattr(type(module), name)
        for name in ("load_state_dict", "_load_from_state_dict")
        if getattr(type(module), name) is not getattr(torch.nn.Module, name)
    ]
    hooks = (
        *module._load_state_dict_pre_hooks.values(),
        *module._load_state_dict_post_hooks.values(),
    )
    functions = [*methods, *(getattr(each, "hook", each) for each in hooks)]
    owners = {str(getattr(each, "__module__", "")) for each in functions}
    return {each for each in owners if "fsdp._fully_shard" not in each}


def is_extra_state(key: object) -> bool:
    """Tell whether a state dict's entry goes to `set_extra_state`, just as it was loaded."""
    return str(key).endswith(_torch.nn.modules.module._EXTRA_STATE_KEY_SUFFIX)


def is_initialized_optimizer(value: object) -> bool:
    """Tell an optimizer that takes hooks from a wrapper that never ran `Optimizer.__init__`."""
    is_optimizer = isinstance(value, torch.optim.Optimizer)
    return is_optimizer and "_optimizer_load_state_dict_pre_hooks" in vars(value)


def has_load_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Tell whether the user's hooks may rearrange a state before the optimizer loads it."""
    return bool(vars(optimizer).get("_optimizer_load_state_dict_pre_hooks"))


def version_of(tensor: torch.Tensor) -> int:
    """Count the in-place changes to a tensor and its views. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def never_compiled(function: Callable[..., None]) -> Callable[..., None]:
    """As `torch.compiler.disable`, which would import the compiler at once."""
    return _torch._disable_dynamo(function)  # type: ignore[no-any-return]


def has_scaled(scaler: object) -> bool:
    return vars(scaler).get("_scale") is not None


def is_stepping(scaler: object) -> bool:
    """Tell whether a `GradScaler` is between its `step` and its `update`."""
    return bool(vars(scaler).get("_per_optimizer_states"))


# The members of a `SequentialLR` or a `ChainedScheduler`, as an attribute and in its state dict.
SCHEDULER_MEMBERS = "_schedulers"
# What a scheduler's state dict has beside its settings and the progress that its class documents.
SCHEDULER_BOOKKEEPING = {"_get_lr_called_within_step", "_is_initial", "_last_lr", "_step_count"}

# The method with which torch's and torchdata's DataLoader start their workers.
START_WORKERS = "_get_iterator"
