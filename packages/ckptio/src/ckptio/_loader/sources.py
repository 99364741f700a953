"""Choose the source for a loader."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from ckptio._loader import compat, layout
from ckptio._loader.checksum import checksum
from ckptio._loader.direct import Direct
from ckptio._loader.indexed import Indexed
from ckptio._loader.prepared import Accelerate, Prepared, prepared
from ckptio._loader.seeded import SeededIndexed, SeededSource, SeededStreamed
from ckptio._loader.seeding import Seeds
from ckptio._loader.source import Source
from ckptio._loader.streamed import Streamed
from ckptio._loader.wrapped import Wrapped

MAP_STYLE = "a DataLoader over a map-style dataset"
ITERABLE = "a DataLoader over an iterable dataset"
OTHER = "another kind of loader"


class Setup:
    """A loader's source, and what a state must have in common with the loader.

    Attributes:
        wrapper: The framework's wrapper that ckptio stands in for, if any.
        plain: The DataLoader that does the loading, or an empty one if there is no single one.
    """

    def __init__(self, loader: Any, seed: int | None, *, is_seeded: bool) -> None:
        _require_iterable(loader)
        self.is_seeded = is_seeded
        self.wrapper = _wrapper_of(loader, is_seeded=is_seeded)
        self.loader = self.wrapper.own_share()
        self.kind = kind_of(self.loader)
        self.source: Source

        def source_of(plain: DataLoader[Any]) -> Direct:
            is_iterable = isinstance(plain.dataset, IterableDataset)
            if is_seeded:
                return (SeededStreamed if is_iterable else SeededIndexed)(plain, seed)
            return (Streamed if is_iterable else Indexed)(plain)

        if self.kind == OTHER:
            wrapped = Wrapped(self.loader, source_of)
            self.source = wrapped
            inside = [tap.source.loader for tap in wrapped.taps]
            self.plain = inside[0] if len(inside) == 1 else DataLoader([])  # type: ignore[arg-type]
            self.can_skip = wrapped.passes_on
        else:
            self.source = source_of(self.loader)
            self.plain = self.loader
            self.can_skip = True
        if is_seeded and not self.can_skip:
            raise TypeError(
                "seed= seeds each batch of a DataLoader by its position, and this "
                f"{type(loader).__name__} does not hand out one DataLoader's batches. Leave it out."
            )
        if isinstance(self.source, SeededSource):
            self.source.seeds = Seeds(**self.wrapper.shared(dataclasses.asdict(self.source.seeds)))
        self.settings = layout.settings_of(self.plain)
        self.fixed_seeds = None
        if isinstance(self.source, Streamed):
            fixed = compat.fixed_generators(self.source.search.objects).values()
            self.fixed_seeds = checksum([each.bit_generator.state for each in fixed])


def kind_of(loader: Any) -> str:
    has_own_iter = getattr(type(loader), "__iter__", None) is not DataLoader.__iter__
    if has_own_iter or not compat.loads_as_torch_does(loader):
        return OTHER
    return ITERABLE if isinstance(loader.dataset, IterableDataset) else MAP_STYLE


def _wrapper_of(loader: Any, *, is_seeded: bool) -> Prepared:
    """Accelerate's wrapper loads ahead and shares generators, so only a seeded run replaces it."""
    wrapper = prepared(loader)
    if wrapper is None or (isinstance(wrapper, Accelerate) and not is_seeded):
        return Prepared(loader)
    return wrapper


def _require_iterable(loader: Any) -> None:
    is_built_in = not hasattr(loader, "__dict__") or isinstance(loader, compat.TorchIterator)
    if isinstance(loader, Iterator) and is_built_in:
        problem = "can be iterated only once. Pass what it iterates over"
    elif not (isinstance(loader, Iterable) or hasattr(type(loader), "__getitem__")):
        problem = "can't be iterated over. Pass a DataLoader, or a loader of another kind"
    else:
        return
    raise TypeError(f"ResumableLoader got a {type(loader).__name__}, which {problem}.")
