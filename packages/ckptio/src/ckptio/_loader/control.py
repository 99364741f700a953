"""What the layers above may do to a `ResumableLoader`, beyond its public methods."""

import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from torch.utils.data import RandomSampler, SequentialSampler, WeightedRandomSampler

from ckptio._loader import layout, stored
from ckptio._loader.resumable import ResumableLoader
from ckptio._loader.source import place
from ckptio._loader.sources import OTHER, kind_of


def check_state(loader: ResumableLoader, state: Mapping[str, Any]) -> None:
    """Raise `ValueError` if `load_state_dict` would."""
    stored.read(state, loader._setup_for(state))


def dataset_length_in(state: Mapping[str, Any]) -> Any:
    return state["settings"]["dataset length"]


def stand_in(loader: Any) -> Any:
    """Wrap a plain DataLoader for a framework, which alone decides who gets `set_epoch`.

    Any other loader stays as it is.
    """
    if hasattr(loader, "state_dict") or kind_of(loader) == OTHER:
        return loader
    wrapper = ResumableLoader(loader)
    wrapper._is_stand_in = True
    source: Any = wrapper._setup.source
    source.calls_set_epoch = False
    source.tells_workers = False
    return wrapper


def stood_in_for(loader: Any) -> Any:
    """Undo `stand_in`. Any other loader stays as it is."""
    return loader._loader if isinstance(loader, ResumableLoader) and loader._is_stand_in else loader


def keep_previous_states(loaders: Iterable[object]) -> None:
    """From now on, have each `ResumableLoader` take its state before each batch."""
    for loader in loaders:
        if isinstance(loader, ResumableLoader):
            loader._keeps_previous = True


def previous_state(loader: ResumableLoader) -> dict[str, Any]:
    """Return the state for a loop that has fetched a batch ahead of the one that it is at."""
    return loader._with_header(loader._previous or loader._epochs.state())


def skip_to(loader: ResumableLoader, position: int) -> bool:
    """Go to a batch of this epoch with no saved state to take it from. Tell whether it could."""
    if position != loader.position and loader._setup.can_skip:
        loader._epochs.load(loader._epochs.state() | {"loops": [place(loader.epoch, position)]})
    return position == loader.position


def listeners_of(loader: ResumableLoader) -> "weakref.WeakSet[Any]":
    return loader._listeners


def is_seeded(loader: ResumableLoader) -> bool:
    return loader._setup.is_seeded


def is_same_on_all_ranks(loader: object) -> bool:
    """Tell whether it is ours, and its sampler is one of torch's that knows nothing of ranks."""
    if not isinstance(loader, ResumableLoader):
        return False
    plain = loader._setup.plain
    *_, sampler = layout.samplers(plain)
    is_torchs = type(sampler) in (RandomSampler, SequentialSampler, WeightedRandomSampler)
    return is_torchs and layout.length(plain.dataset) != 0
