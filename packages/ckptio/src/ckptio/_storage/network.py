"""What all remote transfers share: bounded retries, and messages that show no secret."""

import contextlib
import re
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from ckptio._base.errors import printable

_T = TypeVar("_T")

ATTEMPTS = 4
_FIRST_PAUSE_SECONDS = 0.2
_SECRET_OPTION = re.compile(r"secret|token|passw|key|auth|credential|connection_str|cookie", re.I)
_QUERY_OR_LOGIN = re.compile(r"\?[^\s'\"]+|(?<=://)[^/\s]*@")
_QUERY = re.compile(r"\?[\w-]+=.*")
_LOGIN = re.compile(r"(?<=://)[^/]*@")
_PERMANENT_ERRORS = (FileNotFoundError, PermissionError, IsADirectoryError, FileExistsError)


@dataclass(frozen=True, repr=False)
class Url:
    """A URL and the options for its file system. As a string it shows no login and no query."""

    address: str
    options: Mapping[str, Any]

    def __repr__(self) -> str:
        shown = _LOGIN.sub("", self.address)
        return shown.partition("?")[0] if is_http(shown) else _QUERY.sub("", shown)


def is_http(url: str) -> bool:
    return re.search(r"(^|::)https?://", url, re.IGNORECASE) is not None


class ReplacedError(OSError):
    """A remote file changed between two requests, so what was read of it may be of two versions."""

    def __str__(self) -> str:
        return printable(f"{self.args[0]} was replaced while it was read. Try again.")


def retrying(attempt: Callable[[], _T], on: type[Exception] = ConnectionError) -> _T:
    """Call `attempt` again while it raises `on`, up to `ATTEMPTS` times in all."""
    for number in range(ATTEMPTS - 1):
        with contextlib.suppress(on):
            return attempt()
        time.sleep(_FIRST_PAUSE_SECONDS * 2**number)
    return attempt()


@contextlib.contextmanager
def translating_errors(url: Url, fallback: type[OSError] = ConnectionError) -> Iterator[None]:
    """Raise a client library's error as an `OSError` that names `url` and shows no credentials."""
    try:
        yield
    except (ReplacedError, ImportError, MemoryError):
        raise
    except Exception as error:
        kind: type[Exception] = next(
            (k for k in _PERMANENT_ERRORS if isinstance(error, k)), fallback
        )
        if isinstance(error, (TypeError, ValueError)) and not isinstance(error, OSError):
            kind = ValueError
        reason = _QUERY_OR_LOGIN.sub("", f"{type(error).__name__}: {error}")
        for secret in _secrets(url.options):
            reason = reason.replace(secret, "***")
        # Not chained, as the cause may hold the whole URL.
        raise kind(printable(f"{url}: {reason}")) from None


def _secrets(options: Mapping[str, object]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and len(value) > 3 and _SECRET_OPTION.search(str(name)):
            yield value
