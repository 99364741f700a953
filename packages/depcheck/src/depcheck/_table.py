"""Lay statuses out as a table of plain text."""

from collections.abc import Iterator, Sequence

from depcheck._status import Status
from depcheck._text import printable


def table(rows: Sequence[Sequence[str]]) -> str:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def rows_of(status: Status, indent: str = "") -> Iterator[tuple[str, str, str]]:
    """Yield the requirement, the version and the outcome, and then those of what its extras add."""
    outcome = status.reason or ("ok" if status._subject else "not needed")
    yield indent + status.requirement, status.version or "-", outcome
    for each in status.requirements:
        yield from rows_of(each, f"{indent}  ")
