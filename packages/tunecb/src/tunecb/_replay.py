"""Find what an optimizer's param groups hold at a given step, by stepping its schedulers from 0."""

import copy
import dataclasses
import math
import warnings
from collections.abc import Sequence
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from tunecb._settings import Record, copy_state
from tunecb._torch_compat import step_count

# The old and the new number of optimizer steps per epoch, or None if it has not changed.
EpochLengths = tuple[int, int] | None


@dataclasses.dataclass
class Track:
    """A scheduler, the state that it starts from, and the number of steps that it takes."""

    scheduler: Any
    start: Record
    steps: int


def replay(
    trainer: Any, optimizer: Any, groups: Sequence[Record], tracks: Sequence[Track]
) -> list[Record]:
    """Reset the optimizer to `groups`, run the tracks, and return what has become of the groups."""
    pairs = list(zip(optimizer.param_groups, groups, strict=False))
    for live, start in pairs:
        live.update(copy.deepcopy(start))
    for track in tracks:
        track.scheduler.load_state_dict(copy_state(track.start, trainer))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that the optimizer has not stepped.
        _step_together(tracks)
    return [{key: live[key] for key in start} for live, start in pairs]


def steps_taken(config: Any, start: Record) -> int | None:
    """Return a restored scheduler's steps, or None if its settings alone can't replay them."""
    scheduler = config.scheduler
    follows_metric = config.reduce_on_plateau or isinstance(scheduler, ReduceLROnPlateau)
    if follows_metric or not isinstance(scheduler, LRScheduler):
        return None
    last = step_count(scheduler.state_dict())
    return None if last is None else int(last - (step_count(start) or 0))


def rescale(steps: int, config: Any, lengths: EpochLengths) -> int:
    """Return the steps that a scheduler would have taken with epochs of the new length."""
    if lengths is None or config.interval != "step":
        return steps
    old, new = (max(1, length // config.frequency) for length in lengths)
    epochs, rest = divmod(steps, old)
    return int(epochs * new + min(rest, new - 1))


def epoch_lengths(trainer: Any, old: Record, new: Record, old_batches: float) -> EpochLengths:
    """Compare the old and new steps per epoch. They matter only if epochs set the run's length."""
    new_batches = trainer.num_training_batches
    if trainer.max_steps != -1 or trainer.reload_dataloaders_every_n_epochs:
        return None
    if math.inf in (old_batches, new_batches):
        return None
    was = math.ceil(old_batches / old["accumulate"])
    now = math.ceil(new_batches / new["accumulate"])
    return None if was == now else (was, now)


def _step_together(tracks: Sequence[Track]) -> None:
    """Spread each track's steps evenly, as one for each epoch falls among one for each batch."""
    ticks = max((track.steps for track in tracks), default=0)
    for tick in range(ticks):
        for track in tracks:
            if (tick + 1) * track.steps // ticks > tick * track.steps // ticks:
                track.scheduler.step()
