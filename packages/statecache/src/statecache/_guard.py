"""`SpikeGuard`, which goes back to a trusted snapshot when the loss spikes."""

import copy
import functools
import logging
import math
import operator
import weakref
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple, SupportsFloat

import torch
import torch.distributed as dist

from statecache import _ranks, _schedulers
from statecache._cacher import StateCacher, private_key
from statecache._losses import RecentLosses
from statecache._rollback import checked_objects, run_all

_logger = logging.getLogger("statecache")
_VERSION = 2  # Version 1 has no schedulers.


class _Point(NamedTuple):
    """A snapshot, with the losses before it. `slot` says which of two sets of keys holds it."""

    step: int
    losses: list[float]
    schedulers: list[list[dict[str, Any]]]
    slot: int

    def to_data(self) -> dict[str, Any]:
        schedulers = copy.deepcopy(self.schedulers)
        return {"step": self.step, "losses": list(self.losses), "schedulers": schedulers}

    @staticmethod
    def from_data(data: Mapping[str, Any], slot: int) -> "_Point":
        schedulers = copy.deepcopy(data.get("schedulers", []))
        return _Point(data["step"], list(data["losses"]), schedulers, slot)


class SpikeGuard:
    """Snapshots its objects now and then, and restores them when the loss spikes.

    The data and the random state go on, so the batches since that snapshot are skipped. A snapshot
    is trusted once `every` more steps were healthy, as a loss can rise some steps after its cause.

    Args:
        objects: What goes back: modules, optimizers with their schedulers, tensors, and anything
            with `state_dict` and `load_state_dict`. None is ignored.
        every: The healthy steps between two snapshots.
        threshold: How many standard deviations above the median a spike is, by robust estimates.
        window: How many recent losses those come from.
        max_rollbacks: How often it may go back to one snapshot. The next spike raises.
        cacher: Holds the two snapshots, such as on disk. By default they stay in memory.
        process_group: Its ranks judge the mean of their losses, and so go back together. By
            default those are the ranks that share the objects, under DDP, FSDP or a device mesh.

    Attributes:
        rollbacks: How often it has gone back in this run.

    Examples:
        >>> guard = SpikeGuard(model := torch.nn.Linear(2, 1))
        >>> [guard.observe(loss) for loss in (0.5, 0.4, float("nan"))]
        [False, False, True]
    """

    def __init__(
        self,
        *objects: object,
        every: int = 100,
        threshold: float = 6.0,
        window: int = 128,
        max_rollbacks: int = 3,
        cacher: StateCacher | None = None,
        process_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        self._objects = checked_objects(objects, "SpikeGuard")
        if not self._objects:
            raise ValueError("SpikeGuard needs the objects to restore, such as the model.")
        if not threshold > 0:
            raise ValueError(f"threshold must be above 0, got {threshold!r}.")
        self._every = _at_least(1, "every", every)
        self._max_rollbacks = _at_least(0, "max_rollbacks", max_rollbacks)
        self._recent = RecentLosses(_at_least(8, "window", window), threshold)
        self._cacher = cacher or StateCacher()
        self._schedulers = _schedulers.Follower(self._objects)
        self._groups = None if process_group is None else [process_group]
        self._keys = [[private_key() for _ in self._objects] for _ in range(2)]
        if cacher is not None:
            weakref.finalize(self, _drop, cacher, self._keys).atexit = False
        self._trusted: _Point | None = None
        self._candidate: _Point | None = None
        self.rollbacks = 0
        self._step = 0
        self._healthy_steps = 0
        self._failures = 0

    def observe(self, loss: SupportsFloat) -> bool:
        """Call it once after each optimizer step. Return True if the objects have just gone back.

        Raises:
            RuntimeError: Going back did not help, or the very first loss is not finite.
        """
        value = loss.item() if isinstance(loss, torch.Tensor) else float(loss)
        if self._groups is None:  # Not at construction: the model may be wrapped after that.
            self._groups = _ranks.groups_of(self._objects)
        for group in self._groups:
            value = _ranks.mean_over(group, value, getattr(loss, "device", None))
        self._step += 1
        if not math.isfinite(value) or self._recent.is_far_above(value):
            self._go_back(value)
            return True
        self._recent.add(value)
        self._healthy_steps += 1
        if self._trusted is None:  # Not at construction: a checkpoint may be loaded after that.
            self._trusted = self._snapshot(0)
        elif self._healthy_steps >= self._every:
            if self._candidate is not None:
                self._trusted = self._candidate
                self._candidate = None
                self._failures = 0
            self._candidate = self._snapshot(1 - self._trusted.slot)
        return False

    def state_dict(self) -> dict[str, Any]:
        """Return the counters and a copy of both snapshots, on the CPU."""
        points = [point for point in (self._trusted, self._candidate) if point]
        keys = [key for point in points for key in self._keys[point.slot]]
        return {
            "version": _VERSION,
            "step": self._step,
            "healthy_steps": self._healthy_steps,
            "rollbacks": self.rollbacks,
            "failures": self._failures,
            "losses": self._recent.values(),
            "points": [point.to_data() for point in points],
            "snapshots": self._cacher._export(keys),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if state_dict.get("version") not in (1, _VERSION) or "points" not in state_dict:
            raise ValueError(
                f"Expected the state_dict() of a SpikeGuard, version {_VERSION}. If a later "
                "statecache wrote it, upgrade."
            )
        saved = state_dict["points"]
        snapshots = state_dict["snapshots"]
        points = [_Point.from_data(each, slot) for slot, each in enumerate(saved)]
        if len(snapshots) != len(points) * len(self._objects):
            raise ValueError(
                f"The state is of a guard over {len(snapshots) // len(points)} objects, and this "
                f"one has {len(self._objects)}. Give it the same objects, in the same order."
            )
        keys = [key for slot in self._keys for key in slot]
        self._cacher._import(dict(zip(keys, snapshots, strict=False)), replaced=keys)
        self._trusted, self._candidate = [*points, None, None][:2]
        self._step = state_dict["step"]
        self._healthy_steps = state_dict["healthy_steps"]
        self.rollbacks = state_dict["rollbacks"]
        self._failures = state_dict["failures"]
        self._recent.reset(state_dict["losses"])

    def _snapshot(self, slot: int) -> _Point:
        for key, obj in zip(self._keys[slot], self._objects, strict=True):
            self._cacher.store(key, obj.detach() if torch.is_tensor(obj) else obj.state_dict())
        self._healthy_steps = 0
        return _Point(self._step, self._recent.values(), self._schedulers.capture(), slot)

    def _go_back(self, loss: float) -> None:
        fact = f"The loss is {loss:.4g} at step {self._step}"
        point = self._trusted
        if point is None:
            raise RuntimeError(f"{fact}, before there is any snapshot to go back to.")
        self._candidate = None
        self._healthy_steps = 0
        pairs = zip(self._keys[point.slot], self._objects, strict=True)
        steps = [functools.partial(self._restore, *pair) for pair in pairs]
        run_all([*steps, functools.partial(self._schedulers.restore, point.schedulers)])
        self._recent.reset(point.losses)  # The losses will be those of that time again.
        if self._failures >= self._max_rollbacks:
            raise RuntimeError(
                f"{fact}, after {self._failures} rollbacks to step {point.step}. The objects are "
                "at that step again. Lower the learning rate or check the data; or raise "
                "max_rollbacks, if bad batches come in bursts."
            )
        self.rollbacks += 1
        self._failures += 1
        _logger.warning("%s. Going back to the snapshot of step %d.", fact, point.step)

    def _restore(self, key: Hashable, obj: Any) -> None:
        self._cacher.restore(key, obj)
        if isinstance(obj, torch.nn.Module):
            obj.zero_grad()  # They come from the bad batch.


def _at_least(least: int, name: str, value: Any) -> int:
    if not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, got {value!r}.")
    return operator.index(value)


def _drop(cacher: StateCacher, keys: list[list[Hashable]]) -> None:
    cacher._import({}, replaced=[key for slot in keys for key in slot])
