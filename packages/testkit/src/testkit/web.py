"""A real HTTP server on loopback, which can be as poor as those that people meet."""

import contextlib
import email.utils
import http.server
import re
import threading
import urllib.parse
import zlib
from pathlib import Path
from typing import Any


class WebServer:
    """Serves the files in `folder` at `url`, while its `with` block lasts.

    `/redirect/NAME?QUERY` redirects to `/NAME?QUERY`.

    Attributes:
        features: What it supports, of "ranges", "length", "etag", "date" and "conditions".
        faults: What happens to the next requests, one each: a status, "drop" to break the body off,
            or a function to call first.
        requests: The target of each request, as it was sent.
        sent: The bytes of all bodies.
    """

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self.folder = folder
        self.features = {"ranges", "length", "etag", "date", "conditions"}
        self.faults: list[Any] = []
        self.requests: list[str] = []
        self.sent = 0
        handler = type("Handler", (_Handler,), {"web": self})
        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self) -> "WebServer":
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._server.shutdown()
        self._server.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    web: WebServer

    def do_GET(self) -> None:
        self.web.requests.append(self.path)
        fault = self.web.faults.pop(0) if self.web.faults else None
        if callable(fault):
            fault()
        file = self.web.folder / urllib.parse.unquote(self.path.partition("?")[0]).lstrip("/")
        if self.path.startswith("/redirect/"):
            self._reply(302, {"Location": self.path.removeprefix("/redirect")})
        elif isinstance(fault, int) or not file.is_file():
            self._reply(fault if isinstance(fault, int) else 404, {})
        else:
            self._serve(file, drop=fault == "drop")

    def log_message(self, *args: object) -> None:
        """Keep quiet; `requests` has the log."""

    def _serve(self, file: Path, *, drop: bool) -> None:
        features = self.web.features
        data = file.read_bytes()
        status = 200
        headers = {}
        if "etag" in features:
            headers["ETag"] = f'"{zlib.adler32(data)}"'
        if "date" in features:
            headers["Last-Modified"] = email.utils.formatdate(file.stat().st_mtime, usegmt=True)
        known = {self.headers.get("If-None-Match"), self.headers.get("If-Modified-Since")}
        if "conditions" in features and known & set(headers.values()):
            self._reply(304, headers)
            return
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if wanted and "ranges" in features:
            start = int(wanted[1])
            end = min(int(wanted[2]) + 1, len(data))
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(data)}"
            data = data[start:end]
            status = 206 if start < end else 416
        if "length" in features:
            headers["Content-Length"] = str(len(data))
        self._reply(status, headers, data[: len(data) // 2] if drop else data)

    def _reply(self, status: int, headers: dict[str, str], body: bytes = b"") -> None:
        self.web.sent += len(body)
        with contextlib.suppress(ConnectionError):  # The client may have seen enough.
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)
