"""Inside the script's process: redirect its managers, record their calls, and end the run."""

import dataclasses
import functools
import hashlib
import inspect
import itertools
import multiprocessing
import os
import pickle
import signal
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from ckptio._base.ranks import is_distributed
from ckptio._manager.cadence import Cadence
from ckptio._manager.manager import CheckpointManager
from ckptio._rehearse import fingerprints, variables
from ckptio._rehearse.records import Call, Plan, Report, kill_marker
from ckptio._storage.locate import locate

PLAN_VARIABLE = "CKPTIO_REHEARSAL_PLAN"
_STEPS_FOR_A_DURATION = 3


def install() -> None:
    """Patch this process, as the plan that its environment names asks."""
    probe = _Probe(pickle.loads(Path(os.environ[PLAN_VARIABLE]).read_bytes()))
    _wrap(CheckpointManager, "__init__", probe.construct)
    _wrap(CheckpointManager, "save", probe.save)
    _wrap(CheckpointManager, "restore", probe.restore)
    # This only shows whether a save falls inside an epoch.
    _wrap(DataLoader, "__iter__", probe.iterate)


def _wrap(owner: object, name: str, around: Callable[[Any, dict[str, Any]], Any]) -> None:
    """Replace a function by `around(call, arguments)`, which may edit the arguments by name."""
    original = getattr(owner, name)
    signature = inspect.signature(original)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        return around(lambda: original(*bound.args, **bound.kwargs), bound.arguments)

    setattr(owner, name, wrapper)


class _Probe:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._report = Report()
        self._real_folders: dict[str, str] = {}  # By their stand-ins.
        self._folders: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()
        self._states: dict[str, Mapping[str, Any]] = {}  # The latest for each folder.
        self._iterators: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()

    def construct(self, call: Callable[[], None], arguments: dict[str, Any]) -> None:
        """Redirect each of the constructor's arguments that names a place of the real run."""
        arguments["directory"] = self._stand_in(arguments["directory"])
        arguments.pop("storage_options", None)
        arguments.pop("mirror", None)
        # The runs must save at the same steps, so nothing may depend on the clock.
        cadence = Cadence(arguments.get("save_every"), arguments.get("keep_every"), 0)
        if cadence.uses_clock:
            arguments["save_every"] = cadence.saves.steps or _STEPS_FOR_A_DURATION
            arguments["keep_every"] = cadence.milestones.steps or None
        self._folders[arguments["self"]] = self._real_folders[arguments["directory"]]
        call()

    def restore(self, call: Callable[[], int | None], arguments: dict[str, Any]) -> int | None:
        step = call()
        if not self._report.saves:
            self._report.restores.append(self._observe(arguments, step))
            self._write_report()
        return step

    def save(self, call: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        report = self._report
        restored = self._report.restored
        if self._plan.resumes and restored is None:
            self._kill()
        result = call()
        arguments["self"].wait()
        save = dataclasses.replace(
            self._observe(arguments, int(arguments["step"])),
            saved=fingerprints.of_state(arguments["state"]),
            weights=fingerprints.of_weights(arguments["state"]),
        )
        is_repeat = restored is not None and restored.step == save.step and not report.saves
        (report.repeats if is_repeat else report.saves).append(save)
        steps = len(list(itertools.groupby(each.step for each in report.saves)))
        if steps == self._plan.steps or len(report.saves) == self._plan.saves:
            self._kill()
        self._write_report()
        return result

    def iterate(self, call: Callable[[], object], arguments: dict[str, Any]) -> object:
        iterator = call()
        self._iterators[iterator] = id(arguments["self"])
        return iterator

    def _stand_in(self, directory: object) -> str:
        """Return the temporary folder for a path or URL, without looking at the real one."""
        address = locate(directory).address
        if os.path.dirname(address) == str(self._plan.checkpoints):  # An unpickled manager's.
            self._real_folders.setdefault(address, address)
            return address
        real = address.rstrip("/") if "://" in address else os.path.normpath(address)
        stand_in = str(self._plan.checkpoints / hashlib.sha256(os.fsencode(real)).hexdigest()[:16])
        self._real_folders[stand_in] = real
        return stand_in

    def _observe(self, arguments: dict[str, Any], step: int | None) -> Call:
        if is_distributed():
            self._report.ranks = torch.distributed.get_world_size()
        if self._report.ranks > 1:
            self._kill()
        folder = self._folders[arguments["self"]]
        self._states[folder] = arguments["state"]
        values = variables.observe(
            entries=[entry for state in self._states.values() for entry in state.values()],
            open_loaders=set(self._iterators.values()),
        )
        return Call(folder, step, values)

    def _write_report(self) -> None:
        draft = self._plan.report.with_suffix(f".{os.getpid()}")
        draft.write_bytes(pickle.dumps(self._report))
        draft.replace(self._plan.report)

    def _kill(self) -> None:
        self._write_report()
        kill_marker(self._plan).touch()
        try:
            for child in multiprocessing.active_children():
                child.kill()
        finally:  # A DataLoader raises when it sees a worker die.
            os.kill(os.getpid(), signal.SIGKILL)
