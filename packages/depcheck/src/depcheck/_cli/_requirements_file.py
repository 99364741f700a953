"""Check a requirements file in pip's format. Nothing is installed or fetched."""

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from depcheck._cli._declared import Finding, examine, parse, read
from depcheck._commands import command_for_file
from depcheck._text import redact, redact_paths

# They say where to install from and how, which does not change what is required.
_INSTALLER_OPTIONS = re.compile(
    r"-[if]|--(all-releases|extra-index-url|find-links|hash|index-url|no-binary|no-index"
    r"|only-binary|only-final|pre|prefer-binary|require-hashes|trusted-host|use-feature)"
)
_OPTION = re.compile(r"(--[a-z][a-z-]*|-[cefir])[\s=]*(.*)")
_LOCATION = re.compile(
    r"[.~/\\]|file:|[\w.+-]+:?[/\\]|[\w.+-]+\.(whl|zip|tgz|tar(\.\w+)?)(?![\w.-])", re.IGNORECASE
)


def check_files(paths: list[Path], *, deep: bool) -> list[Finding]:
    """Return a finding for each line that requires something. A bad line raises `ValueError`."""
    seen: set[str] = set()
    return [_with_fix_from(path, finding) for path in paths for finding in _check(path, seen, deep)]


def _with_fix_from(path: Path, finding: Finding) -> Finding:
    """Install from the file. It may name a private index, and a name there may not be public."""
    problem = None if finding.status is None else finding.status._problem
    if not (problem and problem.remedy):
        return finding
    is_broken = problem.remedy[0] == "reinstall"  # An upgrade would move all that the file names.
    return finding._replace(fix=command_for_file("reinstall" if is_broken else "install", path))


def _check(path: Path, seen: set[str], deep: bool, included_at: str = "") -> Iterator[Finding]:
    real = os.path.realpath(path)
    if real in seen:
        return
    seen.add(real)
    if path.suffix == ".toml":
        raise ValueError(f"{path} is no requirements file. For a pyproject.toml, use --project.")
    try:
        text = read(path)
    except ValueError as error:
        raise ValueError(f"{included_at}: {error}".removeprefix(": ")) from error
    for number, line in _logical_lines(text):
        place = f"{path}:{number}"
        match = _OPTION.fullmatch(line)
        option, value = match.groups() if match else ("", line)
        if _INSTALLER_OPTIONS.fullmatch(option):
            continue
        try:
            if option in ("-r", "--requirement") and "://" not in value and "${" not in value:
                yield from _check(path.parent / _unquote(place, value), seen, deep, place)
            else:
                yield examine(place, parse(place, _requirement(option, value)), deep=deep)
        except _UncheckableError as reason:
            yield Finding(place, redact_paths(redact(line), []), None, str(reason))


class _UncheckableError(Exception):
    """A line that pip may accept, but that says nothing which could be checked here."""


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Join continued lines and drop comments. Yield each line with the number of its start."""
    start = 0
    joined = ""
    for number, line in enumerate([*re.split(r"\r\n?|\n", text), ""], 1):
        start = start or number
        code = re.sub(r"(^|\s)#.*", "", line).rstrip()
        joined += code.removesuffix("\\")
        if not code.endswith("\\"):
            if joined.strip():
                yield start, joined.strip()
            start = 0
            joined = ""


def _requirement(option: str, value: str) -> str:
    """Return the PEP 508 requirement that a line amounts to."""
    if option in ("-r", "--requirement"):
        raise _UncheckableError("depcheck reads only local files, and expands no variable")
    if option in ("-c", "--constraint"):
        raise _UncheckableError("a constraints file requires nothing")
    if option not in ("", "-e", "--editable"):
        raise _UncheckableError(f"depcheck does not know the option {option}")
    value = re.split(r"\s(?=--[a-z]|-C)", value, maxsplit=1)[0].strip()  # Such as `--hash`.
    is_named_url = re.match(r"[\w.-]+\s*(\[[^\]]*\])?\s*@\s*[\w+]+:", value)
    if not is_named_url and (option or _LOCATION.match(value)):
        location, semicolon, marker = value.partition(";")
        return _distribution_at(location.strip()) + semicolon + marker
    if "${" in value and not is_named_url:
        raise _UncheckableError("depcheck expands no variable")
    return value


def _distribution_at(location: str) -> str:
    if egg := re.search(r"[#&]egg=([^&\s]+)", location):
        return re.sub(r"-\d+\.\d.*", "", egg[1])  # Older tools add a version.
    if wheel := re.search(r"([^/\\]+\.whl)(\[.*\])?([?#].*)?$", location):
        try:
            name, version, *_ = parse_wheel_filename(wheel[1].replace("%2B", "+"))
        except InvalidWheelFilename:
            raise _UncheckableError("its file is not named as a wheel is") from None
        return f"{name}{wheel[2] or ''}=={version}"
    raise _UncheckableError("it names no distribution")


def _unquote(place: str, value: str) -> str:
    try:
        (name,) = shlex.split(value.replace("\\", "/"))
    except ValueError:
        raise ValueError(f"{place}: -r takes one file. Quote a name that has spaces.") from None
    return name
