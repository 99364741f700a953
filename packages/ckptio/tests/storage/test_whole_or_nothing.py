"""Whatever stops a save, the path holds the old checkpoint or the new one, and nothing else."""

import errno
import fcntl
import itertools
import os
import random
import resource
import signal
import stat
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import ckptio
from ckptio._base import linux
from ckptio._format.zip import batches
from ckptio._storage import atomic, direct, tempfiles
from testkit.compare import assert_identical, differences
from testkit.descriptors import open_descriptors
from testkit.kill import Child

OLD, NEW = {"w": torch.zeros(100)}, {"w": torch.arange(3000.0), "step": 2}

SAVE_FOREVER = """
import itertools, os, sys, ckptio, torch
if sys.argv[2] == "portable":
    vars(os).pop("O_TMPFILE", None)
weights = torch.empty(8_000_000)
for step in itertools.count(1):
    ckptio.save({"step": step, "weights": weights.fill_(step)}, sys.argv[1])
    print("saved")
"""


@pytest.fixture
def old(path, system):
    torch.save(OLD, path)
    return path


def intercept(patch, before_call):
    """Run `before_call(name)` ahead of each system call that a save makes."""

    class Proxy:
        def __init__(self, module):
            self._module = module

        def __getattr__(self, name):
            value = getattr(self._module, name)
            if name in ("strerror", "urandom") or not callable(value) or isinstance(value, type):
                return value

            def call(*args, **kwargs):
                if name == "close":  # The system frees a descriptor even when close fails.
                    value(*args)
                    return before_call(name)
                before_call(name)
                return value(*args, **kwargs)

            return call

    patch.setattr(atomic, "os", Proxy(os))
    patch.setattr(direct, "os", Proxy(os))
    patch.setattr(direct, "fcntl", Proxy(fcntl))
    patch.setattr(tempfiles, "os", Proxy(os))
    patch.setattr(tempfiles, "fcntl", Proxy(fcntl))
    patch.setattr(atomic, "linux", Proxy(linux))
    patch.setattr(batches, "BATCH_BYTES", 4096)


def calls_of_a_save(path):
    calls = []
    with pytest.MonkeyPatch.context() as patch:
        intercept(patch, calls.append)
        ckptio.save(NEW, path)
    return calls


def at_call(number, act):
    counter = itertools.count()
    return lambda name: act() if next(counter) == number else None


def reset(path):
    torch.save(OLD, path)
    path.chmod(0o640)


@pytest.mark.parametrize("fault", [OSError(errno.EIO, "Input/output error"), KeyboardInterrupt()])
def test_each_system_call_may_fail(fault, old, system):
    def fail():
        raise fault

    reset(old)
    calls, outcomes, descriptors = calls_of_a_save(old), set(), open_descriptors()
    assert {"open", "fchmod", "flock", "fsync", "replace", "close"} <= set(calls)
    assert ("pwrite" in calls) == (system == "direct")
    for number, name in enumerate(calls):
        reset(old)
        with pytest.MonkeyPatch.context() as patch:
            intercept(patch, at_call(number, fail))
            try:
                ckptio.save(NEW, old)
                failed = False
            except type(fault):
                failed = True
        is_new = not differences(torch.load(old), NEW)
        if not is_new:
            assert failed, f"a failed {name} went unreported"
            assert_identical(torch.load(old), OLD)
        assert failed or name not in ("write", "writev", "pwrite", "fsync", "replace", "close")
        assert os.listdir(old.parent) == [old.name], name
        assert not open_descriptors() - descriptors, name
        outcomes.add(is_new)
    assert outcomes == {True, False}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.slow
def test_sigkill_at_each_system_call(old):
    reset(old)
    for number in range(len(calls_of_a_save(old))):
        reset(old)
        if (pid := os.fork()) == 0:
            try:
                die = at_call(number, lambda: os.kill(os.getpid(), signal.SIGKILL))
                intercept(pytest.MonkeyPatch(), die)
                ckptio.save(NEW, old)
            finally:
                os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL
        loaded = torch.load(old)
        assert_identical(loaded, NEW if "step" in loaded else OLD)
        ckptio.save(NEW, old.with_name("next.pt"))
        assert sorted(os.listdir(old.parent)) == [old.name, "next.pt"]


@pytest.mark.slow
@pytest.mark.parametrize("system", ["tuned", "portable"], indirect=True)
def test_sigkill_in_the_middle_of_a_large_write(system, path):
    for _ in range(2):
        with Child("-c", SAVE_FOREVER, path, system) as child:
            child.wait_for("saved")
            child.kill_when(lambda child=child: child.is_writing_in(path.parent))
        loaded = torch.load(path)
        assert torch.equal(loaded["weights"], torch.full((8_000_000,), float(loaded["step"])))
        assert len(os.listdir(path.parent)) <= 2
    ckptio.save(NEW, path)
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.slow
def test_a_live_writers_file_is_left_alone_however_old(path):
    with Child("-c", SAVE_FOREVER, path, "portable") as child:
        child.freeze_when(lambda: child.is_writing_in(path.parent) and [*path.parent.glob(".*")])
        [temporary] = path.parent.glob(".*")
        os.utime(temporary, (0, 0))
        ckptio.save(NEW, path)
        assert temporary.exists()
        saves = child.output.count("saved")
        child.send(signal.SIGCONT)
        child.wait_until(lambda: child.output.count("saved") > saves)


@pytest.mark.parametrize("doubt", ["another host", "no locks"])
def test_a_file_that_no_lock_vouches_for_goes_after_an_hour(doubt, path, monkeypatch):
    def no_locks(*args):
        raise OSError(errno.ENOLCK, "No locks available")

    with monkeypatch.context() as patch:
        if doubt == "another host":
            patch.setattr("socket.gethostname", lambda: "elsewhere")
        temporary = path.parent / tempfiles.new_path(str(path.parent))
    if doubt == "no locks":
        monkeypatch.setattr(fcntl, "flock", no_locks)
    for file in temporary, path.with_name(".ckptio-notes.tmp"):
        file.touch()
    ckptio.save(NEW, path)
    assert temporary.exists()
    for file in path.parent.iterdir():
        os.utime(file, (time.time() - 3700,) * 2)
    ckptio.save(NEW, path)
    assert sorted(os.listdir(path.parent)) == [".ckptio-notes.tmp", path.name]


def test_a_crowded_folder_is_swept_less_often_but_still_swept(path):
    for number in range(2000):
        path.with_name(str(number)).touch()
    ckptio.save(NEW, path, durable=False)
    (debris := path.parent / tempfiles.new_path(str(path.parent))).touch()
    survived = []
    for _ in range(3):
        ckptio.save(NEW, path, durable=False)
        survived.append(debris.exists())
    assert survived == [True, True, False]


def test_a_sweep_between_creating_and_locking_does_no_harm(path, monkeypatch):
    def sweep_first(fd):
        monkeypatch.setattr(tempfiles, "lock", lock)
        tempfiles.sweep(str(path.parent))
        assert not os.listdir(path.parent)
        return lock(fd)

    lock = tempfiles.lock
    monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    monkeypatch.setattr(tempfiles, "lock", sweep_first)
    ckptio.save(NEW, path)
    assert_identical(torch.load(path), NEW)


def test_short_writes_are_continued(old, monkeypatch):
    rng, write = random.Random(0), os.write
    monkeypatch.setattr(os, "write", lambda fd, data: write(fd, data[: rng.randint(1, 300)]))
    if hasattr(os, "writev"):
        monkeypatch.setattr(os, "writev", lambda fd, pieces: os.write(fd, b"".join(pieces)))
    pwrite = os.pwrite
    monkeypatch.setattr(
        os, "pwrite", lambda fd, data, at: pwrite(fd, data[: rng.choice([512, 99])], at)
    )
    state = [torch.arange(size) for size in range(60)]
    ckptio.save(state, old)
    assert_identical(torch.load(old), state)


def test_a_write_that_takes_nothing_is_an_error_and_no_endless_loop(old, monkeypatch):
    monkeypatch.setattr(os, "writev", lambda fd, pieces: 0, raising=False)
    monkeypatch.setattr(os, "pwrite", lambda fd, data, offset: 0)
    with pytest.raises(OSError, match="accepted no bytes"):
        ckptio.save(NEW, old)


def test_full_disk_keeps_the_old_checkpoint(old):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5_000_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"too large while saving.*model\.pt"):
            ckptio.save(torch.ones(2_000_000), old)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_identical(torch.load(old), OLD)
    assert os.listdir(old.parent) == [old.name]


def test_an_unpicklable_object_keeps_the_old_checkpoint(old):
    with pytest.raises(TypeError):
        ckptio.save([torch.ones(9), threading.Lock()], old)
    assert_identical(torch.load(old), OLD)
    assert os.listdir(old.parent) == [old.name]


def test_durable_syncs_new_folders_then_the_file_then_its_folder(system, path, monkeypatch):
    events, replace = [], os.replace
    monkeypatch.setattr(atomic, "_sync", lambda fd: events.append(os.fstat(fd).st_ino))
    monkeypatch.setattr(os, "replace", lambda *args: (events.append("rename"), replace(*args)))
    target = path.parent / "a" / "b" / "model.pt"
    ckptio.save(NEW, target)
    b, a, run = (folder.stat().st_ino for folder in target.parents[:3])
    assert events == [run, a, target.stat().st_ino, "rename", b]
    events.clear()
    ckptio.save(NEW, path.parent / "c" / "model.pt", durable=False)
    assert events == ["rename"]


def test_a_new_file_follows_the_umask_and_an_old_one_keeps_its_mode(system, path):
    umask = os.umask(0o027)
    try:
        ckptio.save(OLD, path)
        assert stat.S_IMODE(path.stat().st_mode) == 0o640
        path.chmod(0o606)
        ckptio.save(NEW, path)
        assert stat.S_IMODE(path.stat().st_mode) == 0o606
    finally:
        os.umask(umask)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may give a file away")
def test_an_old_file_keeps_its_owner(old):
    os.chown(old, 1234, 5678)
    ckptio.save(NEW, old)
    assert (old.stat().st_uid, old.stat().st_gid) == (1234, 5678)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("locked", ["folder", "file"])
def test_what_is_read_only_raises(locked, system, request):
    folder = tempfile.TemporaryDirectory()  # Other users can't enter pytest's folders.
    request.addfinalizer(folder.cleanup)
    torch.save(OLD, old := Path(folder.name, "model.pt"))
    old.parent.chmod(0o555 if locked == "folder" else 0o777)
    old.chmod(0o666 if locked == "folder" else 0o444)
    if (pid := os.fork()) == 0:
        try:
            if os.geteuid() == 0:  # Permissions don't bind root.
                os.setuid(65534)
            assert old.exists()
            ckptio.save(NEW, old)
        except PermissionError as error:
            os._exit(13 if error.filename == str(old) else 1)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 13
    assert_identical(torch.load(old), OLD)


@pytest.mark.parametrize("dangling", [False, True])
def test_a_symlink_is_written_through(dangling, old, tmp_path):
    (link := tmp_path / "last.pt").symlink_to("run/model.pt")
    if dangling:
        old.unlink()
    ckptio.save(NEW, link)
    assert link.is_symlink()
    assert_identical(torch.load(old), NEW)


def test_a_pipe_is_written_into_and_not_replaced(path):
    os.mkfifo(path)
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(ckptio.load, path)
        ckptio.save(NEW, path)
        assert_identical(reading.result(), NEW)
    assert path.is_fifo()


def test_writers_to_one_path_always_leave_one_whole_file(old):
    def write(value):
        for _ in range(25):
            ckptio.save(torch.full((300_000,), value), old, durable=False)
            assert len(ckptio.load(old).unique()) == 1

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(write, range(3)))
    assert os.listdir(old.parent) == [old.name]
