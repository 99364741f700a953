"""Keep a run stopped that `EarlyStopping` has ended, unless the user has changed its terms."""

from typing import Any

from ckptio._integrations.lightning import compat

_LIMITS = "max_epochs", "min_epochs", "max_steps", "min_steps"
_SETTINGS = "patience", "min_delta", "stopping_threshold", "divergence_threshold"


class Stopping:
    """Build it before Lightning restores the callbacks, which overwrites their patience."""

    def __init__(self, trainer: Any) -> None:
        self._callbacks = compat.callbacks_of(trainer, "EarlyStopping")
        self._patience = [each.patience for each in self._callbacks]
        settings = [getattr(each, name) for each in self._callbacks for name in _SETTINGS]
        values = [*(getattr(trainer, name) for name in _LIMITS), *settings]
        self.terms = [None if each is None else float(each) for each in values]

    def stays_stopped(self, saved_terms: object) -> bool:
        """Call it after the restore. Without `saved_terms`, it goes by the patience alone."""
        is_same = saved_terms in (None, self.terms)
        is_stopped = False
        for callback, patience in zip(self._callbacks, self._patience, strict=True):
            is_same &= callback.patience == patience
            is_stopped |= compat.has_stopped(callback)
            callback.patience = patience
        for callback in () if is_same else self._callbacks:
            compat.forget_stop(callback)
        return is_stopped and is_same
