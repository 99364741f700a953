"""Fixtures for ckptio's tests."""

import errno
import os
import threading

import pytest
import torch

import ckptio
from ckptio._base import linux


@pytest.fixture
def path(tmp_path):
    """A checkpoint's path, alone in its folder."""
    (tmp_path / "run").mkdir()
    return tmp_path / "run" / "model.pt"


@pytest.fixture
def state(device):
    return {"weight": torch.randn(40, 30, device=device), "bias": torch.arange(7), "step": 12}


@pytest.fixture(params=["tuned", "portable"])
def system(request, monkeypatch):
    """Run a test as on Linux, and again without the calls that macOS, Windows or NFS lack."""
    if request.param == "portable":
        for name in "O_TMPFILE", "writev", "preadv", "pread", "sched_getaffinity":
            monkeypatch.delattr(os, name, raising=False)
        monkeypatch.setattr("tempfile._O_TMPFILE_WORKS", False)
        monkeypatch.setattr(linux, "libc", None)
    return request.param


class Disk:
    """Holds up or fails the writes of other threads than the test's."""

    def __init__(self):
        self.is_free = threading.Event()
        self.is_free.set()
        self.failures = 0

    def hold(self, seconds=None):
        self.is_free.clear()
        if seconds is not None:
            threading.Timer(seconds, self.is_free.set).start()

    def before_write(self, fd, size):
        if threading.current_thread() is not threading.main_thread():
            assert self.is_free.wait(30), "the test waited for a write that it was holding up"
        if self.failures:
            self.failures -= 1
            raise OSError(errno.ENOSPC, "No space left on device")


@pytest.fixture
def disk(monkeypatch):
    disk = Disk()
    monkeypatch.setattr(linux, "reserve", disk.before_write)
    yield disk
    disk.is_free.set()
    ckptio.release_buffers()


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """Torch's home, so that no test fills the user's own cache."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    return tmp_path / "torch"
