"""Save and restore the random state, so that a resumed trial goes on with the unbroken one's data.

A seeded script that starts again would otherwise shuffle each epoch as it shuffled its first.
"""

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from tunecb import _loops_compat

State = dict[str, Any]


class RandomState:
    """One rank's random state during a fit: now, and when the current epoch's loaders started."""

    def __init__(self) -> None:
        self._epoch_start: State | None = None
        self._saved: State | None = None

    def start_epoch(self, trainer: Any) -> None:
        def record() -> None:
            self._epoch_start = _capture(trainer)

        _loops_compat.before_loaders_start(trainer, record)

    def of_all_ranks(self, trainer: Any) -> list[State]:
        """Every rank must call it."""
        own = {
            "now": _capture(trainer),
            "epoch_start": self._epoch_start,
            "loaders": _loops_compat.loader_history(trainer),
        }
        ranks = [own] * trainer.world_size
        if trainer.world_size > 1 and dist.is_initialized():
            dist.all_gather_object(ranks, own)
        return ranks

    def load(self, trainer: Any, ranks: list[State]) -> None:
        """Take this rank's state from a checkpoint. A rank that it lacks keeps its own seed."""
        if trainer.global_rank < len(ranks):
            self._saved = ranks[trainer.global_rank]
            self._epoch_start = self._saved["epoch_start"]

    def restore(self, trainer: Any, *, is_mid_epoch: bool) -> None:
        """Call it when the loaders exist, and nothing else will draw before training does."""
        if self._saved is None:
            return
        _loops_compat.restore_loader_history(trainer, self._saved["loaders"])
        if is_mid_epoch and self._epoch_start is not None:
            _restore(trainer, self._epoch_start)
            _loops_compat.skip_trained_batches(trainer)
        _restore(trainer, self._saved["now"])


def global_state() -> State:
    """Return the states of Python, NumPy and torch on the CPU, as plain data."""
    state: State = {"python": random.getstate(), "torch": torch.get_rng_state()}
    if numpy := sys.modules.get("numpy"):
        legacy = numpy.random.get_state(legacy=False)
        inner = {name: numpy.asarray(each).tolist() for name, each in legacy["state"].items()}
        state["numpy"] = legacy | {"state": inner}
    return state


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators for the block, and then put them back."""
    before = global_state()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices):
        random.seed(seed)
        torch.default_generator.manual_seed(seed)
        for index in devices:
            torch.cuda.default_generators[index].manual_seed(seed)
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(seed)
        try:
            yield
        finally:
            _set_global_state(before)


def _set_global_state(state: State) -> None:
    random.setstate(state["python"])
    torch.set_rng_state(state["torch"].cpu())
    if "numpy" in state and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(state["numpy"])


def _capture(trainer: Any) -> State:
    state = global_state()
    state["generators"] = [each.get_state() for each in _generators(trainer)]
    device = trainer.strategy.root_device
    if device.type in ("cuda", "mps"):
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def _restore(trainer: Any, state: State) -> None:
    _set_global_state(state)
    for generator, saved in zip(_generators(trainer), state["generators"], strict=False):
        generator.set_state(saved.cpu())
    device = trainer.strategy.root_device
    if device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type].cpu(), device)


def _generators(trainer: Any) -> Iterator[torch.Generator]:
    """Yield the generators that the training loaders and their samplers were given."""
    for loader in _loops_compat.training_loaders(trainer):
        batches = getattr(loader, "batch_sampler", None)
        samplers = getattr(loader, "sampler", None), getattr(batches, "sampler", None)
        for owner in loader, batches, *samplers:
            generator = getattr(owner, "generator", None)
            if isinstance(generator, torch.Generator):
                yield generator
