"""Make a `ModelCheckpoint` save after the module's own hook, and never over a sound checkpoint."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

from ckptio._integrations.lightning import compat
from ckptio._state.weights import Masks


class Checkpointing:
    """Its changes to the callbacks last until `stack` is closed."""

    def __init__(self, trainer: Any, stack: contextlib.ExitStack) -> None:
        self._trainer = trainer
        self._masks = Masks()
        self._masks.learn(trainer.lightning_module.parameters())
        self._has_warned = False
        self._postponed: list[Callable[[], object]] = []
        callbacks = compat.callbacks_of(trainer, "ModelCheckpoint")
        for callback in callbacks:
            for method, path in compat.SAVING_METHODS.items():
                guard = functools.partial(self._unless_nan, callback, path)
                stack.enter_context(compat.wrapped(callback, method, guard))
        for hook, (owner, method) in compat.calls_after_module_hooks(trainer).items():
            if callbacks and compat.has_hook(trainer.lightning_module, hook):
                stack.enter_context(compat.wrapped(owner, method, self._run_postponed))
                for callback in callbacks:
                    stack.enter_context(compat.wrapped(callback, hook, self._postpone))

    def _postpone(self, hook: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._postponed.append(functools.partial(hook, *args, **kwargs))

    def _run_postponed(self, method: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        while self._postponed:
            self._postponed.pop(0)()
        method(*args, **kwargs)

    def _unless_nan(self, callback: Any, path: str, save: Callable[..., None], *args: Any) -> None:
        trainer = self._trainer
        earlier = getattr(callback, path)
        trained = (each for each in trainer.lightning_module.parameters() if each.requires_grad)
        has_nan = bool(earlier) and self._masks.finds_nan(trained)
        if not (earlier and trainer.strategy.reduce_boolean_decision(has_nan, all=False)):
            save(*args)
        elif not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"Step {trainer.global_step} has NaN in its weights, so it is not saved, and "
                f"{earlier} stays.",
                stacklevel=2,
            )
