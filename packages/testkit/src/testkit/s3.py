"""A real S3 server on loopback: MinIO."""

import contextlib
import http.client
import os
import shutil
import socket
import subprocess
import time
import uuid
from pathlib import Path
from typing import Any
from unittest import mock

MISSING_SERVER = "needs `minio` on the PATH, such as conda-forge's minio-server"

_KEY, _SECRET = "testkit", "testkit-secret"


class S3Server:
    """Runs MinIO while its `with` block lasts, and points this process's S3 clients at it.

    Attributes:
        port: Where it listens on 127.0.0.1.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port: int = probe.getsockname()[1]
        settings = {
            "AWS_ACCESS_KEY_ID": _KEY,
            "AWS_SECRET_ACCESS_KEY": _SECRET,
            "AWS_SESSION_TOKEN": "",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{self.port}",
            # Or botocore reads the user's own settings, and asks a metadata address for keys.
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",
            "no_proxy": "127.0.0.1,localhost",
        }
        self._environment = mock.patch.dict(os.environ, settings)

    @staticmethod
    def is_installed() -> bool:
        return shutil.which("minio") is not None

    def __enter__(self) -> "S3Server":
        quiet = dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
        login = {"MINIO_ROOT_USER": _KEY, "MINIO_ROOT_PASSWORD": _SECRET}
        self._process = subprocess.Popen(
            ["minio", "server", "--quiet", "--address", f"127.0.0.1:{self.port}", self._folder],
            env=os.environ | quiet | login,
            stdout=subprocess.DEVNULL,
        )
        self._environment.start()
        try:
            self._wait_until_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._environment.stop()
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)

    def client(self) -> Any:
        """Return an s3fs file system that caches nothing, to look with."""
        import s3fs

        return s3fs.S3FileSystem(use_listings_cache=False)

    def new_bucket(self) -> str:
        """Create an empty bucket, and return its URL."""
        name = uuid.uuid4().hex
        self.client().call_s3("create_bucket", Bucket=name)
        return f"s3://{name}"

    def _wait_until_ready(self) -> None:
        deadline = time.monotonic() + 60
        while self._process.poll() is None and time.monotonic() < deadline:
            connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=5)
            with contextlib.suppress(OSError), contextlib.closing(connection):
                connection.request("GET", "/minio/health/cluster")
                if connection.getresponse().status == 200:
                    return
            time.sleep(0.05)
        raise RuntimeError("MinIO did not start.")
