"""The settings that hooks make when an epoch starts. A resume does not call those hooks again."""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

from ckptio._integrations.lightning import compat
from ckptio._state.values.leaves import ATOMS

_Key = tuple[str, str]  # An object's name, and its attribute.
_LEFT_ALONE = "training", "track_running_stats", "should_stop"  # These are restored by other means.


class EpochSettings:
    """Records which plain, public attributes change between two epochs.

    It looks at the Trainer, the modules, the datamodule, the datasets, and the callbacks that have
    no state of their own.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._before: dict[_Key, Any] | None = None
        self._changed: set[_Key] = set()

    def before_epoch(self, loaders: Sequence[Any]) -> None:
        self._before = self._read(loaders)

    def in_epoch(self, loaders: Sequence[Any]) -> None:
        if self._before is not None:
            self._note(self._read(loaders))
            self._before = None

    def capture(self, loaders: Sequence[Any]) -> dict[_Key, Any]:
        now = self._read(loaders)
        self._note(now)
        return {key: now[key] for key in sorted(self._changed) if key in now}

    def restore(self, saved: Mapping[_Key, Any], loaders: Sequence[Any]) -> None:
        self._changed |= saved.keys()
        owners = dict(self._owners(loaders))
        for (name, attribute), value in saved.items():
            owner: Any = owners.get(name)
            if attribute == "epoch" and hasattr(owner, "set_epoch"):
                owner.set_epoch(value)
            elif isinstance(owner, MutableMapping):
                owner[attribute] = value
            elif owner is not None:
                setattr(owner, attribute, value)

    def _note(self, now: dict[_Key, Any]) -> None:
        before = now if self._before is None else self._before
        self._changed |= {k for k in now if k not in before or repr(before[k]) != repr(now[k])}

    def _read(self, loaders: Sequence[Any]) -> dict[_Key, Any]:
        found = {}
        for name, owner in self._owners(loaders):
            attributes = dict(owner if name == "hparams" else getattr(owner, "__dict__", {}))
            if hasattr(owner, "set_epoch") and hasattr(owner, "epoch"):
                attributes["epoch"] = owner.epoch
            for attribute, value in attributes.items():
                if _is_setting(attribute, value):
                    found[name, attribute] = value
        return found

    def _owners(self, loaders: Sequence[Any]) -> Iterator[tuple[str, Any]]:
        trainer = self._trainer
        yield "trainer", trainer
        yield "datamodule", trainer.datamodule
        if isinstance(trainer.lightning_module.hparams, dict):
            yield "hparams", trainer.lightning_module.hparams
        for name, module in trainer.lightning_module.named_modules():
            yield f"module.{name}", module
        for number, loader in enumerate(loaders):
            for part in "dataset", "batch_sampler", "collate_fn":
                yield f"loader {number}.{part}", getattr(loader, part, None)
        for callback in filter(compat.is_plain_callback, trainer.callbacks):
            yield f"callback.{callback.state_key}", callback


def _is_setting(attribute: object, value: object) -> bool:
    if not isinstance(attribute, str) or attribute.startswith("_") or attribute in _LEFT_ALONE:
        return False
    return type(value) in ATOMS or (type(value) is tuple and ATOMS.issuperset(map(type, value)))
