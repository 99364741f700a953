"""Give restored optimizers and schedulers the values of a config that has changed.

The config itself is never read. The schedulers are played from their start to the checkpoint's
step, with the old settings and with the new, and whatever then differs is taken over.
"""

import copy
import math
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from tunecb._settings import Record, changes, configs_of, copy_state, groups_of
from tunecb._torch_compat import refresh_last_lr, step_count

# An epoch's number of optimizer steps before and after, or None if it is as it was.
Stretch = tuple[int, int] | None


def adopt(
    trainer: Any, old: Record, new: Record, old_batches: float, foreign: Sequence[tuple[Any, str]]
) -> None:
    """Set what a run begun with the new config would have here. If it is the old one, do nothing.

    Args:
        trainer: One that has restored its checkpoint, and set up its data.
        old: The record of settings in the checkpoint.
        new: That of this fit.
        old_batches: How many batches an epoch had.
        foreign: Each optimizer and param-group key that some callback sets itself.
    """
    stretch = _stretch(trainer, old, new, old_batches)
    records = zip(trainer.optimizers, old["optimizers"], new["optimizers"], strict=False)
    for optimizer, was, now in records:
        has_steps = any(config.interval == "step" for config in configs_of(optimizer, trainer))
        if changes(was, now) or (stretch and has_steps):
            spared = {name for owner, key in foreign if owner is optimizer for name in _family(key)}
            _Mutation(trainer, optimizer, was, now).apply(stretch, spared)


class _Mutation:
    """The change of one optimizer and its schedulers."""

    def __init__(self, trainer: Any, optimizer: Any, old: Record, new: Record) -> None:
        self._trainer, self._optimizer, self._old, self._new = trainer, optimizer, old, new
        self._configs = configs_of(optimizer, trainer)[: len(new["schedulers"])]
        self._schedulers = [config.scheduler for config in self._configs]
        self._has_same_code = old["code"] == new["code"]

    def apply(self, stretch: Stretch, spared: Collection[str]) -> None:
        restored, steps = groups_of(self._optimizer), self._steps_taken()
        before = self._play(self._old, steps) if self._has_same_code else restored
        after = self._play(self._new, self._stretched(steps, stretch))
        for index in set(range(len(self._schedulers))) - steps.keys():
            self._update_settings(index)
        for index, group in enumerate(self._optimizer.param_groups):
            group.update(restored[index])
            if index < min(len(before), len(after)):
                changed = changes(before[index], after[index])
                if "lr" in after[index]:
                    rates = (each[index]["lr"] for each in (restored, before, after))
                    changed["lr"] = self._rate(index, *rates)
                group.update({key: value for key, value in changed.items() if key not in spared})
        for scheduler in self._schedulers:
            refresh_last_lr(scheduler)

    def _steps_taken(self) -> dict[int, int]:
        """Return how far each scheduler has come, of those whose course their settings fix."""
        steps: dict[int, int] = {}
        counts = {len(self._old["groups"]), len(self._new["groups"])}
        if counts != {len(self._optimizer.param_groups)}:  # As when layers are unfrozen.
            return steps
        for index, config in enumerate(self._configs):
            scheduler = config.scheduler
            follows_metric = config.reduce_on_plateau or isinstance(scheduler, ReduceLROnPlateau)
            first, last = map(step_count, (self._new["schedulers"][index], scheduler.state_dict()))
            if isinstance(scheduler, LRScheduler) and not follows_metric and last is not None:
                steps[index] = int(last - (first or 0))
        return steps

    def _stretched(self, steps: Mapping[int, int], stretch: Stretch) -> dict[int, int]:
        """Return the steps that each scheduler would have taken with epochs of the new length."""
        stretched = dict(steps)
        for index, count in steps.items():
            config = self._configs[index]
            if stretch and config.interval == "step":
                old, new = (max(1, length // config.frequency) for length in stretch)
                epochs, rest = divmod(count, old)
                stretched[index] = epochs * new + min(rest, new - 1)
        return stretched

    def _play(self, start: Record, steps: Mapping[int, int]) -> list[Record]:
        """Step the schedulers on from `start`, and return the param groups that come of it."""
        pairs = list(zip(self._optimizer.param_groups, start["groups"], strict=False))
        for group, values in pairs:
            group.update(copy.deepcopy(values))
        for index in steps:
            state = copy_state(start["schedulers"][index], self._trainer)
            self._schedulers[index].load_state_dict(state)
        most = max(steps.values(), default=0)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That the optimizer has not stepped.
            for tick in range(most):
                for index, count in steps.items():  # Each at its own even pace.
                    if (tick + 1) * count // most > tick * count // most:
                        self._schedulers[index].step()
        return [{key: group[key] for key in values} for group, values in pairs]

    def _update_settings(self, index: int) -> None:
        """Give a scheduler that can't be played its changed settings, and keep its counts."""
        earlier = self._old["schedulers"][index] if self._has_same_code else {}
        changed = copy_state(changes(earlier, self._new["schedulers"][index]), self._trainer)
        self._schedulers[index].load_state_dict(self._schedulers[index].state_dict() | changed)

    def _rate(self, group: int, actual: Any, before: Any, after: Any) -> Any:
        """Return the new rate, with the share that plateaus and the user's code left of the old."""
        if actual is None or not before or after is None:  # Some optimizers choose their own.
            return actual if before == after else after
        share = new_share = float(actual) / float(before)
        for index, scheduler in enumerate(self._schedulers):
            if isinstance(scheduler, ReduceLROnPlateau) and self._has_same_code and after:
                factor = self._old["schedulers"][index]["factor"]
                if factor != scheduler.factor and min(factor, share) > 0:
                    new_share = scheduler.factor ** math.log(share, factor)  # As many reductions.
                for floor in scheduler.min_lrs[group : group + 1]:
                    new_share = max(new_share, min(1.0, floor / float(after)))
        return actual if (after, new_share) == (before, share) else after * new_share


def _family(key: str) -> set[str]:
    """Return a param-group key with those that schedulers keep beside it."""
    stem = "momentum" if key == "betas" else key
    return {key, *(f"{role}_{stem}" for role in ("initial", "base", "max", "min", "swa"))}


def _stretch(trainer: Any, old: Record, new: Record, old_batches: float) -> Stretch:
    """Compare the lengths of an epoch. They matter only in a run that epochs measure."""
    batches = old_batches, trainer.num_training_batches
    if trainer.max_steps != -1 or trainer.reload_dataloaders_every_n_epochs or math.inf in batches:
        return None
    was, now = (math.ceil(n / r["accumulate"]) for n, r in zip(batches, (old, new), strict=True))
    return None if was == now else (was, now)
