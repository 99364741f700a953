"""A real S3 server on loopback: MinIO."""

import contextlib
import http.client
import os
from typing import Any

from testkit.server import StoreServer

_KEY = "testkit"
_SECRET = "testkit-secret"


class S3Server(StoreServer):
    """MinIO, with one login that may do everything."""

    program = "minio"
    scheme = "s3"

    def client(self) -> Any:
        """Return an s3fs file system that caches nothing, to look with."""
        import s3fs

        return s3fs.S3FileSystem(use_listings_cache=False)

    def open_uploads(self, url: str) -> list[Any]:
        """Return the multipart uploads in a URL's bucket that are neither complete nor aborted."""
        reply = self.client().call_s3("list_multipart_uploads", Bucket=url.split("/")[2])
        return list(reply.get("Uploads", []))

    def _settings(self) -> dict[str, str]:
        return {
            **dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off"),
            "MINIO_ROOT_USER": _KEY,
            "MINIO_ROOT_PASSWORD": _SECRET,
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
        }

    def _arguments(self) -> list[str]:
        return ["server", "--quiet", "--address", f"127.0.0.1:{self.port}", str(self._folder)]

    def _create(self, bucket: str) -> None:
        self.client().call_s3("create_bucket", Bucket=bucket)

    def _is_ready(self) -> bool:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=5)
        with contextlib.suppress(OSError), contextlib.closing(connection):
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200
        return False
