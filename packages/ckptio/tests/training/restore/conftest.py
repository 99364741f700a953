"""Each restore test runs through the manager and through `ckptio.distributed`."""

import itertools
import warnings

import pytest

import ckptio
import ckptio.distributed
from ckptio._state import deferred


class ByManager:
    """One process's view of a run. `restart` begins the next process."""

    def __init__(self, folder):
        self.folder, self._steps = folder, itertools.count(1)
        self.restart()

    def restart(self):
        self._manager = ckptio.CheckpointManager(self.folder)

    def begin(self, state):
        """Start a first run as a script does."""
        assert self._manager.restore(state) is None

    def save(self, state):
        try:
            self._manager.save(next(self._steps), state)
        finally:
            self._manager.wait()

    def restore(self, state, **options):
        self.restart()
        self._manager.restore(state, **options)
        return state


class ByFunctions:
    def __init__(self, folder):
        self.folder = folder

    def begin(self, state):
        """A first run has nothing to restore, so its first call is a save."""

    def save(self, state):
        ckptio.distributed.save(state, self.folder)

    def restore(self, state, **options):
        ckptio.distributed.restore(state, self.folder, **options)
        return state


@pytest.fixture(params=["manager", "deferred", "distributed, deferred", "distributed"])
def run(request, path, monkeypatch):
    """Saves and restores. Any warning from ckptio that a test does not expect fails it."""
    if "deferred" in request.param:  # Treat every tensor as a large one.
        monkeypatch.setattr(deferred, "READ_AT_ONCE_BYTES", 0)
        monkeypatch.setattr(deferred, "LEAST_DEFERRED_BYTES", 1)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", category=UserWarning, module=".*conftest")
        yield (ByFunctions if "distributed" in request.param else ByManager)(path)
