"""Give restored optimizers and schedulers the values of a config that has changed.

The config itself is never read. What `configure_optimizers` built from it is recorded in each
checkpoint, and compared with what it builds on resuming.
"""

import copy
import functools
import math
import types
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from tunecb._torch_compat import refresh_last_lr

Record = dict[str, Any]
Group = dict[str, Any]


def record(trainer: Any) -> Record:
    """Describe the optimizers and schedulers, which must be fresh from `configure_optimizers`."""
    return {
        "accumulate": trainer.accumulate_grad_batches,
        "optimizers": [
            {
                "groups": copy.deepcopy(_groups(optimizer)),
                "schedulers": [
                    {
                        "code": _describe_code(config.scheduler),
                        "state": _copy_state(config.scheduler.state_dict(), trainer),
                    }
                    for config in _configs(trainer, optimizer)
                ],
            }
            for optimizer in trainer.optimizers
        ],
    }


def apply(
    trainer: Any, old: Record, new: Record, old_batches: float, foreign: Sequence[tuple[Any, str]]
) -> None:
    """Set what a run begun with the new config would have here. If it is the old one, do nothing.

    Args:
        trainer: One that has restored its checkpoint, and set up its data.
        old: The record in the checkpoint.
        new: The record of this fit.
        old_batches: How many batches an epoch had.
        foreign: Each optimizer and param-group key that some callback sets itself.
    """
    lengths = _epoch_lengths(trainer, old, new, old_batches)
    for optimizer, was, now in zip(
        trainer.optimizers, old["optimizers"], new["optimizers"], strict=False
    ):
        configs = _configs(trainer, optimizer)
        is_stretched = lengths is not None and any(c.interval == "step" for c in configs)
        if is_stretched or _plain(was) != _plain(now):
            spared = {name for owner, key in foreign if owner is optimizer for name in _family(key)}
            _Change(trainer, optimizer, was, now).apply(lengths, spared)


class _Change:
    """The change of one optimizer and its schedulers."""

    def __init__(self, trainer: Any, optimizer: Any, old: Record, new: Record) -> None:
        self._trainer, self._optimizer, self._old, self._new = trainer, optimizer, old, new
        self._configs = _configs(trainer, optimizer)
        old_code, new_code = ([each["code"] for each in r["schedulers"]] for r in (old, new))
        self._is_same_code = old_code == new_code
        # How far each scheduler has come, of those whose course follows from their settings.
        self._steps = {
            index: config.scheduler.last_epoch - new["schedulers"][index]["state"]["last_epoch"]
            for index, config in enumerate(self._configs)
            if self._can_replay(index)
        }

    def apply(self, lengths: tuple[int, int] | None, spared: Collection[str]) -> None:
        restored = _groups(self._optimizer)
        before = self._replay(self._old, self._steps) if self._is_same_code else restored
        after = self._replay(self._new, self._stretched(lengths))
        for index, group in enumerate(self._optimizer.param_groups):
            group.update(restored[index])
            if index < min(len(before), len(after)):
                changed = _changed(before[index], after[index])
                if "lr" in changed:
                    kept = self._outside_factor(restored[index]["lr"], before[index]["lr"])
                    changed["lr"] = changed["lr"] * kept
                group.update({key: changed[key] for key in changed if key not in spared})
        for index, config in enumerate(self._configs):
            if index not in self._steps:
                self._merge_settings(index)
            if "lr" not in spared:
                self._keep_above_floor(config.scheduler, after)
        for config in self._configs:
            refresh_last_lr(config.scheduler)

    def _can_replay(self, index: int) -> bool:
        config = self._configs[index]
        counts = {len(self._old["groups"]), len(self._new["groups"])}
        return (
            isinstance(config.scheduler, LRScheduler)
            and not isinstance(config.scheduler, ReduceLROnPlateau)
            and not config.reduce_on_plateau
            and "last_epoch" in self._new["schedulers"][index]["state"]
            and counts == {len(self._optimizer.param_groups)}
        )

    def _stretched(self, lengths: tuple[int, int] | None) -> dict[int, int]:
        """Return the steps that each scheduler would have taken with epochs of the new length."""
        steps = dict(self._steps)
        for index, count in steps.items():
            config = self._configs[index]
            if lengths is not None and config.interval == "step":
                old, new = (max(1, length // config.frequency) for length in lengths)
                epochs, rest = divmod(count, old)
                steps[index] = epochs * new + min(rest, new - 1)
        return steps

    def _replay(self, fresh: Record, steps: Mapping[int, int]) -> list[Group]:
        """Start the schedulers from `fresh`, step them, and return the groups that come of it."""
        groups = self._optimizer.param_groups
        for group, values in zip(groups, fresh["groups"], strict=False):
            group.update(copy.deepcopy(values))
        for index in steps:
            state = _copy_state(fresh["schedulers"][index]["state"], self._trainer)
            self._configs[index].scheduler.load_state_dict(state)
        most = max(steps.values(), default=0)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That the optimizer has not stepped.
            for tick in range(most):
                for index, count in steps.items():  # Each at its own even pace.
                    if (tick + 1) * count // most > tick * count // most:
                        self._configs[index].scheduler.step()
        reached = zip(groups, fresh["groups"], strict=False)
        return [{key: group[key] for key in values} for group, values in reached]

    def _outside_factor(self, actual: Any, scheduled: Any) -> float:
        """Return what plateau schedulers and the user's own code have made of the rate."""
        factor = float(actual) / float(scheduled) if scheduled else 1.0
        plateaus = [isinstance(config.scheduler, ReduceLROnPlateau) for config in self._configs]
        if factor > 0 and plateaus.count(True) == 1 and self._is_same_code:
            was, now = (
                each["schedulers"][plateaus.index(True)]["state"]["factor"]
                for each in (self._old, self._new)
            )
            if was != now and was > 0:
                return float(now ** math.log(factor, was))  # As many reductions, of the new size.
        return factor

    def _merge_settings(self, index: int) -> None:
        """Give a scheduler that can't be replayed its changed settings, and keep its counts."""
        scheduler, fresh = self._configs[index].scheduler, self._new["schedulers"][index]["state"]
        earlier = self._old["schedulers"][index : index + 1]
        changed = _changed(earlier[0]["state"] if earlier else {}, fresh)
        scheduler.load_state_dict(scheduler.state_dict() | _copy_state(changed, self._trainer))

    def _keep_above_floor(self, scheduler: Any, unreduced: Sequence[Group]) -> None:
        floors = scheduler.min_lrs if isinstance(scheduler, ReduceLROnPlateau) else []
        for group, floor, start in zip(
            self._optimizer.param_groups, floors, unreduced, strict=False
        ):
            if (lowest := min(floor, float(start["lr"]))) > group["lr"]:
                group["lr"] = group["lr"] * 0 + lowest  # A tensor stays a tensor.


def _configs(trainer: Any, optimizer: Any) -> list[Any]:
    return [c for c in trainer.lr_scheduler_configs if c.scheduler.optimizer is optimizer]


def _groups(optimizer: Any) -> list[Group]:
    return [
        {key: value for key, value in group.items() if key not in ("params", "param_names")}
        for group in optimizer.param_groups
    ]


def _copy_state(state: Record, trainer: Any) -> Record:
    """Copy a scheduler's state, apart from the large things that a custom one may refer to."""
    large = trainer, trainer.lightning_module, *trainer.optimizers
    return copy.deepcopy(state, {id(each): each for each in large})


def _changed(old: Record, new: Record) -> Record:
    return {k: value for k, value in new.items() if k not in old or _plain(old[k]) != _plain(value)}


def _family(key: str) -> set[str]:
    """Return a param-group key with those that schedulers keep beside it."""
    stem = "momentum" if key == "betas" else key
    return {key, *(f"{role}_{stem}" for role in ("initial", "base", "max", "min", "swa"))}


def _epoch_lengths(
    trainer: Any, old: Record, new: Record, old_batches: float
) -> tuple[int, int] | None:
    """Return an epoch's old and new number of steps, if it has changed in a run of fixed epochs."""
    batches = old_batches, trainer.num_training_batches
    if trainer.max_steps != -1 or trainer.reload_dataloaders_every_n_epochs or math.inf in batches:
        return None
    was, now = (math.ceil(n / r["accumulate"]) for n, r in zip(batches, (old, new), strict=True))
    return None if was == now else (was, now)


def _describe_code(scheduler: Any) -> list[Any]:
    """Describe what a scheduler's state leaves out: its class, and its functions' settings."""
    found: list[Any] = [type(scheduler).__name__]
    for value in getattr(scheduler, "__dict__", {}).values():
        for item in value if isinstance(value, (list, tuple)) else [value]:
            if isinstance(item, LRScheduler):
                found.append(_describe_code(item))
            elif isinstance(item, functools.partial):
                found.append(_plain([item.args, item.keywords]))
            elif isinstance(item, (types.FunctionType, types.MethodType)):
                cells = [cell.cell_contents for cell in item.__closure__ or ()]
                found.append(_plain([cells, item.__defaults__, getattr(item, "__self__", None)]))
    return found


def _plain(value: Any, depth: int = 12) -> Any:
    """Reduce a value to built-in types that compare by `==`. What has no such form is None."""
    if depth == 0 or value is None or type(value) in (bool, int, str):
        return value if depth else None
    if isinstance(value, float):
        return None if math.isnan(value) else float(value)
    if isinstance(value, Mapping):
        return {str(key): _plain(item, depth - 1) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item, depth - 1) for item in value]
    if isinstance(value, torch.nn.Module):  # As in `lambda step: step / self.hparams.warmup`.
        return _plain(getattr(value, "hparams", None), depth - 1)
    return _plain(value.tolist(), depth - 1) if hasattr(value, "tolist") else None
