"""Decide which frozen parameters a step leaves to a shared file, and when to write a new one."""

import copy
import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import torch

from ckptio._base.crc import crc32
from ckptio._storage.store import Store
from ckptio._training import fingerprints, live_state
from ckptio._training.distributed_state import Collected, DistributedState
from ckptio._training.frozen_index import FrozenIndex
from ckptio._training.sharded_layout import layout_named

_Checksums: TypeAlias = dict[tuple[str, str], int]  # By the state's entry and the key in it.


class Division(NamedTuple):
    """A state, divided between a step and a shared file.

    Attributes:
        step: All that is not in the shared file.
        taken: What the step takes from that file, if anything.
        shared: The contents of that file, if it has yet to be written.
    """

    step: Collected
    taken: FrozenIndex | None = None
    shared: Collected | None = None


class FrozenParameters:
    """Remembers a run's frozen parameters from one save to the next.

    One that has changed since the last save goes into the step, as an EMA model's always will. Once
    it has stayed the same between two saves, a new shared file takes it in.

    Attributes:
        index: That of the step in `folder` which was last committed or restored.
    """

    def __init__(self, distributed: DistributedState, folder: Store) -> None:
        self._distributed, self._folder = distributed, folder
        self.index: FrozenIndex | None = None
        self._previous: _Checksums = {}

    def divide(self, state: Mapping[str, Any]) -> Division:
        """Collect `state` on every rank. No earlier save may be pending."""
        distributed, dicts = self._distributed, dict[str, Any]()
        current, index = distributed.ranks.exchange(lambda: self._read(state, dicts), self._agree)
        stored = {(name, key): crc for name, key, _, crc in index.tensors} if index else {}
        previous, self._previous = self._previous if index else current | self._previous, current
        stable = {
            at: crc for at, crc in current.items() if crc in (stored.get(at), previous.get(at))
        }
        if not stable:
            return Division(distributed.collect(state))
        rest, frozen, tensors = _split(dicts, stable)
        step = distributed.collect(state, instead=rest)
        if index and stable.items() <= stored.items():
            return Division(step, FrozenIndex(index.file, tensors))
        shared = distributed.collect_values(frozen)
        # Equal contents get the same name, so a mirror that has the file is not sent it again.
        token = hashlib.sha256(repr(sorted(stable.items())).encode()).hexdigest()[:16]
        return Division(step, FrozenIndex(f"frozen-{token}{shared.layout.suffix}", tensors), shared)

    def _read(self, state: Mapping[str, Any], dicts: dict[str, Any]) -> _Checksums:
        """Put the modules' state dicts into `dicts`, and return their frozen tensors' checksums."""
        live_state.check_state(state)
        tensors = {}
        for name, module in state.items():
            is_shared = isinstance(name, str) and name not in self._distributed.per_rank
            if not (is_shared and isinstance(module, torch.nn.Module)):
                continue
            frozen = {live_state.storage_of(p) for p in module.parameters() if not p.requires_grad}
            if frozen and isinstance(values := module.state_dict(), dict):
                dicts[name] = values
                for key, value in values.items():
                    if isinstance(value, torch.Tensor) and live_state.storage_of(value) in frozen:
                        tensors[name, key] = value
        return dict(zip(tensors, fingerprints.checksums(list(tensors.values())), strict=True))

    def _agree(self, by_rank: list[_Checksums]) -> list[tuple[_Checksums, FrozenIndex | None]]:
        """Join the ranks' checksums, and check that the shared file has not been deleted."""
        joined = {
            place: crc32(repr([each[place] for each in by_rank]).encode())
            for place in by_rank[0]
            if all(place in each for each in by_rank)
        }
        index = self.index
        is_there = index and layout_named(self._folder, index.file).commit_file().kind()
        return [(joined, index if is_there else None)] * len(by_rank)


def _split(
    dicts: dict[str, Any], frozen: _Checksums
) -> tuple[dict[str, Any], dict[str, Any], list[tuple[str, str, int, int]]]:
    """Return the state dicts without the `frozen` tensors, those tensors, and their index."""
    rest, taken, index = {}, dict[str, Any](), []
    for name, values in dicts.items():
        rest[name] = copy.copy(values)  # This keeps its `_metadata`.
        for position, key in enumerate(values):
            if (name, key) in frozen:
                taken.setdefault(name, {})[key] = rest[name].pop(key)
                index.append((name, key, position, frozen[name, key]))
    return rest, taken, index
