"""What all remote transfers share: bounded retries, and messages that show no secret."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from ckptio._base.errors import printable
from ckptio._storage.secrets import masked, public_url

_T = TypeVar("_T")

PAUSE_SECONDS = (0.2, 0.4, 0.8)
_PERMANENT_ERRORS = (FileNotFoundError, PermissionError, IsADirectoryError, FileExistsError)
STATUS_ERRORS = {401: PermissionError, 403: PermissionError, 404: FileNotFoundError}


@dataclass(frozen=True, repr=False)
class Url:
    """A URL and the options for its file system. As a string it shows no login and no query."""

    address: str
    options: Mapping[str, Any]

    def __repr__(self) -> str:
        return public_url(self.address)


class ReplacedError(OSError):
    """A remote file changed while it was read, so what was read may be of two versions."""

    def __str__(self) -> str:
        return printable(f"{self.args[0]} was replaced while it was read. Try again.")


class StalledError(TimeoutError):
    """A server has stopped answering. Waiting that out again would break the bound on a stall."""


def retrying(attempt: Callable[[], _T], on: type[Exception] = ConnectionError) -> _T:
    """Call `attempt` again while it raises `on`, once after each pause."""
    for pause in PAUSE_SECONDS:
        with contextlib.suppress(on):
            return attempt()
        time.sleep(pause)
    return attempt()


@contextlib.contextmanager
def translating_errors(url: Url, fallback: type[OSError] = ConnectionError) -> Iterator[None]:
    """Raise a client library's error as an `OSError` that names `url` and shows no credentials."""
    try:
        yield
    except (ReplacedError, ImportError, MemoryError):
        raise
    except Exception as error:
        kind = _kind_of(error) or fallback
        label = "" if kind is StalledError else f"{type(error).__name__}: "
        reason = masked(f"{label}{error}", url.address, url.options)
        # Not chained, as the cause may hold the whole URL.
        raise kind(printable(f"{url}: {reason}")) from None


def _kind_of(error: Exception) -> type[Exception] | None:
    if kind := next((k for k in (*_PERMANENT_ERRORS, StalledError) if isinstance(error, k)), None):
        return kind
    # Azure's errors have a `status_code`, and gcsfs's a `code` or only a text.
    status = getattr(error, "status_code", None) or getattr(error, "code", None)
    if isinstance(status, int) or str(error).startswith("Forbidden"):
        return STATUS_ERRORS.get(status or 403)
    is_misuse = isinstance(error, (TypeError, ValueError)) and not isinstance(error, OSError)
    return ValueError if is_misuse else None
