"""Decide which frozen parameters a step leaves to a shared file, and when to write a new one."""

import copy
import hashlib
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

from ckptio._base.crc import crc32
from ckptio._base.ranks import Ranks
from ckptio._state.checksums import checksums
from ckptio._state.entries import State
from ckptio._state.handlers import resolve
from ckptio._state.tensors import storage_of
from ckptio._step.checkpointer import Checkpointer
from ckptio._step.frozen_index import FrozenIndex
from ckptio._step.layout import CapturedStep
from ckptio._step.sharded_layout import layout_named
from ckptio._storage.store import Store

_Checksums: TypeAlias = dict[tuple[str, str], int]  # By the state's entry and the key in it.


class FrozenParameters:
    """Remembers a run's frozen parameters from one save to the next.

    One that has changed since the last save goes into the step, as an EMA model's always will. Once
    it has stayed the same between two saves, a new shared file takes it in.

    Attributes:
        index: That of the step in `folder` which was last committed or restored.
        is_damaged: On rank 0, whether its shared file has to be written again.
    """

    def __init__(self, checkpointer: Checkpointer, folder: Store) -> None:
        self._checkpointer = checkpointer
        self._folder = folder
        self.index: FrozenIndex | None = None
        self.is_damaged = False
        self._previous: _Checksums = {}

    def take_out(
        self, ranks: Ranks, disks: Sequence[int], state: State, contents: dict[str, Any]
    ) -> tuple[FrozenIndex | None, CapturedStep | None]:
        """Remove from `contents` what belongs in a shared file. No earlier save may be pending.

        Returns:
            What the step takes from that file, and the file itself if it has yet to be written.
        """
        current, index = ranks.exchange(lambda: self._checksums(state, contents), self._agree)
        stored = {(name, key): crc for name, key, _, crc in index.tensors} if index else {}
        previous = self._previous if index else current | self._previous
        self._previous = current
        stable = {
            at: crc for at, crc in current.items() if crc in (stored.get(at), previous.get(at))
        }
        if not stable:
            return None, None
        frozen, tensors = _take_out(contents, stable)
        if index and stable.items() <= stored.items():
            return FrozenIndex(index.file, tensors), None
        shared = self._checkpointer.capture(ranks, resolve({}), frozen, disks=disks)
        # Equal contents get the same name, so a mirror that has the file is not sent it again.
        token = hashlib.sha256(repr(sorted(stable.items())).encode()).hexdigest()[:16]
        return FrozenIndex(f"frozen-{token}{shared.layout.suffix}", tensors), shared

    def _checksums(self, state: State, contents: dict[str, Any]) -> _Checksums:
        tensors = {}
        for entry in state.without(self._checkpointer.own_names(state)).entries():
            frozen = {storage_of(p) for p in entry.weights() if not p.requires_grad}
            values = contents[entry.name]
            if frozen and isinstance(entry.name, str) and isinstance(values, dict):
                for key, value in values.items():
                    if isinstance(value, torch.Tensor) and storage_of(value) in frozen:
                        tensors[entry.name, key] = value
        return dict(zip(tensors, checksums(list(tensors.values())), strict=True))

    def _agree(self, by_rank: list[_Checksums]) -> list[tuple[_Checksums, FrozenIndex | None]]:
        """Join the ranks' checksums, and check that the shared file has not been deleted."""
        joined = {
            place: crc32(repr([each[place] for each in by_rank]).encode())
            for place in by_rank[0]
            if all(place in each for each in by_rank)
        }
        index = None if self.is_damaged else self.index
        is_there = index and layout_named(self._folder, index.file).commit_file().kind()
        self.is_damaged = False
        return [(joined, index if is_there else None)] * len(by_rank)


def _take_out(
    contents: dict[str, Any], frozen: _Checksums
) -> tuple[dict[str, Any], list[tuple[str, str, int, int]]]:
    """Take the `frozen` tensors out of `contents`, and return them and their index."""
    taken: dict[str, Any] = {name: {} for name, _ in frozen}
    index = []
    for name in taken:
        whole = contents[name]
        contents[name] = copy.copy(whole)  # This keeps its `_metadata`.
        for position, key in enumerate(whole):
            if (name, key) in frozen:
                taken[name][key] = contents[name].pop(key)
                index.append((name, key, position, frozen[name, key]))
    return taken, index
