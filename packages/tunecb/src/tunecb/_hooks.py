"""The base class, which turns the chosen Lightning hooks into calls of `_handle`.

Pickles from 0.1.0 name `tunecb._hooks.TuneCallback`, so that name must stay importable.
"""

from collections.abc import Callable, Sequence
from typing import Any

from tunecb._lightning_compat import HOOKS, CallbackBase


class TuneCallback(CallbackBase):
    """Calls `_handle(trainer, pl_module)`, which a subclass overrides, at the chosen hooks.

    Args:
        on: The name of a Lightning hook without its `on_`, or a list or tuple of them.
    """

    def __init__(self, on: str | Sequence[str] = "validation_end") -> None:
        super().__init__()
        names = list(on) if isinstance(on, Sequence) and not isinstance(on, str) else [on]
        if not names or not all(isinstance(name, str) and f"on_{name}" in HOOKS for name in names):
            valid = ", ".join(repr(hook.removeprefix("on_")) for hook in HOOKS)
            raise ValueError(f"on={on!r} is not a Lightning hook, or a list of them. Use: {valid}.")
        self._on = [f"on_{name}" for name in names]

    def _handle(self, trainer: Any, pl_module: Any) -> None:
        raise NotImplementedError(f"{type(self).__name__} must override _handle.")

    def _dispatch_hook(self, hook: str, trainer: Any, pl_module: Any) -> None:
        if hook in self._on:
            self._handle(trainer, pl_module)


def _method_for(hook: str) -> Callable[..., None]:
    def method(self: TuneCallback, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        self._dispatch_hook(hook, trainer, pl_module)

    method.__name__ = hook
    method.__qualname__ = f"TuneCallback.{hook}"
    return method


for _hook in HOOKS:
    setattr(TuneCallback, _hook, _method_for(_hook))
