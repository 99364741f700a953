"""Pinning, against a stand-in for the CUDA runtime. `test_cuda` asks a real one."""

import contextlib

import pytest
import torch

from ckptio._io.snapshot import BufferPool

GPU = torch.device("cuda:3")


class Runtime:
    """Like CUDA's, it keeps an error until a kernel launch has reported it."""

    def __init__(self):
        self.status = self.last_error = self.device = 0
        self.calls = []

    def cudaHostRegister(self, address, size, flags):  # noqa: N802
        self.calls.append(("register", self.device, flags))
        self.last_error = self.status
        return self.status

    def cudaHostUnregister(self, address):  # noqa: N802
        self.calls.append(("unregister", self.device))

    def cudaGetErrorString(self, status):  # noqa: N802
        return "invalid argument"

    @contextlib.contextmanager
    def guard(self, device):
        self.device = device.index
        yield
        self.device = 0

    def launch(self, *size, device):
        error, self.last_error = self.last_error, 0
        if error:
            raise RuntimeError("CUDA error: invalid argument")


@pytest.fixture
def runtime(monkeypatch):
    runtime = Runtime()
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "device", runtime.guard)
    monkeypatch.setattr(torch, "ones", runtime.launch)
    return runtime


def test_memory_is_pinned_for_all_gpus_and_only_the_jobs_own_is_used(runtime):
    BufferPool().take(100_000, [GPU])
    assert runtime.calls == [("register", 3, 1), ("unregister", 3)]


def test_a_refusal_is_cleared_and_warned_of_once(runtime):
    runtime.status, pool = 1, BufferPool()
    with pytest.warns(UserWarning, match="refused to pin.*invalid argument") as caught:
        [pool.give_back(pool.take(100_000, [GPU])) for _ in range(3)]
    del pool
    assert (len(caught), runtime.last_error, runtime.calls) == (1, 0, [("register", 3, 1)])
