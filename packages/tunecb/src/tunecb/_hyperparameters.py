"""The hyperparameters that the module and its data module save: now, and in a checkpoint."""

from collections.abc import Mapping
from typing import Any

from tunecb._settings import changes

_KEYS = "hyper_parameters", "datamodule_hyper_parameters"


def live_hyperparameters(trainer: Any) -> list[Any]:
    """Return the module's and the data module's, as Lightning would save them."""
    owners = trainer.lightning_module, trainer.datamodule
    found = [getattr(owner, "hparams", {}) for owner in owners]
    return [dict(each) if isinstance(each, dict) else each for each in found]


def saved_hyperparameters(checkpoint: Mapping[str, Any]) -> list[Any]:
    return [checkpoint.get(key, {}) for key in _KEYS]


def _changed_values(old: Any, new: Any) -> list[tuple[Any, Any]]:
    """Return the old and the new value of each hyperparameter that differs, however nested."""
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        pairs = [(old.get(key), new[key]) for key in changes(dict(old), dict(new))]
        return [each for was, now in pairs for each in _changed_values(was, now)]
    return [(old, new)]


def changes_since(saved: list[Any], trainer: Any) -> list[tuple[Any, Any]]:
    pairs = zip(saved, live_hyperparameters(trainer), strict=True)
    return [each for old, new in pairs for each in _changed_values(old, new)]
