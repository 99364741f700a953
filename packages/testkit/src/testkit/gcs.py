"""An emulator of Google Cloud Storage on loopback. `python -m testkit.gcs PORT` serves it."""

import functools
import http.server
import json
import re
import sys
import urllib.parse
import urllib.request
from typing import Any
from unittest import mock

from testkit.server import StoreServer

_BUCKET = re.compile(r"/storage/v1/b/[^/?]+/?(\?.*)?")
_MOVE = re.compile(r"/storage/v1/b/([^/]+)/o/([^/]+)/moveTo/.*")


class GcsServer(StoreServer):
    """gcp-storage-emulator. As with the role `objectAdmin`, clients can't describe a bucket."""

    program = sys.executable
    scheme = "gs"

    def __enter__(self) -> "GcsServer":
        import fsspec.config

        super().__enter__()
        self._stack.enter_context(mock.patch.dict(fsspec.config.conf, gs={"token": "anon"}))
        return self

    def _settings(self) -> dict[str, str]:
        # Without a token, gcsfs would ask a metadata address for one.
        return {"STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{self.port}", "FSSPEC_GS_TOKEN": "anon"}

    def _arguments(self) -> list[str]:
        return ["-m", "testkit.gcs", str(self.port)]

    def _create(self, bucket: str) -> None:
        url = f"http://127.0.0.1:{self.port}/storage/v1/b"
        body = json.dumps({"name": bucket})
        request = urllib.request.Request(url, body.encode(), {"Content-Type": "application/json"})
        urllib.request.urlopen(request).close()


def _serve(port: int) -> None:
    from gcp_storage_emulator.server import RequestHandler
    from gcp_storage_emulator.storage import Storage

    class Handler(RequestHandler):  # type: ignore[misc]
        """Adds what gcsfs needs and the emulator lacks: chunks by POST, and moves."""

        path: str

        def do_GET(self) -> None:  # noqa: N802
            if _BUCKET.fullmatch(self.path):
                self.send_error(403)
            else:
                super().do_GET()

        def do_POST(self) -> None:  # noqa: N802
            if "upload_id=" in self.path:
                self.do_PUT()
            elif move := _MOVE.fullmatch(self.path):
                self.path = self.path.replace("/moveTo/", f"/copyTo/b/{move[1]}/")
                super().do_POST()
                self.storage.delete_file(move[1], urllib.parse.unquote(move[2]))
            else:
                super().do_POST()

    class Server(http.server.HTTPServer):
        request_queue_size = 128

        def handle_error(self, *args: Any) -> None:
            """Ignore the clients that hang up."""

    storage = Storage(use_memory_fs=True)
    Server(("127.0.0.1", port), functools.partial(Handler, storage)).serve_forever()


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
