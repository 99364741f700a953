"""`Watch`: report, at a save, what the caller has lost since the restore or is about to lose."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from ckptio._base import torch_compat
from ckptio._base.errors import printable
from ckptio._base.trees import children, walk
from ckptio._format.pickles.pickling import capture
from ckptio._state import ddp
from ckptio._state.checksums import checksum
from ckptio._state.entries import State
from ckptio._state.plan import first_few
from ckptio._state.restoration import Restoration
from ckptio._state.tensors import storages_in, tensors_in

# These objects' state dicts are copies, which go stale. Each kind is recognized by one key.
_COPIED_STATES = {"optimizer": "param_groups", "scheduler": "_last_lr", "scaler": "_growth_tracker"}


class Watch:
    """Remembers a restore, and says at later saves why the run is not the one that was saved.

    `progress` is any value that changes when the run has trained, such as the step.
    """

    def __init__(self) -> None:
        self._file = ""
        self._saved_names: list[str] = []
        self._casts: list[str] = []
        self._warm_ddp_ids: list[int] | None = None
        self._replaced: dict[str, _Replaced] = {}
        self._restored_floats: dict[str, list[float]] = {}
        self._copies: dict[str, list[object]] = {}
        self._progress: object = None
        self._reported: set[str] = set()

    def begin(self, state: State, progress: object) -> None:
        """Note the state dicts in `state`, to see whether they are renewed before the next save."""
        self._copies = {place: _identity(each) for place, _, each in _copied_states(state)}
        self._progress = progress

    def after_restore(self, state: State, done: Restoration, progress: object) -> None:
        self._file = done.file
        self._saved_names = done.saved_names
        self._casts = done.casts
        if progress:
            self._warm_ddp_ids = [id(m) for m in ddp.affected_modules() if torch_compat.has_run(m)]
        # A placeholder such as None shows that the caller knows to take the value from the mapping.
        placeholders = [name for name, old in done.replaced.items() if old is None]
        self.begin(state.without(placeholders), progress)
        for name in list(done.replaced):
            each = _Replaced(state.mapping, done.replaced.pop(name), state.mapping[name])
            self._replaced[name] = each
            if _kind_of(each.old):
                self._restored_floats[name] = _floats_in(each.new)
            if _kind_of(each.old) or not (children(each.old) or each.may_change()):
                del self._replaced[name]

    def problems(self, state: State, progress: object) -> list[str]:
        """Return a message for each problem that has not been reported yet."""
        found = [*self._losses(state), *self._unused_values(state), *self._unused_copies(state)]
        if progress != self._progress:
            found += self._stale_copies(state)
        self.begin(state, progress)
        return [printable(message) for message in found]

    def _losses(self, state: State) -> Iterator[str]:
        if dropped := [name for name in self._saved_names if name not in state.mapping]:
            yield (
                f"{self._file} has the entries {dropped}, which this save drops. To keep them, add "
                "them to the state before the restore."
            )
        if self._casts:
            yield (
                f"The run is not bit-identical, because {self._file} has other dtypes for "
                f"{first_few(self._casts)}. Build the model in the dtype that it was saved in."
            )
        warm = self._warm_ddp_ids
        if warm is not None:
            cold = [list(m.parameters()) for m in ddp.affected_modules() if id(m) not in warm]
            if cold and storages_in(cold) & state.storages():
                yield (
                    f"The run is not bit-identical: {ddp.REASON}. Run one forward and backward "
                    "pass through it before the restore, and then clear the gradients."
                )
        self._saved_names = []
        self._casts = []
        self._warm_ddp_ids = None

    def _unused_values(self, state: State) -> Iterator[str]:
        replaced = self._replaced
        self._replaced = {}
        for name in replaced.keys() & state.mapping.keys():
            each = replaced[name]
            if state.mapping[name] is each.new:
                is_lost = each.has_changed(state)
                if not is_lost and each.may_change():
                    self._replaced[name] = each
            else:  # The caller may have copied the restored values into the old container.
                is_old = state.mapping[name] is each.old and state.mapping is not each.mapping
                is_lost = is_old and not _continues(each.old, each.new)
            if is_lost:
                yield (
                    f"The restore put a new {type(each.new).__name__} into state[{name!r}], but "
                    f"the program still uses the old one, without the values from {self._file}. "
                    f"Take state[{name!r}] from the mapping after the restore."
                )

    def _unused_copies(self, state: State) -> Iterator[str]:
        restored = self._restored_floats
        self._restored_floats = {}
        for name, floats in restored.items():
            value = state.mapping.get(name)
            kind = _kind_of(value)
            if kind and not _shares_a_float(value, floats):
                yield self._advise(f"state[{name!r}]", kind, "was never loaded into it")

    def _stale_copies(self, state: State) -> Iterator[str]:
        stale = {}
        current = {entry.noun for entry in state}
        for place, kind, each in _copied_states(state):
            if list(map(id, _identity(each))) == list(map(id, self._copies.get(place, []))):
                stale[place] = kind
            else:
                current.add(kind)
        for place, kind in stale.items():
            # Beside a current one, an old state dict is kept on purpose, as for the best step.
            if kind not in current and place not in self._reported:
                yield self._advise(place, kind, "has gone stale")

    def _advise(self, place: str, kind: str, fact: str) -> str:
        self._reported.add(place)
        return (
            f"{place} is the state_dict() of your {kind}, and {fact}, so a resume is not exact. "
            f"Put the {kind} itself into the state."
        )


class _Replaced:
    """A plain value that a restore has replaced in the mapping, as it was at that moment."""

    def __init__(self, mapping: object, old: Any, new: Any) -> None:
        self.mapping = mapping
        self.old = old
        self.new = new
        self._checksum = _checksum(old)
        kept = set(map(id, tensors_in(new)))
        tensors = (each for each in tensors_in(old) if id(each) not in kept)
        self._versions = [(each, torch_compat.version_of(each)) for each in tensors]

    def may_change(self) -> bool:
        """Tell whether the old value is mutable, and the program still has a reference to it."""
        is_immutable = isinstance(self.old, int | float | str | bytes | None)
        return not is_immutable and sys.getrefcount(self.old) > 2

    def has_changed(self, state: State) -> bool:
        """Tell whether the old value has changed, other than in tensors that are still saved."""
        changed = [each for each, was in self._versions if torch_compat.version_of(each) != was]
        unsaved = changed and storages_in(changed) - state.storages()
        return bool(unsaved) or _checksum(self.old) != self._checksum


def _checksum(value: object) -> int | None:
    """Return a checksum of everything in `value` but its tensors' contents."""
    with contextlib.suppress(Exception):  # A placeholder need not be picklable.
        return checksum(capture(value).pickled)
    return None


def _kind_of(value: object) -> str | None:
    keys = value if isinstance(value, dict) else ()
    return next((kind for kind, key in _COPIED_STATES.items() if key in keys), None)


def _copied_states(state: State) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Yield the place, kind and value of each entry, or item of an entry, that is such a copy."""
    for entry in state:
        if kind := _kind_of(entry.value):
            yield f"state[{entry.name!r}]", kind, entry.value
        for key, value in entry.value.items() if isinstance(entry.value, dict) else ():
            if kind := _kind_of(value):
                yield f"state[{entry.name!r}][{key!r}]", kind, value


def _identity(copied: dict[str, Any]) -> list[object]:
    """Return objects that renewing a state dict replaces. They hold none of its large tensors."""
    markers = [copied[key] for key in _COPIED_STATES.values() if key in copied]
    return markers if "param_groups" in copied else [copied, *markers]


def _floats_in(value: object) -> list[float]:
    return [each for each in walk(value) if isinstance(each, float)]


def _shares_a_float(a: object, b: object) -> bool:
    """Tell whether values were copied from `b` to `a`. Unpickling makes each float a new object."""
    return not set(map(id, _floats_in(a))).isdisjoint(map(id, _floats_in(b)))


def _continues(now: Any, restored: Any) -> bool:
    """Guess whether the caller has copied `restored` into its own container, and gone on."""
    if isinstance(restored, dict):
        values = children(now)
        return any(_continues(values.get(key), value) for key, value in restored.items())
    if isinstance(now, list) and isinstance(restored, list) and len(now) > len(restored) > 0:
        return True
    if type(now) is type(restored) is int:
        return now > restored > 0
    return _shares_a_float(now, restored)
