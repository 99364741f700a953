"""Read the files in which people declare requirements, and check what a line declares."""

from pathlib import Path
from typing import NamedTuple

from depcheck._check import check_distribution
from depcheck._files import decode
from depcheck._names import is_distribution_name
from depcheck._requirement import Requirement
from depcheck._status import Status
from depcheck._text import redact

_MAX_BYTES = 16 << 20


class Finding(NamedTuple):
    """The outcome for one requirement, and the `place` that declares it.

    Without a `status` it can't be checked, and `why_not` gives the reason.
    """

    place: str
    text: str
    status: Status | None
    why_not: str = ""
    fix: str | None = None

    @property
    def fails(self) -> bool:
        return self.status is not None and not self.status


def read(path: Path) -> str:
    """Return a file's text, or raise `ValueError` with the reason."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(f"Can't read {path}: {error.strerror}.") from error
    if len(data) > _MAX_BYTES:
        raise ValueError(
            f"{path} is over {_MAX_BYTES >> 20} MiB, so it is no list of requirements."
        )
    return decode(data)


def parse(place: str, text: str) -> Requirement:
    """Parse a requirement whose name is a distribution's. An error names the place."""
    try:
        wanted = Requirement(text)
        wanted.applies()  # A marker may parse and still mean nothing.
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
    if not is_distribution_name(wanted.name):
        raise ValueError(f"{place}: {wanted.name!r} is not the name of a distribution.")
    return wanted


def examine(place: str, wanted: Requirement, *, deep: bool) -> Finding:
    is_needed = wanted.applies()
    if wanted.marker:
        wanted.text = redact(wanted.named(wanted.name))  # A marker can be wider than the terminal.
    status = check_distribution(wanted, deep=deep) if is_needed else Status(wanted.text, None)
    return Finding(place, wanted.text, status, fix=status.fix)
