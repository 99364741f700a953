"""Every private torch name that statecache uses, each with its reason."""

from typing import Any

import torch
from torch import nn

_torch: Any = torch  # Private names are untyped.


# The public ways in and out of a TypedStorage warn that it is deprecated, yet the pickles of
# quantized tensors and of tensor subclasses need it.
def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> object:
    return _torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def untyped(storage: Any) -> torch.UntypedStorage:
    inner: torch.UntypedStorage = storage._untyped_storage
    return inner


def tensor_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a module's own parameters and buffers. The public listings skip those set to None."""
    return module._parameters, module._buffers


def loads_by_copying(module: nn.Module) -> bool:
    """Tell whether `load_state_dict` does no more than copy tensors. Hooks have no public list."""
    return type(module).load_state_dict is nn.Module.load_state_dict and not any(
        type(part)._load_from_state_dict is not nn.Module._load_from_state_dict
        or part._load_state_dict_pre_hooks
        or part._load_state_dict_post_hooks
        for part in module.modules()
    )
