"""Run the script once under a probe, and leave no process behind."""

import contextlib
import itertools
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ckptio._rehearse import bootstrap
from ckptio._rehearse.probe import PLAN_VARIABLE
from ckptio._rehearse.records import Plan, Report, kill_marker

_TAIL_LINES = 20
_TAIL_BYTES = 8000
_ONE_RANK = "RANK=0 LOCAL_RANK=0 WORLD_SIZE=1 MASTER_ADDR=127.0.0.1 MASTER_PORT=29500"


class RehearsalError(RuntimeError):
    """The script can't be judged. The arguments are the lines of the message."""


class Run(NamedTuple):
    """A run that has ended: what it reported, and its last output as lines for a message."""

    report: Report
    tail: list[str]


class Runner:
    """Runs `python COMMAND...`, and keeps all temporary files in `scratch`."""

    def __init__(self, command: Sequence[str], scratch: Path) -> None:
        self._command = [sys.executable, *command]
        self._scratch = scratch
        self._numbers = itertools.count(1)
        (scratch / "site").mkdir()
        shutil.copy(bootstrap.__file__, scratch / "site" / "sitecustomize.py")

    def straight(self, steps: int) -> Run:
        """Run the script with empty folders, until it has saved that many steps."""
        report = self._new_report()
        # The folder has a new name, so that a path in the state differs and counts as noise.
        plan = Plan(report.with_suffix(".checkpoints"), report, steps=steps)
        run = self._run(plan)
        shutil.rmtree(plan.checkpoints, ignore_errors=True)
        return run

    def killed(self, saves: int, *, resumes: bool) -> Run:
        """Run the script with the folders that the last killed run left, for that many saves."""
        checkpoints = self._scratch / "checkpoints"
        return self._run(Plan(checkpoints, self._new_report(), saves=saves, resumes=resumes))

    def _new_report(self) -> Path:
        return self._scratch / f"{next(self._numbers)}.report"

    def _run(self, plan: Plan) -> Run:
        log = plan.report.with_suffix(".log")
        status = self._execute(plan, log)
        run = Run(Report.read(plan.report), _tail(log))
        if run.report.ranks > 1:
            raise RehearsalError(
                f"The script runs on {run.report.ranks} ranks, and a rehearsal follows only one "
                "process. Rehearse it with a world size of 1."
            )
        if status and not kill_marker(plan).exists():
            raise _crash(run, status, plan.resumes)
        return run

    def _execute(self, plan: Plan, log: Path) -> int | None:
        plan_file = plan.report.with_suffix(".plan")
        plan_file.write_bytes(pickle.dumps(plan))
        paths = str(self._scratch / "site"), os.environ.get("PYTHONPATH")
        environment = os.environ | {
            PLAN_VARIABLE: str(plan_file),
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "PYTHONUNBUFFERED": "1",
            "TMPDIR": str(self._scratch),  # A killed process does not remove its temporary files.
        }
        process = start(self._command, environment, log)
        try:
            while process.poll() is None and not kill_marker(plan).exists():
                time.sleep(0.02)
            time.sleep(0.1)  # Lets multiprocessing's resource tracker free a killed run's locks.
            return process.poll()
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):  # All have ended.
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def start(command: list[str], environment: dict[str, str], log: Path) -> subprocess.Popen[bytes]:
    """Start a process that leads a new process group, so that its children can be killed too."""
    with log.open("wb") as output:
        return subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )


def _crash(run: Run, status: int, resumes: bool) -> RehearsalError:
    how = f"signal {-status}" if status < 0 else f"exit status {status}"
    when = " when it was resumed, though it runs from scratch" if resumes else ""
    lines = [f"The script crashed with {how}{when}.", *run.tail]
    if any(name in "".join(run.tail[-3:]) for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR")):
        lines += ["If it is meant for torchrun, rehearse it as a single rank:"]
        lines += [f"  {_ONE_RANK} ckptio rehearse ..."]
    return RehearsalError(*lines)


def _tail(log: Path) -> list[str]:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _TAIL_BYTES))
        lines = file.read().decode(errors="replace").splitlines()[-_TAIL_LINES:]
    return ["Its last output:", *(f"  | {line}" for line in lines)] if lines else []
