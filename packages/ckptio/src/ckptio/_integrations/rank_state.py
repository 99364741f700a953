"""What Lightning and the Trainer add to a checkpoint for each rank: random state and loaders."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch

from ckptio._base.generators import get_state, set_state
from ckptio._base.trees import rebuild
from ckptio._loader import ResumableLoader, control
from ckptio._state.ddp import progress, wrappers
from ckptio._state.foreign.loader import ForeignLoader, generator_mismatch
from ckptio._state.rng import RNGState
from ckptio._state.tensors import innermost


class RankState:
    """One rank's training loaders, and the further generators that the user has named."""

    def __init__(self, loaders: Sequence[Any], generators: Sequence[object] = ()) -> None:
        self._loaders = loaders
        self._rng = RNGState(*generators)
        self._foreign = [each for each in loaders if not isinstance(each, ResumableLoader)]

    def capture(self, *, is_ahead: bool = False) -> dict[str, Any]:
        """Return the record. If the loop `is_ahead`, it holds a batch that it has not used."""
        return {
            "loaders": [_state_of(each, is_ahead=is_ahead) for each in self._loaders],
            "loader_rng": [get_state(each) for each in self._loader_generators()],
            "rng": self._rng.state_dict(),
        }

    def restore_random_state(self, saved: Mapping[str, Any]) -> None:
        generators = self._loader_generators()
        states = saved.get("loader_rng", [])
        if problem := generator_mismatch(self._foreign, len(generators), len(states)):
            raise ValueError(f"{problem}, so the run can't go on. Build the loaders as before.")
        for generator, state in zip(generators, states, strict=False):
            set_state(generator, state)
        self._rng.load_state_dict(saved["rng"])

    def _loader_generators(self) -> list[torch.Generator]:
        return [each for loader in self._foreign for each in ForeignLoader(loader).generators()]


def capture_ddp(model: torch.nn.Module) -> dict[str, Any] | None:
    """Return the record of the DDP around `model`, on the CPU. All ranks call it."""
    first = wrappers.first_parameter(model)
    record = None if first is None else progress.capture(first, is_on_all_ranks=True)
    on_host = rebuild(record, record, lambda _, n, twin: n.cpu() if torch.is_tensor(n) else n)
    return cast(dict[str, Any] | None, on_host)


def restore_ddp(model: torch.nn.Module, record: dict[str, Any] | None) -> None:
    if record:
        progress.restore(wrappers.first_parameter(model), record, is_on_all_ranks=True)


def statistics_of(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return this rank's running statistics, which differ from those that rank 0 saves."""
    return {
        name: innermost(buffer).to("cpu", copy=True)
        for path, module in model.named_modules()
        if hasattr(module, "track_running_stats")
        for name, buffer in module.named_buffers(path, recurse=False)
    }


@torch.no_grad()
def set_local(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """Fill a tensor, or this rank's shard of it."""
    innermost(tensor).copy_(value)


def warn_of_other_ranks(saved: int, now: int) -> None:
    problem = f"The checkpoint was saved by {saved} ranks, and there are {now}"
    warnings.warn(f"{problem}, so the run won't continue bit for bit.", stacklevel=2)


def _state_of(loader: Any, *, is_ahead: bool) -> Any:
    if is_ahead and isinstance(loader, ResumableLoader):
        return control.previous_state(loader)
    return loader.state_dict() if hasattr(loader, "state_dict") else None
