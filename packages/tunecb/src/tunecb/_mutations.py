"""Apply a changed config, such as a PBT mutation, to restored optimizers and schedulers.

The config itself is never read. The schedulers are replayed from step 0 to the checkpoint's step
twice: with the old settings, and with the new. Where the results differ, the new value is applied.
"""

from collections.abc import Sequence
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from tunecb._rates import Plateau, new_rate
from tunecb._replay import EpochLengths, Track, epoch_lengths, replay, rescale, steps_taken
from tunecb._settings import Record, changes, configs_of, copy_state, groups_of
from tunecb._torch_compat import refresh_last_lr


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
    lengths = epoch_lengths(trainer, old, new, old_batches)
    records = zip(trainer.optimizers, old["optimizers"], new["optimizers"], strict=False)
    for optimizer, was, now in records:
        has_steps = any(config.interval == "step" for config in configs_of(optimizer, trainer))
        if changes(was, now) or (lengths and has_steps):
            _mutate(trainer, optimizer, was, now, lengths, _skipped_keys(optimizer, external_keys))


def _mutate(
    trainer: Any, optimizer: Any, old: Record, new: Record, lengths: EpochLengths, skipped: set[str]
) -> None:
    restored = groups_of(optimizer)
    # A scheduler of another class or function can't replay the old run, so that stands as it is.
    has_same_code = old["code"] == new["code"]
    old_states = old["schedulers"] if has_same_code else [{}] * len(new["schedulers"])
    # No scheduler can replay groups that were added on the way, as for unfrozen layers.
    has_same_groups = len(old["groups"]) == len(new["groups"]) == len(restored)

    old_tracks = []
    new_tracks = []
    plateaus = []
    configs = configs_of(optimizer, trainer)
    for config, was, now in zip(configs, old_states, new["schedulers"], strict=False):
        scheduler = config.scheduler
        steps = steps_taken(config, now) if has_same_groups else None
        if steps is None:  # It keeps its counters, and takes the settings that have changed.
            changed = copy_state(changes(was, now), trainer)
            scheduler.load_state_dict(scheduler.state_dict() | changed)
        else:
            old_tracks.append(Track(scheduler, was, steps))
            new_tracks.append(Track(scheduler, now, rescale(steps, config, lengths)))
        if isinstance(scheduler, ReduceLROnPlateau) and has_same_code:
            plateaus.append(Plateau(was["factor"], scheduler.factor, scheduler.min_lrs))

    before = replay(trainer, optimizer, old["groups"], old_tracks) if has_same_code else restored
    after = replay(trainer, optimizer, new["groups"], new_tracks)
    _set_groups(optimizer, restored, before, after, plateaus, skipped)
    for config in configs:
        refresh_last_lr(config.scheduler)


def _set_groups(
    optimizer: Any,
    restored: Sequence[Record],
    before: Sequence[Record],
    after: Sequence[Record],
    plateaus: Sequence[Plateau],
    skipped: set[str],
) -> None:
    """Put the restored values back, but for those in which the two replays differ."""
    for group, values in zip(optimizer.param_groups, restored, strict=True):
        group.update(values)
    for index, (was, now) in enumerate(zip(before, after, strict=False)):
        group = optimizer.param_groups[index]
        changed = changes(was, now)
        if "lr" in now:
            changed["lr"] = new_rate(group["lr"], was["lr"], now["lr"], plateaus, index)
        group.update({key: value for key, value in changed.items() if key not in skipped})


def _skipped_keys(optimizer: Any, external_keys: Sequence[tuple[Any, str]]) -> set[str]:
    """Return the keys that callbacks set, and those that schedulers add, such as `initial_lr`."""
    keys = {key for owner, key in external_keys if owner is optimizer}
    stems = {"momentum" if key == "betas" else key for key in keys}
    roles = "initial", "base", "max", "min", "swa"
    return keys | {f"{role}_{stem}" for role in roles for stem in stems}
