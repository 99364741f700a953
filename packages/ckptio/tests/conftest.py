"""Fixtures for ckptio's tests."""

import os

import pytest
import torch

import ckptio
from ckptio._base import linux
from testkit.disk import Disk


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


@pytest.fixture
def disk(monkeypatch):
    """Holds up or fails the saves to local paths."""
    yield (disk := Disk(monkeypatch.setattr))
    disk.is_free.set()
    ckptio.release_buffers()


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """Torch's home, so that no test fills the user's own cache."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    return tmp_path / "torch"
