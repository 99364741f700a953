"""`Checkpointer`: capture a state on all ranks, and restore it on all of them."""

import contextlib
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from ckptio._base.errors import printable
from ckptio._base.memory import Capture, collector_paused
from ckptio._base.ranks import Ranks, is_distributed
from ckptio._base.trees import KeyPath, label, walk
from ckptio._format.pickles.pickling import capture, fails_to_pickle
from ckptio._format.pickles.trial import capture_loadable, refusal_of
from ckptio._io.switches import is_restricted
from ckptio._state import settings
from ckptio._state.entries import RUN, SETTINGS, Handler, State
from ckptio._state.handlers import resolve
from ckptio._state.restoration import Restoration, nothing_fits
from ckptio._state.run.handler import with_run
from ckptio._state.tensors import is_sharded
from ckptio._state.values.classes import name_of
from ckptio._step.contents.foreign_shards import ForeignShards
from ckptio._step.dividing import Divider
from ckptio._step.importing import Importer
from ckptio._step.layout import CapturedStep, StateLayout
from ckptio._step.ranks_record import Seat
from ckptio._step.reading import SavedStep, StepReader
from ckptio._step.sharded_layout import ShardedLayout
from ckptio._step.views import wants_of
from ckptio._storage.network import ReplacedError, retrying


class Checkpointer:
    """All of the given `ranks` call each method, and an error on one is raised on all.

    Attributes:
        per_rank: The entries that the user has said to differ between the ranks.
    """

    def __init__(self, per_rank: Iterable[str], *, weights_only: bool) -> None:
        if isinstance(per_rank, str):
            raise TypeError(f"per_rank must be a list of names, such as [{per_rank!r}].")
        self.per_rank = set(per_rank)
        self._weights_only = weights_only
        self._built: dict[KeyPath, Any] | None = None
        self._has_told_of_lone_save = False

    def resolve(self, ranks: Ranks, mapping: Mapping[str, Any], *, is_restoring: bool) -> State:
        """Give each object its handler. Raise `TypeError` if one can't be saved in full."""
        state = ranks.together(self._resolve, mapping, is_restoring=is_restoring)
        for each in state:
            each.company = ranks.size
        return state

    def own_names(self, state: State) -> set[Any]:
        """Return the entries that each rank saves whole. A model beside a loader is no such one."""
        with_weights = {each.path[0] for each in state if _has_weights(each)}
        sharded: set[Any] = {
            each.path[0]
            for each in state
            if each.path[0] in self.per_rank
            and any(map(is_sharded, [*each.weights(), *each.trained()]))
        }
        sharded |= {path[0] for path, each in state.values.tensors.items() if is_sharded(each)}
        return (self.per_rank | (state.per_rank() - with_weights)) - sharded

    def collect(self, ranks: Ranks, state: State) -> dict[str, Any]:
        """Return what is saved for each entry. Nothing is copied."""
        return ranks.together(self._collect, state)

    def capture(
        self,
        ranks: Ranks,
        state: State,
        contents: dict[str, Any],
        layout: type[StateLayout] | None = None,
        *,
        disks: Sequence[int] = (),
        lone_rank: int | None = None,
    ) -> CapturedStep:
        """Pickle this rank's part of the contents. By default they decide the layout.

        `disks` has, for each rank, the first rank that shares its disk. `lone_rank` is this
        process's rank, if it saves without the others of its job.
        """
        is_simple = ranks.size == 1 and layout is not ShardedLayout and not has_shards(contents)
        own_names = () if is_simple else self.own_names(state)
        divider = Divider(ranks, state, contents, own_names, self._pickle)
        return divider.as_one_file(lone_rank) if is_simple else divider.divide(layout, disks)

    def restore(
        self, ranks: Ranks, seat: Seat, step: StateLayout, state: State, *, strict: bool
    ) -> tuple[SavedStep, Restoration]:
        """Change `state` only after every rank has read and checked `step`, and it fits."""
        has_folder = any(isinstance(each, ShardedLayout) for each in (step, step.shared))
        needs_twins = has_folder or has_shards(state.weights())
        wants = wants_of(ranks, state, list(state) if needs_twins else [], self.own_names(state))
        with contextlib.ExitStack() as open_files:
            restricted = is_restricted(self._weights_only)
            reader = StepReader(state, wants, seat, open_files, weights_only=restricted)

            def read() -> SavedStep:
                if not (isinstance(step, ShardedLayout) and step.is_foreign()):
                    return reader.read(step)
                contents = open_files.enter_context(ForeignShards(step.store).open_contents())
                return Importer(contents, state, wants).read()

            saved = ranks.together(retrying, read, on=ReplacedError)
            wants.peeks.clear()  # They may be copies.
            with collector_paused():
                restoration = ranks.together(self._plan, seat, state, saved, strict=strict)
            if not strict and not ranks.any(not restoration.is_empty):
                raise nothing_fits(restoration)
            live = _settings_of(state)
            kept = () if saved.is_own else self.per_rank
            restored = settings.settings_in(saved.entries, state)
            restored = {path: value for path, value in restored.items() if path[0] not in kept}
            built = saved.entries.get(SETTINGS, {})
            ranks.together(restoration.apply)
        settings.log_overwritten(live, restored, built, saved.name)
        return saved, restoration

    def _resolve(self, mapping: Mapping[str, Any], *, is_restoring: bool) -> State:
        state = resolve(mapping)
        for path, value in state.values.opaque.items():
            self._require_storable(path, value)
        if is_restoring and self._built is None:
            self._built = _settings_of(state)
        return with_run(state, is_restoring=is_restoring)

    def _require_storable(self, path: KeyPath, value: Any) -> None:
        """Raise unless pickle can store a value whose state ckptio can't see, and load it again."""
        is_refused = is_restricted(self._weights_only) and refusal_of(value) is not None
        if is_refused or fails_to_pickle(value):
            raise TypeError(
                printable(
                    f"{label(path)} is a {name_of(type(value))}, whose state ckptio can't see. "
                    "Give the object that holds it a state_dict and a load_state_dict, or leave "
                    "it out."
                    + " If it pickles in full, weights_only=False stores it that way."
                    * is_refused
                )
            )

    def _collect(self, state: State) -> dict[str, Any]:
        if unknown := sorted(self.per_rank - set(state.mapping)):
            raise ValueError(f"per_rank names {unknown}, but the state has {list(state.mapping)}.")
        return state.capture() | ({SETTINGS: self._built} if self._built else {})

    def _plan(self, seat: Seat, state: State, saved: SavedStep, *, strict: bool) -> Restoration:
        own = [each for each in state if self._needs_its_own(each)]
        skipped = [] if saved.is_own else own
        has_run = RUN in saved.entries and any(each.name == RUN for each in state)
        trusts_file = not is_restricted(self._weights_only)
        restoration = Restoration(state, saved, skipped, strict=strict, trusts_file=trusts_file)
        uneven = [each for each in state.entries() if each.name in saved.pieced_together]
        names = [each.name for each in own + uneven if each in own or not _has_weights(each)]
        if names or has_run:
            restoration.warnings += self._rank_warnings(seat, saved, names or "the random state")
        return restoration

    def _rank_warnings(self, seat: Seat, saved: SavedStep, names: object) -> list[str]:
        record = saved.ranks
        if record.count == 1 and seat.size > 1:
            if saved.is_own or self._has_told_of_lone_save:
                return []
            self._has_told_of_lone_save = True
            return [
                f"{saved.name} has {names} of rank {record.lone_rank or 0} alone. Rank {seat.rank} "
                "keeps its current one, and the run won't continue bit for bit. To save every "
                "rank's, call save on every rank."
            ]
        if record.count == seat.size:
            return []
        return [
            f"{saved.name} has {names} for {record.count} ranks, and there are {seat.size}. Any "
            "rank without a saved entry keeps its current one, and the run won't continue bit for "
            "bit."
        ]

    def _needs_its_own(self, handler: Handler) -> bool:
        """Tell whether a rank that has saved nothing must keep what it has, and not rank 0's."""
        is_own = handler.is_per_rank or handler.path[0] in self.per_rank or handler.generators()
        return bool(is_own) and not handler.follows_rank_0

    def _pickle(self, entries: dict[str, Any], first_key: int) -> Capture:
        if is_restricted(self._weights_only):
            return capture_loadable(entries, first_key)
        return capture(entries, first_key=first_key)


def has_shards(contents: object) -> bool:
    if "torch.distributed.tensor" not in sys.modules or not is_distributed():  # They need both.
        return False
    return any(map(is_sharded, walk(contents)))


def _has_weights(handler: Handler) -> bool:
    is_parameter = (isinstance(each, torch.nn.Parameter) for each in handler.weights())
    return bool(handler.trained()) or any(is_parameter)


def _settings_of(state: State) -> dict[KeyPath, Any]:
    trees = {name: state[name].peek() for (name,) in state.values.entry_paths}
    return settings.settings_in(trees, state)
