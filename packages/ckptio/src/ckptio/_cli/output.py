"""Print text that comes from files, safely in any terminal."""

import sys
from collections.abc import Mapping
from typing import Any

from ckptio._base.errors import printable

# The exit statuses.
FINE = 0
FOUND = 1
TROUBLE = 2
EXPECTED_ERRORS = (OSError, ValueError, KeyError, RuntimeError, ImportError)


def size_text(nbytes: int) -> str:
    for power, unit in (12, "TB"), (9, "GB"), (6, "MB"), (3, "kB"):
        if nbytes >= 10**power:
            return f"{nbytes / 10**power:.1f} {unit}"
    return f"{nbytes} B"


def say(line: str, to: Any = None) -> None:
    stream = to or sys.stdout
    encoding = stream.encoding or "utf-8"
    stream.write(printable(line).encode(encoding, "backslashreplace").decode(encoding) + "\n")


def metrics_text(metrics: Mapping[str, float]) -> str:
    return " ".join(f"{name}={value:.6g}" for name, value in metrics.items())
