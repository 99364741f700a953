"""Fixtures for the tests under Lightning, accelerate and the Trainer."""

import gc
import multiprocessing

import pytest


@pytest.fixture(autouse=True)
def _end_leftover_workers(monkeypatch):
    """If the collector frees an iterator, its queues close first, and torch waits 5 s a worker."""
    monkeypatch.setattr("torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL", 0.2)
    before = set(multiprocessing.active_children())
    yield
    if set(multiprocessing.active_children()) - before:
        gc.collect()
