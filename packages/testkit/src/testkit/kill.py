"""Run Python in a child process, and SIGKILL it at a chosen moment."""

import contextlib
import datetime
import multiprocessing
import os
import pickle
import random
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from testkit.preloaded import Forked, Preloader
from testkit.waiting import wait_until


class Child:
    """A running `python ARGUMENTS...`, which does not outlive its `with` block.

    If there is a `preloader`, as under pytest, it starts each script that is not to be `fresh`.
    """

    preloader: Preloader | None = None

    def __init__(self, *arguments: object, timeout: float = 180, fresh: bool = False) -> None:
        self._deadline = time.monotonic() + timeout
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        words = [str(each) for each in arguments]
        self._process: subprocess.Popen[bytes] | Forked
        with self._log.open("w") as log:
            if self.preloader and not fresh and self.preloader.can_start(words):
                self._process = self.preloader.start(words, self._log)
            else:
                self._process = subprocess.Popen(
                    [sys.executable, "-u", *words],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=subprocess.STDOUT,
                )
        self.pid = self._process.pid

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.kill()
        self._folder.cleanup()

    @property
    def output(self) -> str:
        """All that the child has printed so far, to either stream."""
        return self._log.read_text(errors="replace")

    def wait_until(self, condition: Callable[[], object]) -> None:
        """Wait for `condition`; raise if the child ends or the time runs out first."""
        while True:
            ended = self._process.poll() is not None
            start = time.process_time()
            if condition():
                return
            if ended or time.monotonic() > self._deadline:
                why = "ended" if ended else "ran out of time"
                raise RuntimeError(f"The child {why} before the moment came:\n{self.output}")
            # A costly condition, such as a listing on S3, must leave the cores to the child.
            time.sleep(0.0005 + 5 * (time.process_time() - start))

    def wait_for(self, text: str) -> None:
        self.wait_until(lambda: text in self.output)

    def freeze_when(self, condition: Callable[[], object]) -> None:
        """Stop the child at a moment when `condition` holds, judged again once it stands still."""
        psutil = _psutil()
        process = psutil.Process(self.pid)
        while True:
            self.wait_until(condition)
            process.suspend()
            self.wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
            if condition():
                return
            process.resume()

    def kill_when(self, condition: Callable[[], object]) -> None:
        self.freeze_when(condition)
        self.kill()

    def kill(self) -> None:
        self._process.kill()
        wait_until(lambda: self._process.poll() is not None)

    def send(self, number: signal.Signals) -> None:
        self._process.send_signal(number)

    def wait(self) -> int:
        """Wait for the child to end, and return its exit status."""
        while (status := self._process.poll()) is None:
            if time.monotonic() > self._deadline:
                raise RuntimeError(f"The child ran out of time:\n{self.output}")
            time.sleep(0.01)
        return status

    def is_writing_in(self, folder: Path) -> bool:
        """Tell whether the child has a file in `folder` open for writing, with bytes in it."""
        psutil = _psutil()
        prefix = f"{folder.resolve()}{os.sep}"
        with contextlib.suppress(OSError, psutil.Error):
            if sys.platform != "linux":
                files = psutil.Process(self.pid).open_files()
                return any(file.path.startswith(prefix) for file in files)
            # psutil leaves out files that have no name, as O_TMPFILE's.
            for link in Path(f"/proc/{self.pid}/fd").iterdir():
                if os.readlink(link).startswith(prefix):
                    info = Path(f"/proc/{self.pid}/fdinfo/{link.name}").read_text().split()
                    flags = int(info[3], 8)
                    has_begun = int(info[1]) > 0 or flags & os.O_DIRECT  # That has no position.
                    if has_begun and flags & (os.O_WRONLY | os.O_RDWR):
                        return True
        return False


def _psutil() -> Any:
    """Return psutil, or skip the test. Children import this module too, and need neither."""
    import pytest

    return pytest.importorskip("psutil")


def run_python(*arguments: object, fresh: bool = False) -> str:
    """Run `python ARGUMENTS...` to its end, and return its output; raise if it fails."""
    with Child(*arguments, fresh=fresh) as child:
        status = child.wait()
        if status != 0:
            raise RuntimeError(f"The child ended with status {status}:\n{child.output}")
        return child.output


Job = Callable[[Callable[[], None]], object]


def run_through_kills(job: Job, *, kills: int, seed: int, most_ticks: int, within: float) -> None:
    """Fork `job(tick)` and SIGKILL it, `kills` times over; then let it run to its end.

    The job calls `tick` once a step. Each kill comes a seeded random time, up to `within` seconds,
    after a seeded random tick, up to `most_ticks`. Forking saves importing torch for each attempt,
    so call this from a fresh interpreter that has not yet used torch's threads or CUDA.
    """
    rng = random.Random(seed)
    for _ in range(kills):
        _run_and_kill(job, rng.randint(1, most_ticks), rng.uniform(0, within))
    job(lambda: None)


def _run_and_kill(job: Job, at_tick: int, delay: float) -> None:
    reading, writing = os.pipe()
    ticks = 0

    def tick() -> None:
        nonlocal ticks
        ticks += 1
        if ticks == at_tick:
            os.write(writing, b".")
        elif ticks > at_tick + 3:  # On a busy machine, don't run to the end before the kill.
            time.sleep(60)

    pid = os.fork()
    if pid == 0:
        try:
            job(tick)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    os.close(writing)
    os.read(reading, 1)
    time.sleep(delay)
    os.kill(pid, signal.SIGKILL)
    os.close(reading)
    if os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) != -signal.SIGKILL:
        raise RuntimeError("The job ended before it could be killed.")


@contextlib.contextmanager
def start_ranks(count: int, *arguments: object, timeout: float = 180) -> Iterator[list[Child]]:
    """Start `count` children, each of which calls `join_ranks` to form a group."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(
                Child(*arguments, f"{rank},{count},{folder}/store", timeout=timeout)
            )
            for rank in range(count)
        ]


def run_ranks(count: int, *arguments: object) -> list[str]:
    """Run `count` ranks to their end, and return each one's output; raise if one fails."""
    with start_ranks(count, *arguments) as children:
        if any([child.wait() for child in children]):  # noqa: C419 (all must have ended)
            raise RuntimeError("\n".join(["A rank failed:", *(each.output for each in children)]))
        return [child.output for child in children]


def fork_ranks(count: int, work: Callable[..., Any], *arguments: object) -> list[Any]:
    """Return `work(rank, *arguments)` from each of `count` gloo ranks; raise if one fails.

    As for `run_through_kills`, call this from a fresh interpreter.
    """
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:

        def run(rank: int) -> None:
            sys.argv.append(f"{rank},{count},{folder}/store")
            join_ranks()
            Path(folder, str(rank)).write_bytes(pickle.dumps(work(rank, *arguments)))
            leave_ranks()

        ranks = [context.Process(target=run, args=[rank]) for rank in range(count)]
        for each in ranks:
            each.start()
        for each in ranks:
            each.join()
        if not all(Path(folder, str(rank)).exists() for rank in range(count)):
            raise RuntimeError("A rank failed.")
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(count)]


def fork_and_kill(
    count: int, work: Job, should_kill: Callable[[int], object] = lambda ticks: False
) -> int | None:
    """Fork `work(tick)` on each rank, and SIGKILL all once `should_kill(rank 0's ticks)` holds.

    Return rank 0's exit code. One rank alone joins no group.
    """
    context = multiprocessing.get_context("fork")
    ticks = context.Value("i", 0, lock=False)

    def run(rank: int, store: str) -> None:
        def tick() -> None:
            if rank == 0:
                ticks.value += 1

        if count > 1:
            sys.argv.append(f"{rank},{count},{store}")
            os.environ |= {"RANK": str(rank), "WORLD_SIZE": str(count)}
            join_ranks()
        work(tick)
        if count > 1:
            leave_ranks()

    with tempfile.TemporaryDirectory() as folder:
        ranks = [context.Process(target=run, args=[n, f"{folder}/store"]) for n in range(count)]
        for each in ranks:
            each.start()
        while any(each.is_alive() for each in ranks) and not should_kill(ticks.value):
            if any(each.exitcode for each in ranks):
                break
            time.sleep(0.0005)
        for each in ranks:
            each.kill()
        for each in ranks:
            each.join()
    if any(each.exitcode not in (0, -signal.SIGKILL) for each in ranks):
        raise RuntimeError("A rank failed.")
    return ranks[0].exitcode


def join_ranks(backend: str = "gloo") -> None:
    """In a child of `start_ranks`: take the last argument, and join the group over loopback."""
    import torch.distributed as dist

    rank, count, store = sys.argv.pop().split(",", 2)
    for name in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME":
        os.environ[name] = "lo" if sys.platform == "linux" else "lo0"
    # With these, Lightning sees a group that is already running, and opens no port of its own.
    os.environ |= {"LOCAL_RANK": rank, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    dist.init_process_group(
        backend, f"file://{store}", datetime.timedelta(seconds=90), int(count), int(rank)
    )


def leave_ranks() -> None:
    """End a rank once all are done, without Python's teardown, in which gloo can hang or abort."""
    import torch.distributed as dist

    dist.barrier()
    os._exit(0)
