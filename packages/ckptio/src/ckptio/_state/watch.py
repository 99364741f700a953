"""`Watch`: what only a later call can tell about a state, or about the restore before it."""

from collections.abc import Iterator
from typing import Any

from ckptio._base.errors import printable
from ckptio._base.trees import KeyPath, label
from ckptio._state.entries import State
from ckptio._state.plan import first_few
from ckptio._state.restoration import Restoration
from ckptio._state.run.schedulers import position_of
from ckptio._state.run.tracking import live_schedulers

# These objects' state dicts are copies, which go stale. Each kind is recognized by one key.
_COPIED_STATES = {"optimizer": "param_groups", "scheduler": "_last_lr", "scaler": "_growth_tracker"}


class Watch:
    """Remembers a run's latest save or restore.

    `progress` is any value that changes when the run has trained, such as the step.

    Attributes:
        file: What messages call the checkpoint that was restored.
    """

    def __init__(self) -> None:
        self.file = ""
        self._unused: list[str] = []
        self._casts: list[str] = []
        self._copies: dict[KeyPath, list[object]] = {}
        self._progress: object = None

    def begin(self, state: State, progress: object) -> None:
        """Note the state dicts in `state`, to see whether they are renewed before the next save."""
        self._copies = {path: _identity(each) for path, _, each in _copied_states(state)}
        self._progress = progress

    def after_restore(self, state: State, done: Restoration, progress: object) -> None:
        self.file = done.file
        self._unused = done.unused
        self._casts = done.casts
        self.begin(state.without(done.placeholders), progress)

    def dropped(self, state: State) -> list[str]:
        """Return the restored step's entries that `state` lacks, if no save has come between."""
        return [name for name in self._unused if name not in state.mapping]

    def require_current(self, state: State, progress: object) -> None:
        """Raise `ValueError` for a state dict that is the same one as before the run went on."""
        if progress == self._progress:
            return
        stale = {}
        current = {entry.noun for entry in state}
        for path, kind, each in _copied_states(state):
            is_same = list(map(id, _identity(each))) == list(map(id, self._copies.get(path, [])))
            if is_same and not _is_of_idle_scheduler(each, state):
                stale[path] = kind
            else:
                current.add(kind)
        for path, kind in stale.items():
            # Beside a current one, an old state dict is kept on purpose, as for the best step.
            comes_along = len(path) > 1 and kind != "optimizer" and "optimizer" in current
            if kind not in current and not comes_along:
                raise ValueError(
                    printable(
                        f"{label(path)} is the state_dict() of your {kind}, and has gone stale, so "
                        f"the step was not saved. Put the {kind} itself into the state."
                    )
                )

    def after_save(self, state: State, progress: object) -> list[str]:
        """Return the warnings that the first save after a restore gives."""
        found = list(map(printable, self._losses(state)))
        self._unused = []
        self._casts = []
        self.begin(state, progress)
        return found

    def _losses(self, state: State) -> Iterator[str]:
        if dropped := self.dropped(state):
            yield (
                f"{self.file} has the entries {dropped}, which this save drops. That checkpoint "
                "stays until you remove it."
            )
        if self._casts:
            yield (
                f"The run is not bit-identical, because {self.file} has other dtypes for "
                f"{first_few(self._casts)}. Build the model in the dtype that it was saved in."
            )


def _kind_of(value: object) -> str | None:
    keys = value if isinstance(value, dict) else ()
    return next((kind for kind, key in _COPIED_STATES.items() if key in keys), None)


def _copied_states(state: State) -> Iterator[tuple[KeyPath, str, dict[str, Any]]]:
    """Yield the path, kind and value of each entry, or item of an entry, that is such a copy."""
    for entry in state.entries():
        if kind := _kind_of(entry.value):
            yield entry.path, kind, entry.value
        for key, value in entry.value.items() if isinstance(entry.value, dict) else ():
            if kind := _kind_of(value):
                yield (*entry.path, key), kind, value


def _identity(copied: dict[str, Any]) -> list[object]:
    """Return objects that renewing a state dict replaces. They hold none of its large tensors."""
    markers = [copied[key] for key in _COPIED_STATES.values() if key in copied]
    return markers if "param_groups" in copied else [copied, *markers]


def _is_of_idle_scheduler(copied: dict[str, Any], state: State) -> bool:
    """Tell whether it is a scheduler's that has not stepped since, as within an epoch."""
    schedulers = [each for optimizer in state.optimizers() for each in live_schedulers(optimizer)]
    position = copied.get("last_epoch")
    return position is not None and any(position == position_of(each) for each in schedulers)
