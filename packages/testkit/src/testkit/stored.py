"""The files that each release stored, which every later one must open."""

import os
from pathlib import Path
from types import ModuleType

import pytest

from testkit.manual import ROOT

STORED = ROOT / "tests-integration" / "stored"


def releases(package: str) -> pytest.MarkDecorator:
    """Run a test once for each release, with that release's folder as the argument `stored`."""
    if not (folders := sorted(STORED.glob(f"{package}-*"))) and "PYTEST_VERSION" in os.environ:
        raise FileNotFoundError(f"{STORED} has no files of {package}.")
    return pytest.mark.parametrize("stored", folders, ids=lambda folder: folder.name)


def new_folder(package: ModuleType) -> Path:
    """Create the folder for this release's files; those of a release are never written again."""
    (folder := STORED / f"{package.__name__}-{package.__version__}").mkdir()
    return Path(os.path.relpath(folder))  # Some formats record their path.
