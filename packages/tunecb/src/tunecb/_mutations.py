"""Apply a changed config, such as a PBT mutation, to restored optimizers and schedulers.

The config itself is never read. The schedulers are replayed from step 0 to the checkpoint's step
twice: with the old settings, and with the new. Where the results differ, the new value is applied.
"""

import copy
import math
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from tunecb._settings import Record, changes, configs_of, copy_state, groups_of
from tunecb._torch_compat import refresh_last_lr, step_count

# The old and the new number of optimizer steps per epoch, or None if it has not changed.
EpochLengths = tuple[int, int] | None


def apply_new_config(
    trainer: Any,
    old: Record,
    new: Record,
    old_batches: float,
    external_keys: Sequence[tuple[Any, str]],
) -> None:
    """Set the values that the run would have now if it had started with the new config.

    If the config has not changed, nothing is touched.

    Args:
        trainer: A Trainer that has restored its checkpoint and set up its data.
        old: The settings that the checkpoint recorded.
        new: The settings of this fit.
        old_batches: The number of batches per epoch when the checkpoint was saved.
        external_keys: The (optimizer, param-group key) pairs to skip, as callbacks set them.
    """
    epoch_lengths = _epoch_lengths(trainer, old, new, old_batches)
    records = zip(trainer.optimizers, old["optimizers"], new["optimizers"], strict=False)
    for optimizer, was, now in records:
        has_steps = any(config.interval == "step" for config in configs_of(optimizer, trainer))
        if changes(was, now) or (epoch_lengths and has_steps):
            skipped_keys = {
                name
                for owner, key in external_keys
                if owner is optimizer
                for name in _related_keys(key)
            }
            _Mutation(trainer, optimizer, was, now).apply(epoch_lengths, skipped_keys)


class _Mutation:
    """Applies the new settings to one optimizer and its schedulers."""

    def __init__(self, trainer: Any, optimizer: Any, old: Record, new: Record) -> None:
        self._trainer = trainer
        self._optimizer = optimizer
        self._old = old
        self._new = new
        self._configs = configs_of(optimizer, trainer)[: len(new["schedulers"])]
        self._schedulers = [config.scheduler for config in self._configs]
        self._has_same_code = old["code"] == new["code"]

    def apply(self, epoch_lengths: EpochLengths, skipped_keys: Collection[str]) -> None:
        restored = groups_of(self._optimizer)
        steps = self._steps_taken()
        before = self._replay(self._old, steps) if self._has_same_code else restored
        after = self._replay(self._new, self._rescale_steps(steps, epoch_lengths))
        for index in set(range(len(self._schedulers))) - steps.keys():
            self._update_settings(index)
        for index, group in enumerate(self._optimizer.param_groups):
            group.update(restored[index])
            if index < min(len(before), len(after)):
                changed = changes(before[index], after[index])
                if "lr" in after[index]:
                    rates = (each[index]["lr"] for each in (restored, before, after))
                    changed["lr"] = self._new_lr(index, *rates)
                group.update(
                    {key: value for key, value in changed.items() if key not in skipped_keys}
                )
        for scheduler in self._schedulers:
            refresh_last_lr(scheduler)

    def _steps_taken(self) -> dict[int, int]:
        """Return the step count of each scheduler that can be replayed from its settings alone."""
        steps: dict[int, int] = {}
        counts = {len(self._old["groups"]), len(self._new["groups"])}
        if counts != {len(self._optimizer.param_groups)}:  # For example, layers were unfrozen.
            return steps
        for index, config in enumerate(self._configs):
            scheduler = config.scheduler
            follows_metric = config.reduce_on_plateau or isinstance(scheduler, ReduceLROnPlateau)
            first, last = map(step_count, (self._new["schedulers"][index], scheduler.state_dict()))
            if isinstance(scheduler, LRScheduler) and not follows_metric and last is not None:
                steps[index] = int(last - (first or 0))
        return steps

    def _rescale_steps(
        self, steps: Mapping[int, int], epoch_lengths: EpochLengths
    ) -> dict[int, int]:
        """Return the steps that each scheduler would have taken with epochs of the new length."""
        rescaled = dict(steps)
        for index, count in steps.items():
            config = self._configs[index]
            if epoch_lengths and config.interval == "step":
                old, new = (max(1, length // config.frequency) for length in epoch_lengths)
                epochs, rest = divmod(count, old)
                rescaled[index] = epochs * new + min(rest, new - 1)
        return rescaled

    def _replay(self, start: Record, steps: Mapping[int, int]) -> list[Record]:
        """Reset the schedulers to `start`, step them, and return the resulting param groups."""
        pairs = list(zip(self._optimizer.param_groups, start["groups"], strict=False))
        for group, values in pairs:
            group.update(copy.deepcopy(values))
        for index in steps:
            state = copy_state(start["schedulers"][index], self._trainer)
            self._schedulers[index].load_state_dict(state)
        most = max(steps.values(), default=0)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns that the optimizer has not stepped.
            for tick in range(most):
                for index, count in steps.items():  # Spread each scheduler's steps evenly.
                    if (tick + 1) * count // most > tick * count // most:
                        self._schedulers[index].step()
        return [{key: group[key] for key in values} for group, values in pairs]

    def _update_settings(self, index: int) -> None:
        """Update the changed settings of a scheduler that can't be replayed. Keep its counters."""
        earlier = self._old["schedulers"][index] if self._has_same_code else {}
        changed = copy_state(changes(earlier, self._new["schedulers"][index]), self._trainer)
        self._schedulers[index].load_state_dict(self._schedulers[index].state_dict() | changed)

    def _new_lr(self, group: int, actual: Any, before: Any, after: Any) -> Any:
        """Return the new learning rate, keeping the scaling by ReduceLROnPlateau or user code.

        `actual` is the restored rate. `before` and `after` are the replayed rates with the old and
        the new settings. If `actual` is a tenth of `before`, the result is a tenth of `after`.
        """
        # The rate is None in optimizers that choose their own.
        if actual is None or not before or after is None:
            return actual if before == after else after
        scale = float(actual) / float(before)
        new_scale = scale
        for index, scheduler in enumerate(self._schedulers):
            if isinstance(scheduler, ReduceLROnPlateau) and self._has_same_code and after:
                factor = self._old["schedulers"][index]["factor"]
                if factor != scheduler.factor and min(factor, scale) > 0:
                    # Keep the number of reductions, but use the new factor for each.
                    new_scale = scheduler.factor ** math.log(scale, factor)
                for floor in scheduler.min_lrs[group : group + 1]:
                    new_scale = max(new_scale, min(1.0, floor / float(after)))
        return actual if (after, new_scale) == (before, scale) else after * new_scale


def _related_keys(key: str) -> set[str]:
    """Return a param-group key and the keys that schedulers add for it, such as `initial_lr`."""
    stem = "momentum" if key == "betas" else key
    return {key, *(f"{role}_{stem}" for role in ("initial", "base", "max", "min", "swa"))}


def _epoch_lengths(trainer: Any, old: Record, new: Record, old_batches: float) -> EpochLengths:
    """Compare the old and new steps per epoch. They matter only if epochs set the run's length."""
    batches = old_batches, trainer.num_training_batches
    if trainer.max_steps != -1 or trainer.reload_dataloaders_every_n_epochs or math.inf in batches:
        return None
    was, now = (math.ceil(n / r["accumulate"]) for n, r in zip(batches, (old, new), strict=True))
    return None if was == now else (was, now)
