"""Read how a DataLoader is put together: its samplers, its datasets and its rank."""

from collections.abc import Iterator, Sized
from typing import Any

import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from ckptio._loader.reachable import attributes

_WRAPPED = "sampler", "batch_sampler", "dataset", "datasets"


def index_sampler(loader: DataLoader[Any]) -> Any:
    """Return the sampler that has one item for each batch."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def samplers(loader: DataLoader[Any]) -> Iterator[Any]:
    """Yield the index sampler and those that it wraps, outermost first."""
    sampler = index_sampler(loader)
    while sampler is not None:
        yield sampler
        inner = attributes(sampler)
        sampler = inner.get("sampler", inner.get("batch_sampler"))


def numbered_samplers(loader: DataLoader[Any]) -> list[Any]:
    """Return the samplers that show which epoch `set_epoch` has told them."""
    takers = (each for each in samplers(loader) if hasattr(each, "set_epoch"))
    return [each for each in takers if type(getattr(each, "epoch", None)) is int]


def distributed_sampler(loader: DataLoader[Any]) -> Any:
    """Return the sampler if ranks share out an epoch in torch's own way, and otherwise None."""
    sampler = index_sampler(loader)
    if type(loader.batch_sampler) is BatchSampler:
        sampler = sampler.sampler
    is_plain = getattr(type(sampler), "__iter__", None) is DistributedSampler.__iter__
    return sampler if is_plain else None


def rank_of(loader: DataLoader[Any]) -> tuple[int, int]:
    """Return the rank and the number of ranks.

    The sampler's come first, because tensor-parallel ranks share one and need equal batches.
    """
    for sampler in samplers(loader):
        if hasattr(sampler, "rank") and hasattr(sampler, "num_replicas"):
            return int(sampler.rank), int(sampler.num_replicas)
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def settings_of(loader: DataLoader[Any]) -> dict[str, Any]:
    """Return what gives a position its meaning. The keys are part of the stored format."""
    sampler = distributed_sampler(loader)
    batch_size = getattr(loader.batch_sampler, "batch_size", None)
    return {
        "dataset length": length(loader.dataset),
        "batch size": batch_size if isinstance(batch_size, int) else None,
        "DistributedSampler": (
            None
            if sampler is None
            else {"shuffle": bool(sampler.shuffle), "seed": int(sampler.seed)}
        ),
    }


def epoch_takers(target: Any, *, skip: object = None) -> Iterator[Any]:
    """Yield a sampler or a dataset if it has `set_epoch`, or else those that it wraps and do."""
    if hasattr(target, "set_epoch"):
        yield target
        return
    for name, inner in attributes(target).copy().items():
        if name in _WRAPPED and inner is not skip:
            for each in inner if name == "datasets" and isinstance(inner, list) else [inner]:
                yield from epoch_takers(each, skip=skip)


def set_epoch(target: Any, epoch: int, *, skip: object = None) -> None:
    for each in epoch_takers(target, skip=skip):
        each.set_epoch(epoch)


def length(value: Any) -> int | None:
    try:
        return len(value) if isinstance(value, Sized) else None
    except (TypeError, NotImplementedError):  # How a wrapper says that it has no length.
        return None
