"""Fixtures for the command's tests."""

import pytest

from ckptio._cli import main


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        capsys.readouterr()
        actual, output = main([*map(str, arguments)]), "".join(capsys.readouterr())
        assert actual == status, output
        return output

    return run
