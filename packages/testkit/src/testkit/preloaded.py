"""Fork the tests' scripts from a process that has imported the frameworks, which takes seconds.

A script still runs as `__main__` in a process of its own, with the caller's environment and folder,
and ends through Python's own shutdown. Unlike new interpreters, all share one hash seed.
"""

import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import types
from pathlib import Path
from typing import Any

from testkit import heap

# None of Holdfast's packages is among them, so a script imports those for itself.
_FRAMEWORKS = [
    "torch._dynamo",  # Every optimizer imports it.
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "lightning",
    "transformers.trainer",
    "sklearn.datasets",
    # Lightning's ModelCheckpoint imports these.
    "adlfs",
    "gcsfs",
    "s3fs",
]
# The server has already read the variables that start with these.
_READ_AT_START = ("PYTHON", "OMP_", "CUDA_", "HF_", "LD_", "HOME", "TMPDIR")


class Preloader:
    """Starts scripts. Its server starts with the first one, and ends with `close`."""

    def __init__(self) -> None:
        self._environment = dict(os.environ)
        self._server: subprocess.Popen[str] | None = None

    def can_start(self, arguments: list[str]) -> bool:
        """Tell whether they name a script, with no option or variable that needs a new Python."""
        changed = os.environ.items() ^ self._environment.items()
        needs_new_python = any(name.startswith(_READ_AT_START) for name, _ in changed)
        return not needs_new_python and not arguments[0].startswith("-")

    def start(self, arguments: list[str], log: Path) -> "Forked":
        if self._server is None:
            command = sys.executable, "-u", "-m", __name__
            pipe = subprocess.PIPE
            self._server = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, text=True, env=self._environment
            )
        assert self._server.stdin
        assert self._server.stdout
        request = {
            "arguments": arguments,
            "environment": dict(os.environ),
            "folder": os.getcwd(),
            "log": str(log),
        }
        self._server.stdin.write(f"{json.dumps(request)}\n")
        self._server.stdin.flush()
        return Forked(int(self._server.stdout.readline()), _status_file(log))

    def close(self) -> None:
        if self._server is not None:
            self._server.kill()
            self._server.wait()


class Forked:
    """The part of `subprocess.Popen` that `Child` uses, for a script that the server has forked."""

    def __init__(self, pid: int, status_file: Path) -> None:
        self.pid = pid
        self._status_file = status_file

    def poll(self) -> int | None:
        status = self._status_file.read_text() if self._status_file.exists() else ""
        return int(status) if status else None

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)


def _status_file(log: Path) -> Path:
    return log.with_name("status")


def _serve() -> dict[str, Any]:
    """Fork for each request, and return the request in the new process."""
    with contextlib.redirect_stdout(sys.stderr):
        for name in _FRAMEWORKS:
            with contextlib.suppress(ImportError):  # The tests that need it skip.
                importlib.import_module(name)
    heap.hide_old_objects()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        if os.fork() == 0:
            request: dict[str, Any] = json.loads(line)
            _fork_and_report(_status_file(Path(request["log"])))
            return request
    sys.exit()


def _fork_and_report(status_file: Path) -> None:
    """Return in a child. Only a parent learns an exit status, so this process stays to write it."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    pid = os.fork()
    if pid == 0:
        return
    os.write(1, b"%d\n" % pid)
    _, status = os.waitpid(pid, 0)
    status_file.write_text(str(os.waitstatus_to_exitcode(status)))
    os._exit(0)


def _run(arguments: list[str], environment: dict[str, str], folder: str, log: str) -> None:
    """Do what `python ARGUMENTS...` does."""
    import numpy
    import torch

    with open(os.devnull) as nothing, open(log, "a") as output:
        os.dup2(nothing.fileno(), 0)
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    # With the server's seeds, a resume that forgot the random state could still look right.
    numpy.random.seed()
    torch.default_generator.seed()

    script = Path(arguments[0]).absolute()
    sys.argv = arguments
    sys.path[0] = str(script.parent)
    main = types.ModuleType("__main__")
    main.__file__ = str(script)
    sys.modules["__main__"] = main
    exec(compile(script.read_bytes(), script, "exec"), vars(main))


if __name__ == "__main__":
    _run(**_serve())
