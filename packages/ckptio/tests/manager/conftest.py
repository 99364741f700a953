"""Fixtures for the manager's tests."""

import pytest

from ckptio._run import mirror as mirroring
from testkit.outage import Remote


@pytest.fixture
def folder(path):
    return path.parent


@pytest.fixture
def remote(tmp_path, monkeypatch):
    """A store that can go down. A mirror tries it again after milliseconds."""
    monkeypatch.setattr(mirroring, "FIRST_RETRY_SECONDS", 0.01)
    return Remote(tmp_path / "remote", monkeypatch.setattr)
