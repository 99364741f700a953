"""The `depcheck` command."""

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Iterator, Sequence

from depcheck import Status, __version__, check
from depcheck._text import printable


def main(arguments: Sequence[str] | None = None) -> int:
    """Check the requirements. Exit with 0 if all are met, 1 if not, and 2 if one is malformed."""
    parser = _parser()
    options = parser.parse_args(arguments)
    try:
        with contextlib.redirect_stdout(sys.stderr):  # An import may print.
            statuses = [check(each, deep=options.deep) for each in options.requirements]
    except ValueError as error:
        parser.error(str(error))
    if options.json:
        _print(json.dumps([_as_json(each) for each in statuses], indent=2))
    else:
        _print("\n".join(_report(statuses)))
    return 0 if all(statuses) else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="depcheck",
        description="Show which requirements this environment satisfies, and how to fix the rest.",
        epilog="Exit status: 0 if all are satisfied, 1 if one is not, 2 if one is malformed.",
    )
    parser.add_argument(
        "requirements", nargs="+", metavar="REQUIREMENT", help="such as yaml or 'ray[tune]>=2.43'"
    )
    parser.add_argument("--deep", action="store_true", help="also import each package")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--version", action="version", version=f"depcheck {__version__}")
    return parser


def _report(statuses: list[Status]) -> Iterator[str]:
    rows = [("REQUIREMENT", "VERSION", "STATUS"), *_rows(statuses, "")]
    first, second = (max(len(row[column]) for row in rows) for column in (0, 1))
    for requirement, version, state in rows:
        yield f"{requirement:<{first}}  {version:<{second}}  {state}"
    yield from (f"\n{each}" for each in statuses if not each)


def _rows(statuses: Sequence[Status], indent: str) -> Iterator[tuple[str, str, str]]:
    for each in statuses:
        state = each.reason or ("ok" if each._subject else "not needed")
        yield printable(indent + each.requirement), printable(each.version or "-"), state
        yield from _rows(each.requirements, f"{indent}  ")


def _as_json(status: Status) -> dict[str, object]:
    return {
        "requirement": status.requirement,
        "holds": bool(status),
        "version": status.version,
        "reason": status.reason,
        "message": str(status),
        "fix": status.fix,
        "requirements": [_as_json(each) for each in status.requirements],
    }


def _print(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding) + "\n")
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has gone, as with `| head`. Redirect stdout, or the flush at exit fails too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
