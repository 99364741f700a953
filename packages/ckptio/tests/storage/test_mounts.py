"""Mounts that lack a rename, fix the modes, fetch ahead or lose an open file."""

import ctypes.util
import errno
import functools
import importlib.util
import itertools
import os
import subprocess
import sys
import types

import pytest
import torch

import ckptio
from ckptio._format.zip import writer
from ckptio._step.checkpointer import Checkpointer
from ckptio._step.sharded_layout import ShardedLayout
from testkit.compare import assert_identical
from testkit.server import MISSING_SERVER
from testkit.waiting import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="mounts as Linux does")

LARGE = [torch.arange(3_000_000.0) + n for n in range(3)]


@pytest.fixture
def mount(request, tmp_path):
    """A real FUSE mount of a stand-in for Mountpoint. The parameter is the name that it shows."""
    if not os.access("/dev/fuse", os.W_OK):
        pytest.skip("this machine does not allow FUSE")
    library = os.environ.get("FUSE_LIBRARY_PATH") or ctypes.util.find_library("fuse3")
    if not (library and importlib.util.find_spec("mfusepy")):
        pytest.skip(f"needs mfusepy and libfuse, {MISSING_SERVER}")
    (bucket := tmp_path / "bucket").mkdir()
    (folder := tmp_path / "mount").mkdir()
    name = getattr(request, "param", "mountpoint-s3")
    command = [sys.executable, "-m", "testkit.bucket_mount", bucket, folder, name]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as server:
        try:
            wait_until(lambda: os.path.ismount(folder) or server.poll() is not None, seconds=120)
            if not os.path.ismount(folder):
                problem = server.stderr.read().decode()
                assert "not permitted" in problem or "denied" in problem, problem
                pytest.skip("this machine does not allow a mount")
            yield types.SimpleNamespace(folder=folder, bucket=bucket)
        finally:
            server.terminate()
            server.communicate()


@pytest.mark.filterwarnings("error::UserWarning")
def test_mountpoint_gets_the_final_name_and_replaces_no_file(mount):
    ckptio.save({"n": 1}, path := mount.folder / "run" / "a.pt")
    assert torch.load(mount.bucket / "run" / "a.pt") == {"n": 1}
    with pytest.raises(FileExistsError, match="Save to the s3:// URL"):
        ckptio.save(LARGE, path)
    assert torch.load(mount.bucket / "run" / "a.pt") == {"n": 1}
    assert os.listdir(mount.bucket / "run") == ["a.pt"]


def test_an_interrupted_save_on_mountpoint_uploads_nothing(mount, monkeypatch):
    ckptio.save({"n": 1}, mount.folder / "old.pt")
    index_entry = writer._index_entry

    def fail_at_the_end(name, *args):
        if name == b"archive/version":
            raise KeyboardInterrupt
        return index_entry(name, *args)

    monkeypatch.setattr(writer, "_index_entry", fail_at_the_end)
    for state in LARGE, 1:
        with pytest.raises(KeyboardInterrupt):
            ckptio.save(state, mount.folder / "new.pt")
    assert os.listdir(mount.bucket) == ["old.pt"]
    assert torch.load(mount.bucket / "old.pt") == {"n": 1}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("sharded", [False, True])
def test_a_run_on_mountpoint_goes_on_past_the_step_that_a_kill_has_cut_off(
    sharded, mount, monkeypatch
):
    capture = functools.partialmethod(
        Checkpointer.capture, layout=ShardedLayout if sharded else None
    )
    monkeypatch.setattr(Checkpointer, "capture", capture)
    with ckptio.CheckpointManager(mount.folder, keep_last=2) as manager:
        for step in 1, 2, 3:
            manager.save(step, {"w": torch.tensor([step])})
    newest = mount.bucket / os.path.basename(manager.path(3))
    os.truncate(newest / ".metadata" if sharded else newest, 200)
    with ckptio.CheckpointManager(mount.folder, keep_last=2) as manager:
        with pytest.warns(UserWarning, match="Skipping step 3"):
            assert manager.restore(state := {"w": torch.tensor([0])}) == state["w"] == 2
        manager.save(3, state)
    names = [
        name.removeprefix("step-00000").replace(".pt", "") for name in os.listdir(mount.bucket)
    ]
    assert sorted(names) == ["2", "3", "3.stale"]


@pytest.mark.parametrize("mount", ["another-client"], indirect=True)
def test_an_unknown_mount_without_a_rename_is_told_the_way_out(mount):
    with pytest.raises(OSError, match=r"a\.pt was not saved.*refuses the rename.*an open file"):
        ckptio.save({"n": 1}, path := mount.folder / "a.pt")
    assert os.listdir(mount.bucket) == []
    with path.open("wb") as file:
        ckptio.save({"n": 1}, file)
    assert torch.load(path) == {"n": 1}


@pytest.mark.slow
def test_a_bind_mounted_file_is_refused_before_anything_is_written(path, tmp_path):
    if subprocess.run("unshare -rm true", shell=True, capture_output=True).returncode:
        pytest.skip("this machine does not allow a mount")
    ckptio.save("old", real := tmp_path / "real.pt")
    path.touch()
    script = f"""
import os, sys, ckptio
from ckptio._format.zip.writer import Archive
Archive.write_to = None
try:
    ckptio.save("new", {str(path)!r})
except OSError as error:
    print(error)
"""
    shell = 'mount --bind "$1" "$2" && "$3" -c "$4"'
    command = ["unshare", "-rm", "sh", "-c", shell, "sh", real, path, sys.executable, script]
    assert "Mount its folder" in subprocess.check_output(command, text=True)
    assert (torch.load(real), os.listdir(path.parent)) == ("old", [path.name])


def test_modes_that_cannot_be_changed_do_not_stop_a_save(path, monkeypatch):
    def refuse(*args):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    ckptio.save(1, path)
    path.chmod(0o604)
    monkeypatch.setattr(os, "fchmod", refuse)
    ckptio.save(2, path)
    assert torch.load(path) == 2


def readers_of(mount):
    """Save `LARGE` behind the mount, and return the ways to read and check it."""
    with ckptio.CheckpointManager(mount.bucket) as manager:
        manager.save(1, {"w": LARGE})
    path = mount.folder / os.path.basename(manager.path(1))

    def restore():
        ckptio.CheckpointManager(mount.folder).restore(state := {"w": [w * 0 for w in LARGE]})
        assert_identical(state["w"], LARGE)

    return (
        lambda: assert_identical(ckptio.load(path)["w"], LARGE),
        lambda: ckptio.verify(path),
        restore,
    )


def test_a_fuse_mount_is_read_in_order(mount):
    for read in readers_of(mount):
        (log := mount.bucket.with_name("reads.log")).write_text("")
        read()
        # Only the index and the small records lie at the file's two ends.
        offsets = [n for n in map(int, log.read_text().split()) if 1e4 < n < 35.9e6]
        assert len(offsets) > 30
        jumps_back = sum(after < before for before, after in itertools.pairwise(offsets))
        assert jumps_back == (read.__name__ == "restore")  # That checks first, and then reads.


def test_a_stale_file_handle_makes_the_read_start_again(mount):
    for read in readers_of(mount):
        (flag := mount.bucket.with_name("stale")).touch()
        read()
        assert not flag.exists()
