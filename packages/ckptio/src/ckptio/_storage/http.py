"""GET requests, on the session of fsspec's HTTP file system.

fsspec's own reads would re-encode a signed query, report every fault as a missing file, and mix
the ranges of two versions.
"""

import contextlib
import email.utils
import functools
import re
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import Any

from ckptio._storage import ranged, stalls
from ckptio._storage.network import STATUS_ERRORS, ReplacedError, Url, translating_errors
from ckptio._storage.source import Source

_CONNECTIONS = 32
_READ_BYTES = 1 << 20
_ERRORS: dict[int, type[OSError]] = {
    **STATUS_ERRORS,
    410: FileNotFoundError,
    **dict.fromkeys([408, 429, 500, 502, 503, 504], ConnectionError),  # Transient, so retried.
}


class Reply:
    """A server's answer whose body has not been read yet.

    Attributes:
        status: The HTTP status.
        size: The size of the whole file, if the server tells.
        version: The header that tells this version of the file from others, or nothing.
    """

    def __init__(self, url: Url, loop: Any, response: Any, patience: float) -> None:
        self._url = url
        self._loop = loop
        self._response = response
        self._patience = patience
        self.status: int = response.status
        headers = response.headers
        length = headers.get("Content-Length", "") if "Content-Encoding" not in headers else ""
        if self.status == 206:
            length = headers.get("Content-Range", "").rpartition("/")[2]
        self.size = int(length) if length.isdecimal() else None
        validator = "ETag" if "ETag" in headers else "Last-Modified"
        self.version = {validator: headers[validator]} if validator in headers else {}
        # A date counts whole seconds, so a file written this second may yet change unnoticed.
        self.is_settled = "ETag" in headers or _is_before(
            headers.get("Last-Modified"), headers.get("Date")
        )

    def body(self) -> Iterator[bytes]:
        while data := stalls.run_on(self._loop, self.read):
            yield data

    async def read(self) -> bytes:
        """Return the next piece of the body, or nothing at its end."""
        request = functools.partial(self._response.content.read, _READ_BYTES)
        with translating_errors(self._url):
            data: bytes = await stalls.Watchdog(self._loop, self._patience).watch(request)
        return data

    def release(self) -> None:
        """Give the connection back. Call it on the event loop."""
        self._response.release()


class Client:
    """Requests for one URL."""

    def __init__(self, url: Url) -> None:
        try:
            import aiohttp
            import yarl
            from fsspec.implementations.http import HTTPFileSystem
        except ImportError as error:
            advice = "Install the `http` extra of ckptio, or run `pip install 'fsspec[http]'`."
            raise ImportError(f"Loading {url} needs aiohttp. {advice}") from error
        client = {"trust_env": True, "requote_redirect_url": False}
        options = {**url.options, "client_kwargs": client | url.options.get("client_kwargs", {})}
        self._url = url
        self._filesystem = HTTPFileSystem(**options)
        # Escape only what can't be sent as it is: a signature covers the exact spelling.
        with translating_errors(url):
            self._address = yarl.URL(_quoted(url.address), encoded=True)
        # aiohttp's default gives a whole download five minutes.
        has_timeout = "timeout" in options or "timeout" in options["client_kwargs"]
        self._defaults = {} if has_timeout else {"timeout": aiohttp.ClientTimeout()}
        self._patience = stalls.STALL_SECONDS * (stalls.SLOW_FACTOR if has_timeout else 1)

    @contextlib.contextmanager
    def get(self, headers: Mapping[str, str]) -> Iterator[Reply]:
        loop = self._filesystem.loop
        reply = stalls.run_on(loop, lambda: self._request(headers))
        try:
            yield reply
        finally:
            loop.call_soon_threadsafe(reply.release)

    def ranges(self, first: Reply, size: int) -> contextlib.AbstractContextManager[Source]:
        """Provide the version that `first` came from, to be read by ranges."""
        fetch = functools.partial(self._fetch, first)
        return ranged.on_loop(str(self._url), size, fetch, self._filesystem.loop, _CONNECTIONS)

    async def _fetch(self, first: Reply, start: int, end: int) -> bytes:
        reply = await self._request({"Range": f"bytes={start}-{end - 1}"})
        try:
            if (reply.status, reply.size, reply.version) != (206, first.size, first.version):
                raise ReplacedError(str(self._url))
            pieces = []
            while data := await reply.read():
                pieces.append(data)
            return b"".join(pieces)
        finally:
            reply.release()

    async def _request(self, headers: Mapping[str, str]) -> Reply:
        loop = self._filesystem.loop
        with translating_errors(self._url):
            watchdog = stalls.Watchdog(loop, self._patience)
            response = await watchdog.watch(lambda: self._send(headers))
        status = response.status
        if status >= 400 and status != 416:
            response.release()
            kind = _ERRORS.get(status, OSError)
            raise kind(f"{self._url}: the server answered with status {status}.")
        return Reply(self._url, loop, response, self._patience)

    async def _send(self, headers: Mapping[str, str]) -> Any:
        options = self._defaults | self._filesystem.kwargs
        options["headers"] = {
            "Accept-Encoding": "identity",
            **options.get("headers", {}),
            **headers,
        }
        session = await self._filesystem.set_session()
        return await session.get(self._address, **options)


def _quoted(text: str) -> str:
    text = re.sub(r"%(?![0-9A-Fa-f]{2})", "%25", text.partition("#")[0])
    return urllib.parse.quote(text, safe="%/:?&=+@!$'()*,;[]~")


def _is_before(earlier: str | None, later: str | None) -> bool:
    dates = email.utils.parsedate(earlier), email.utils.parsedate(later)
    return dates[0] is not None and dates[1] is not None and dates[0] < dates[1]
