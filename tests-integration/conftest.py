"""Fixtures for the tests of the packages together."""

import shutil
import subprocess

import pytest

from testkit.manual import ROOT


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """A git repository outside the checkout, whose one commit has the packages as they are now."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "packages", folder / "packages")
    shutil.copy(ROOT / ".gitignore", folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for step in ["init", "-q"], ["add", "."], ["commit", "-qm", "All", "--no-gpg-sign"]:
        subprocess.check_call([*git, *step], cwd=folder)
    return folder
