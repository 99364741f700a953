"""`Deferred`: a saved tensor that stays in its file until it is copied into a live one."""

from typing import Any, Protocol

import torch

from ckptio._base import torch_compat
from ckptio._base.trees import rebuild


class Stored(Protocol):
    """Where a deferred tensor's values are."""

    def check(self) -> None:
        """Raise if the part that this rank will read is damaged."""

    def copy_into(self, target: torch.Tensor) -> None:
        """Fill a tensor of its shape, or this rank's shard of one."""

    def read(self) -> torch.Tensor:
        """Return a new tensor, sharded like the live one."""


class Deferred(torch.Tensor):
    """`live.copy_(deferred)` streams it. Any other operation, as in a load hook, reads it first."""

    stored: Stored

    @staticmethod
    def of(stored: Stored, shape: tuple[int, ...], dtype: torch.dtype) -> "Deferred":
        tensor: Deferred = torch_compat.without_storage(Deferred, shape, dtype)
        tensor.stored = stored
        return tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.copy_ and type(args[1]) is cls and args[0].shape == args[1].shape:
            args[1].stored.copy_into(args[0])
            return args[0]
        with torch_compat.plain_dispatch():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        both = args, kwargs or {}
        args, kwargs = rebuild(
            both, both, lambda _, n, twin: n.stored.read() if type(n) is cls else n
        )
        return func(*args, **kwargs)
