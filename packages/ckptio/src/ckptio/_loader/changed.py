"""`Change`: how a loader differs from the one that saved a state, and what of that state holds."""

from typing import Any

from torch.utils import data

from ckptio._loader import layout, stored
from ckptio._loader.order import sampler_from
from ckptio._loader.resumable import ResumableLoader
from ckptio._loader.source import Record, place
from ckptio._loader.sources import MAP_STYLE

_OF_THE_DATA = {"kind", "dataset length", "DistributedSampler"}
# Their order does not depend on how it is cut into batches.
_TORCHS_SAMPLERS = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
)


class Change:
    """It is false if the state fits the loader. A state of an unknown version raises."""

    def __init__(self, loader: ResumableLoader, state: Any) -> None:
        self._setup = loader._setup_for(state)
        self._state = stored.upgraded(state, self._setup)
        self._settings = stored.changes(self._state, self._setup)

    def __bool__(self) -> bool:
        return bool(self._settings)

    def __str__(self) -> str:
        return stored.described(self._settings)

    @property
    def has_other_data(self) -> bool:
        """Whether the saved position means nothing in this loader, even in samples."""
        return not _OF_THE_DATA.isdisjoint(self._settings)

    @property
    def can_keep_sample(self) -> bool:
        """Whether the rest of the saved epoch can be cut into this loader's batches."""
        batches = self._setup.plain.batch_sampler
        return bool(
            self._setup.kind == MAP_STYLE
            and not self.has_other_data
            and self._state["settings"]["batch size"]
            and type(batches) is data.BatchSampler
            and type(batches.sampler) in _TORCHS_SAMPLERS
        )

    def after_epoch(self) -> Record:
        """Return a state that fits, and has only what the loader carries to its next epoch."""
        carried = {"seeds", "shift", "generators", "variables"}
        source = {name: each for name, each in self._state["source"].items() if name in carried}
        return self._state | {"settings": self._setup.settings, "loops": [], "source": source}

    def at_same_sample(self) -> tuple[Record, int]:
        """Return a state that fits, and how many batches it leaves of its epoch."""
        loops = list(map(self._in_samples, self._state["loops"]))
        offset = loops[0]["offset"] if loops else 0
        left = len(sampler_from(self._setup.plain, offset))
        return self.after_epoch() | {"loops": loops}, left

    def _in_samples(self, loop: Record) -> Record:
        is_shared = layout.distributed_sampler(self._setup.plain) is not None
        ranks = self._state["ranks"] if is_shared else 1
        samples = loop["position"] * self._state["settings"]["batch size"] * ranks
        saved = loop.get("order", {})
        order = {name: saved[name] for name in ("tape", "epochs", "twice") if name in saved}
        order["drawn"] = 1  # So the resume draws the order, and then puts the generators back.
        return place(loop["epoch"], offset=loop["offset"] + samples) | {"order": order}
