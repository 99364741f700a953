"""Environments to check and to install into, and modules for tests that stay in this process."""

import importlib
import os
import shutil
import sys
import sysconfig

import pytest

from testkit.wheels import Environment, copy_packages, write_files

PRELUDE = """
import os, shutil, sys, warnings
from depcheck import *

def facts(requirement, **options):
    status = check(requirement, **options)
    assert bool(status) == (status.reason is None) == is_available(requirement, **options)
    return status.reason, status.version

def failure(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except Exception as error:
        import traceback
        return type(error).__name__, "".join(traceback.format_exception(error))
    raise AssertionError("It did not raise.")
"""


class Sandbox(Environment):
    def ask(self, code):
        """Evaluate `code` with depcheck's names, `facts` and `failure` at hand."""
        return self.evaluate(PRELUDE, code)

    def facts(self, *requirements, **options):
        """Return the reason and the version for each requirement."""
        return self.ask(f"[facts(each, **{options!r}) for each in {requirements!r}]")

    def add_folder(self, folder, files):
        """Write files into a folder that comes after site-packages on `sys.path`."""
        (self.site / f"{folder.name}.pth").write_text(f"{write_files(folder, files)}\n")
        return folder


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    names = ["depcheck", "filelock", "packaging", "webencodings"]
    names += ["tomli"] if sys.version_info < (3, 11) else []
    return copy_packages(tmp_path_factory.mktemp("library"), *names)


@pytest.fixture(scope="session")
def pip(tmp_path_factory):
    pytest.importorskip("pip")
    return copy_packages(tmp_path_factory.mktemp("pip"), "pip")


@pytest.fixture
def env(tmp_path, library, pip):
    """An environment with depcheck and pip, in a folder whose name needs quoting."""
    return Sandbox(tmp_path / "my files", library, pip)


@pytest.fixture
def env_without_pip(tmp_path, library):
    return Sandbox(tmp_path / "no pip", library)


@pytest.fixture
def uv_env(env_without_pip):
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    if not shutil.which("uv", path=path):
        pytest.importorskip("uv")  # Either the program or the package that ships it will do.
    return env_without_pip


@pytest.fixture(params=["env", "uv_env"], ids=["pip", "uv"])
def either_env(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def modules(tmp_path, monkeypatch):
    """A function that writes modules for this process to import. They are forgotten afterwards."""
    monkeypatch.syspath_prepend(folder := tmp_path / "modules")
    tops = set()

    def write(files):
        write_files(folder, files)
        tops.update(name.partition("/")[0].removesuffix(".py") for name in files)
        importlib.invalidate_caches()

    yield write
    for name in list(sys.modules):
        if name.partition(".")[0] in tops:
            del sys.modules[name]
