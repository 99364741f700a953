"""Build the pip, uv or conda command that a user should run to fix a requirement."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import sys
from importlib.machinery import PathFinder
from typing import TYPE_CHECKING, Literal

from depcheck._files import read_lines
from depcheck._locate import is_program_folder, search_path
from depcheck._names import normalize
from depcheck._text import redact

if TYPE_CHECKING:
    from depcheck._metadata import Distribution

Action = Literal["install", "upgrade", "reinstall"]

_CONDA_NAMES = {
    "opencv-python": "opencv",
    "opencv-python-headless": "opencv",
    "ray": "ray-core",
    "tables": "pytables",
    "torch": "pytorch",
}
_OPTIONS = {
    "install": [],
    "upgrade": ["--upgrade"],
    "reinstall": ["--force-reinstall", "--no-deps"],
}


def command_to(
    action: Action, requirement: str, present: Distribution | None, *, conda: bool = True
) -> str | None:
    """Return the shell command for this environment; `present` is what is installed now."""
    if present and action != "install" and not present.is_from_an_index:
        # On the index, its name may be an unrelated project. An editable has its own folder.
        project = present.project_folder() if action == "reinstall" else None
        return _pip_command([*_OPTIONS[action], "--editable", project]) if project else None
    if conda and (words := _conda_command(action, requirement, present)):
        return _join(words)
    return _pip_command([*_OPTIONS[action], redact(requirement)])


def command_for_file(action: Action, path: os.PathLike[str]) -> str:
    """Return the shell command that installs a requirements file."""
    return _pip_command([*_OPTIONS[action], "-r", os.fspath(path)])


def _pip_command(arguments: list[str]) -> str:
    if _is_made_by_uv() or (not has_pip() and shutil.which("uv")):
        return _join(["uv", "pip", "install", "--python", sys.executable, *arguments])
    command = _join([sys.executable, "-m", "pip", "install", *arguments])
    return command if has_pip() else f"{_join([sys.executable, '-m', 'ensurepip'])} && {command}"


def has_pip() -> bool:
    # Bypass `sys.meta_path`: setuptools' distutils hook disables itself when it is asked for pip.
    folders = [folder for folder in search_path() if not is_program_folder(folder)]
    spec = PathFinder.find_spec("pip", folders)
    return spec is not None and spec.has_location


def _is_made_by_uv() -> bool:
    settings = read_lines(os.path.join(sys.prefix, "pyvenv.cfg"))
    return any(line.partition("=")[0].strip().lower() == "uv" for line in settings)


def _conda_command(action: Action, requirement: str, present: Distribution | None) -> list[str]:
    # conda has no extras, URLs or local versions, and should not replace what pip installed.
    plain = re.fullmatch(r"([\w.-]+)((?:[<>=!~]=?[\w.*]+,?)*)", requirement)
    is_conda = os.path.isdir(os.path.join(sys.prefix, "conda-meta"))
    if not (plain and is_conda) or (present and present.installer in ("pip", "uv")):
        return []
    verb = "update" if action == "upgrade" and not plain[2] else "install"
    force = ["--force-reinstall"] if action == "reinstall" else []
    spec = _CONDA_NAMES.get(normalize(plain[1]), plain[1].lower()) + plain[2]
    return ["conda", verb, "--prefix", sys.prefix, "--channel", "conda-forge", *force, spec]


def _join(words: list[str]) -> str:
    if sys.platform != "win32":
        return shlex.join(words)
    # `subprocess.list2cmdline` leaves ">" unquoted, and cmd would read it as a redirection.
    return " ".join(
        word if re.fullmatch(r"[\w.:\\/-]+", word) else '"{}"'.format(word.replace('"', "'"))
        for word in words
    )
