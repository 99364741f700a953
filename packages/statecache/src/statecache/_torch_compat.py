"""Every private torch name that statecache uses, each with its reason."""

import inspect
import io
import pickle
import traceback
from typing import Any

import torch
from torch import nn

_torch: Any = torch  # Private names are untyped.
# Where a module keeps its mode, children, tensors and hooks, and a ParameterList or Dict its keys.
STRUCTURE = (*vars(nn.Module()), "_size", "_keys")


# The pickles of quantized tensors and of tensor subclasses need a TypedStorage. The public ways to
# wrap and unwrap one give a deprecation warning.
def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> object:
    return _torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def untyped(storage: Any) -> torch.UntypedStorage:
    inner: torch.UntypedStorage = storage._untyped_storage
    return inner


def tensor_dicts(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a module's parameter and buffer dicts. The public methods skip None entries."""
    return module._parameters, module._buffers


def loads_by_copying(module: nn.Module) -> bool:
    """Tell whether `load_state_dict` only copies tensors. No public API lists a module's hooks."""
    return type(module).load_state_dict is nn.Module.load_state_dict and not any(
        type(part)._load_from_state_dict is not nn.Module._load_from_state_dict
        or part._load_state_dict_pre_hooks
        or part._load_state_dict_post_hooks
        for part in module.modules()
    )


def replica_group(wrapper: nn.Module) -> Any:
    """Return the group over which FSDP1's hybrid sharding replicates, or None."""
    return vars(wrapper).get("_inter_node_pg")


def members_of(scheduler: object) -> list[Any]:
    """Return what a SequentialLR or a ChainedScheduler holds. No public name has that."""
    return list(getattr(scheduler, "_schedulers", ()))


def last_rates(scheduler: object) -> Any:
    """Return the rates that it last set, or None. `get_last_lr` raises if there are none."""
    return getattr(scheduler, "_last_lr", None)


def is_loading_weights_only() -> bool:
    """Tell whether torch's restricted unpickler has called us. It passes no flag to say so."""
    namespace = vars(_torch._weights_only_unpickler)
    stack = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_globals is namespace for frame, _ in stack)


def allowed_global(module: str, name: str) -> Any:
    """Have torch's restricted unpickler look a name up. Its own allowlist is not public."""
    lookup = pickle.GLOBAL + f"{module}\n{name}\n".encode() + pickle.STOP
    return _torch._weights_only_unpickler.Unpickler(io.BytesIO(lookup)).load()
