"""Fixtures for tunecb's tests."""

import importlib
import tempfile

import pytest

from testkit.cluster import StubTrial


@pytest.fixture(params=["lightning.pytorch", "pytorch_lightning"])
def lib(request):
    return importlib.import_module(request.param)


@pytest.fixture
def trial(tmp_path):
    return StubTrial(tmp_path / "storage")


@pytest.fixture
def temp(tmp_path, monkeypatch):
    """The folder in which this process makes its temp folders."""
    (folder := tmp_path / "temp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder
