"""Parse the command line, run the checks, and print them."""

import argparse
import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from depcheck import __version__, check
from depcheck._cli._declared import Finding
from depcheck._cli._output import (
    findings_as_json,
    findings_as_text,
    project_as_json,
    project_as_text,
)
from depcheck._cli._project import Project
from depcheck._cli._requirements_file import check_files
from depcheck._names import FOR_FILES
from depcheck._owners import installed
from depcheck._report import report
from depcheck._text import printable, redact


def main(arguments: Sequence[str] | None = None) -> int:
    """Check the requirements. Exit with 0 if all are met, 1 if not, and 2 if one is malformed."""
    parser = _parser()
    options = parser.parse_args(arguments)
    has_report = options.report is not None
    if sum(map(bool, [options.requirements or options.files, options.project, has_report])) != 1:
        parser.error("Give requirements or -r FILE, or else one of --project and --report.")
    if has_report and (options.json or options.deep):
        parser.error("--report takes neither --json nor --deep.")
    try:
        with contextlib.redirect_stdout(sys.stderr):  # An import may print.
            text, holds = _run(options)
    except ValueError as error:
        parser.exit(2, f"depcheck: error: {printable(redact(str(error)))}\n")
    _print(text)
    return 0 if holds else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="depcheck",
        description="Show which requirements this environment satisfies, and how to fix the rest.",
        epilog="Exit status: 0 if all are satisfied, 1 if one is not, 2 if one is malformed.",
    )
    add = parser.add_argument
    add("requirements", nargs="*", metavar="REQUIREMENT", help="such as yaml or 'ray[tune]>=2.43'")
    add(
        "-r",
        "--requirement",
        dest="files",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help="check a requirements file; may be repeated",
    )
    add("--project", type=Path, metavar="DIR", help="check a pyproject.toml, its extras and groups")
    add("--report", metavar="DISTRIBUTION", help="print the versions for a bug report")
    add("--deep", action="store_true", help="also import each package")
    add("--json", action="store_true", help="print JSON")
    add("--version", action="version", version=f"depcheck {__version__}")
    return parser


def _run(options: argparse.Namespace) -> tuple[str, bool]:
    """Return the output, and whether the requirements are satisfied."""
    if options.report is not None:
        return report(options.report), bool(installed(options.report) or check(options.report))
    if options.project:
        project = Project(options.project, deep=options.deep)
        findings = project.dependencies
        text = project_as_json(project) if options.json else project_as_text(project)
    else:
        findings = [_check_argument(each, options.deep) for each in options.requirements]
        findings += check_files(options.files, deep=options.deep)
        text = findings_as_json(findings) if options.json else findings_as_text(findings)
    return text, not any(each.fails for each in findings)


def _check_argument(requirement: str, deep: bool) -> Finding:
    try:
        status = check(requirement, deep=deep)
    except ValueError as error:
        if os.path.exists(requirement) or requirement.endswith((".txt", ".toml")):
            raise ValueError(f"{requirement!r} is not a requirement. {FOR_FILES}.") from error
        raise
    return Finding("", status.requirement, status, fix=status.fix)


def _print(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding) + "\n")
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has gone, as with `| head`. Redirect stdout, or the flush at exit fails too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
