"""The files that each release stored, which every later one must open."""

import io
import os
import pickle
from pathlib import Path
from types import ModuleType

import pytest

from testkit.manual import PUBLISHED, ROOT

STORED = ROOT / "tests-integration" / "stored"


def releases(package: str) -> pytest.MarkDecorator:
    """Run a test once for each release, with that release's folder as the argument `stored`."""
    folders = sorted(STORED.glob(f"{package}-*"))
    if not folders and "PYTEST_VERSION" in os.environ:
        raise FileNotFoundError(f"{STORED} has no files of {package}.")
    return pytest.mark.parametrize("stored", folders, ids=lambda folder: folder.name)


def new_folder(package: ModuleType) -> Path:
    """Create the folder for this release's files; those of a release are never written again."""
    folder = STORED / f"{package.__name__}-{package.__version__}"
    folder.mkdir()
    return Path(os.path.relpath(folder))  # Some formats record their path.


def private_names_in(pickled: bytes) -> set[str]:
    """Return the names in a pickle that lead through a private module or class of ours."""
    names = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> object:
            if module.partition(".")[0] in PUBLISHED and "._" in f"{module}.{name}":
                names.add(f"{module}.{name}")
            return super().find_class(module, name)

    Recorder(io.BytesIO(pickled)).load()
    return names
