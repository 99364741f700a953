"""`Checkpointer`: capture a state on all ranks, and restore it on all of them."""

import contextlib
import functools
import io
import json
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ckptio._base.errors import printable
from ckptio._base.memory import Capture, collector_paused
from ckptio._base.ranks import Ranks
from ckptio._base.trees import KeyPath, label, walk
from ckptio._format.pickles.pickling import capture, fails_to_pickle
from ckptio._format.pickles.trial import capture_loadable, refusal_of
from ckptio._io.save import ArchiveWriter
from ckptio._io.switches import is_restricted
from ckptio._state import settings
from ckptio._state.entries import NOTES, RUN, SETTINGS, Handler, State, is_hidden
from ckptio._state.handlers import resolve
from ckptio._state.handlers.optimizers import record_parameters
from ckptio._state.restoration import Restoration
from ckptio._state.run.handler import with_run
from ckptio._state.values.classes import name_of
from ckptio._step.layout import CapturedStep, FileLayout, StateLayout
from ckptio._step.reading import HIDDEN_RECORD, PARAMETERS_RECORD, SavedStep, rank_record, read_step
from ckptio._step.sharded_layout import ShardedLayout
from ckptio._storage.network import ReplacedError, retrying
from ckptio._storage.streams import Stream


class Checkpointer:
    """The ranks that save and restore a state together, and the entries that differ among them.

    All ranks call each method, and an error on one is raised on all. Without a process group, it is
    this process alone.
    """

    def __init__(self, ranks: Ranks, per_rank: Iterable[str], *, weights_only: bool) -> None:
        if isinstance(per_rank, str):
            raise TypeError(f"per_rank must be a list of names, such as [{per_rank!r}].")
        self.ranks = ranks
        self.per_rank = set(per_rank)
        self._weights_only = weights_only
        self._built: dict[KeyPath, Any] | None = None

    def resolve(self, mapping: Mapping[str, Any], *, is_restoring: bool) -> State:
        """Give each object its handler. Raise `TypeError` if one can't be saved in full."""
        return self.ranks.together(self._resolve, mapping, is_restoring=is_restoring)

    def own_names(self, state: State) -> set[str]:
        """Return the names of the entries that differ between ranks."""
        return self.per_rank | state.per_rank()

    def collect(self, state: State) -> dict[str, Any]:
        """Return what is saved for each entry. Nothing is copied."""
        return self.ranks.together(self._collect, state)

    def capture(
        self, state: State, contents: dict[str, Any], layout: type[StateLayout] | None = None
    ) -> CapturedStep:
        """Pickle the contents. By default the layout is sharded if they have a DTensor."""
        step, own_file = self.ranks.together(self._capture, state, contents, layout)
        step.records |= self.ranks.exchange(
            lambda: (step.sharded_names, own_file), functools.partial(self._records, state)
        )
        return step

    def restore(
        self, step: StateLayout, state: State, *, strict: bool
    ) -> tuple[SavedStep, Restoration]:
        """Change `state` only after every rank has read and checked `step`, and it fits."""
        with contextlib.ExitStack() as open_files:
            saved = self.ranks.together(self._read, step, state, open_files)
            # Apart from reading, since a module's `state_dict` may be collective.
            with collector_paused():
                restoration = self.ranks.together(self._plan, state, saved, strict=strict)
            live = _settings_of(state)
            restored = settings.settings_in(saved.entries, state)
            built = saved.entries.get(SETTINGS, {})
            self.ranks.together(restoration.apply)
        settings.log_overwritten(live, restored, built, saved.name)
        return saved, restoration

    def _resolve(self, mapping: Mapping[str, Any], *, is_restoring: bool) -> State:
        state = resolve(mapping)
        for path, value in state.values.opaque.items():
            self._require_storable(path, value)
        for each in state if self.ranks.size > 1 else ():
            is_sharded = any(hasattr(weight, "placements") for weight in each.weights())
            if each.path[1:] and is_sharded and each.path[0] in state.per_rank():
                raise TypeError(
                    f"{label(each.path)} is sharded, and its entry also holds a loader or a "
                    "generator, which each rank saves for itself. Also list it by itself."
                )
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

    def _capture(
        self, state: State, contents: dict[str, Any], layout: type[StateLayout] | None
    ) -> tuple[CapturedStep, bytes]:
        """Return this rank's part, and after rank 0 also a file of its own entries."""
        names = self.own_names(state)
        own = {name: node for name, node in contents.items() if name in names}
        if notes := {path: n for path, n in contents.get(NOTES, {}).items() if path[0] in names}:
            own[NOTES] = notes
        unsharded = names | {NOTES, SETTINGS}
        layout = layout or self._layout_for(contents)
        if self.ranks.rank == 0:
            records: dict[str, bytes] = {}
            step = layout.capture(contents, unsharded, functools.partial(self._archive, records))
            step.records = records
            return step, b""
        step = layout.capture(contents, unsharded, lambda archived: capture({}))
        file = io.BytesIO()
        if own:
            ArchiveWriter(Stream(file))(self._pickle(own))
        return step, file.getvalue()

    def _records(
        self, state: State, parts: list[tuple[list[str], bytes]]
    ) -> list[dict[str, bytes]]:
        """Check that the ranks have the same shards. Return each rank's records for the archive."""
        names, files = zip(*parts, strict=True)
        if uneven := sorted({name for each in names for name in set(each) ^ set(names[0])}):
            raise ValueError(f"Only some ranks have {uneven[:5]}. List such entries in per_rank.")
        records = {rank_record(rank): file for rank, file in enumerate(files) if file}
        if parameters := record_parameters(state.without(self.per_rank)):
            records[PARAMETERS_RECORD] = json.dumps(parameters).encode()
        return [records] + [{} for _ in parts[1:]]

    def _read(self, step: StateLayout, state: State, open_files: contextlib.ExitStack) -> SavedStep:
        rank = self.ranks.rank
        restricted = is_restricted(self._weights_only)
        return retrying(
            lambda: read_step(step, state, rank, open_files, weights_only=restricted),
            on=ReplacedError,
        )

    def _plan(self, state: State, saved: SavedStep, *, strict: bool) -> Restoration:
        own = [each for each in state if self._needs_its_own(each)]
        skipped = own if self.ranks.rank >= saved.rank_count else []
        has_run = RUN in saved.entries and any(each.name == RUN for each in state)
        trusts_file = not is_restricted(self._weights_only)
        restoration = Restoration(state, saved, skipped, strict=strict, trusts_file=trusts_file)
        if (own or has_run) and saved.rank_count != self.ranks.size:
            names = [each.name for each in own] or "the random state"
            restoration.warnings.append(
                f"{saved.name} has {names} for {saved.rank_count} ranks, and there are "
                f"{self.ranks.size}. Any rank without a saved entry keeps its current one, and the "
                "run won't continue bit for bit."
            )
        return restoration

    def _needs_its_own(self, handler: Handler) -> bool:
        """Tell whether a rank that has saved nothing must keep what it has, and not rank 0's."""
        is_own = handler.is_per_rank or handler.path[0] in self.per_rank or handler.generators()
        return bool(is_own) and not handler.follows_rank_0

    def _archive(self, records: dict[str, bytes], contents: dict[str, Any]) -> Capture:
        """Pickle the user's entries. The hidden ones go into `records`, which torch ignores."""
        listed = self._pickle({name: n for name, n in contents.items() if not is_hidden(name)})
        hidden = {name: node for name, node in contents.items() if is_hidden(name)}
        if not hidden:
            return listed
        rest = self._pickle(hidden, first_key=len(listed.blobs))
        records[HIDDEN_RECORD] = rest.pickled
        return Capture(listed.pickled, listed.blobs + rest.blobs)

    def _pickle(self, entries: dict[str, Any], first_key: int = 0) -> Capture:
        if is_restricted(self._weights_only):
            return capture_loadable(entries, first_key)
        return capture(entries, first_key=first_key)

    def _layout_for(self, contents: dict[str, Any]) -> type[StateLayout]:
        module = sys.modules.get("torch.distributed.tensor")
        if module is None or not torch.distributed.is_initialized():  # A DTensor needs both.
            return FileLayout
        classes = set(map(type, walk(contents)))
        if not any(issubclass(each, module.DTensor) for each in classes):
            return FileLayout
        if not self.ranks.has_group:
            raise ValueError(
                "The state is sharded, so one rank has only a part of it. Pass process_group=, and "
                "call the manager on every rank."
            )
        return ShardedLayout


def _settings_of(state: State) -> dict[KeyPath, Any]:
    trees = {name: state[name].peek() for (name,) in state.values.entry_paths}
    return settings.settings_in(trees, state)
