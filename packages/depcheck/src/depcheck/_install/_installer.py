"""Run pip or uv in a subprocess."""

import logging
import os
import shutil
import subprocess
import sys
import sysconfig

from depcheck._commands import has_pip
from depcheck._files import read_text
from depcheck._text import printable, redact, redact_paths

_log = logging.getLogger("depcheck")
# `python -m pip` would run a pip.py in the working folder.
_RUN_PIP = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "import runpy; runpy.run_module('pip', run_name='__main__', alter_sys=True)"
)
_MAX_LINES = 40


def run_installer(verb: str, what: str, *options: str, index_url: str | None = None) -> None:
    """Run `pip VERB OPTIONS WHAT`, and raise with the installer's reason if it fails."""
    settings = {"PYTHONIOENCODING": "utf-8", "NO_COLOR": "1"}
    if index_url:  # It may contain a password, and other users can read a command line.
        settings |= dict.fromkeys(["PIP_INDEX_URL", "UV_DEFAULT_INDEX", "UV_INDEX_URL"], index_url)
    if "--target" in options:
        settings["PIP_USER"] = "0"
    done = subprocess.run(
        [*_command(verb), *options, "--", what],
        env=os.environ | settings,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    )
    configured = [value for name, value in os.environ.items() if _is_index_setting(name)]
    urls = " ".join([what, index_url or "", *configured]).split()
    output = _masked(done.stdout, urls)
    lines = [printable(line.expandtabs()) for line in output.splitlines() if line.strip()]
    _log.debug("Installer output:\n%s", "\n".join(lines))
    if done.returncode:
        reason = "\n".join(lines[-_MAX_LINES:]) or f"It ended with status {done.returncode}."
        raise RuntimeError(f"Could not {verb} {_masked(what, urls)}:\n{reason}")


def refuse_if_externally_managed(verb: str, what: str) -> None:
    """Raise if the system's package manager owns this Python's packages (PEP 668)."""
    marker = os.path.join(sysconfig.get_path("stdlib"), "EXTERNALLY-MANAGED")
    if sys.prefix != sys.base_prefix or not os.path.isfile(marker):
        return
    advice = read_text(marker).partition("Error")[2].lstrip(" =:").partition("\nError")[0]
    raise RuntimeError(
        f"Will not {verb} {_masked(what, [what])}: {sys.executable} is externally managed "
        "(PEP 668), and changing its packages could break the system. Use a virtual environment, "
        f"or pass target= to use a folder.\n{advice}".strip()
    )


def _masked(text: str, urls: list[str]) -> str:
    for url in urls:
        text = redact(text, url)
    return redact_paths(text, urls)


def _is_index_setting(name: str) -> bool:
    return name.startswith(("PIP_", "UV_")) and ("INDEX" in name or "FIND_LINKS" in name)


def _command(verb: str) -> list[str]:
    if getattr(sys, "frozen", False) or not sys.executable:
        raise RuntimeError(f"This program has no Python interpreter with which to {verb} packages.")
    if has_pip():
        quiet = ["--no-input", "--disable-pip-version-check", *["--yes"] * (verb == "uninstall")]
        return [sys.executable, "-c", _RUN_PIP, verb, *quiet]
    if uv := shutil.which("uv", path=sysconfig.get_path("scripts")) or shutil.which("uv"):
        return [uv, "pip", verb, "--python", sys.executable]
    raise RuntimeError(
        f"{sys.executable} has no pip, and uv is not on the PATH. Install uv, or run that Python "
        "with `-m ensurepip`."
    )
