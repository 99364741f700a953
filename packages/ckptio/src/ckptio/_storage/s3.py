"""The store for S3: parallel uploads that appear whole, and reads of one version."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import fsspec.asyn

from ckptio._base.threads import Task, ThreadPool
from ckptio._storage.network import ReplacedError, Url, translating_errors
from ckptio._storage.progress import Progress
from ckptio._storage.ranged import CONNECTIONS, RangedSource
from ckptio._storage.remote import FsspecStore
from ckptio._storage.source import Source
from ckptio._storage.store import NO_CACHE, Download, Piece, Produce, Stat

_MAX_PARTS = 10_000
_SMALLEST_PART = 5 << 20
# The client copies each body once more, so the memory used is over twice this.
_IN_FLIGHT_BYTES = CONNECTIONS * _SMALLEST_PART


class S3Store(FsspecStore):
    """An `s3://` URL, possibly behind a cache. It sends its own requests through s3fs's client."""

    @contextlib.contextmanager
    def open(self, download: Download = NO_CACHE) -> Iterator[Source]:
        filesystem, path = self._resolve()
        is_cached = not is_s3(type(filesystem))
        with super().open() if is_cached else _S3Object(self, filesystem, path).open() as source:
            yield source

    def stat(self) -> Stat:
        return _S3Object(self, *self._backend()).stat()

    def list_names(self) -> list[str]:
        entries = _S3Object(self, *self._backend()).list_below("", Delimiter="/")
        return [name.rstrip("/") for name, _ in entries]

    def list_files(self, prefix: str) -> dict[str, Stat]:
        entries = _S3Object(self, *self._backend()).list_below(prefix)
        return {name: _described(entry, entry["Size"]) for name, entry in entries}

    def _upload(self, size: int, produce: Produce, progress: Progress) -> None:
        _S3Object(self, *self._backend()).upload(size, produce, progress)


def is_s3(filesystem_class: type) -> bool:
    return any(base.__name__ == "S3FileSystem" for base in filesystem_class.__mro__)


def part_size(size: int) -> int:
    """Return the size of all parts but the last; Cloudflare's R2 wants them equal."""
    return max(_SMALLEST_PART, -(-size // _MAX_PARTS))


class _S3Object:
    """One key in a bucket. No call here goes through s3fs's cache of listings, or globs."""

    def __init__(self, url: Url, filesystem: Any, path: str) -> None:
        self._url, self._path = url, path
        self._users_filesystem = self._filesystem = filesystem
        if "max_pool_connections" not in filesystem.config_kwargs:  # The default is only 10.
            config = {**filesystem.config_kwargs, "max_pool_connections": CONNECTIONS}
            options = {**filesystem.storage_options, "config_kwargs": config}
            self._filesystem = type(filesystem)(**options)
        self._bucket, self._key, version = filesystem.split_path(path)
        self._version = {"VersionId": version} if version else {}

    def stat(self) -> Stat:
        head = self._call("head_object", Key=self._key, **self._version)
        return _described(head, head["ContentLength"])

    def list_below(self, prefix: str, **options: str) -> Iterator[tuple[str, Any]]:
        """List the key as a folder. s3fs's own `ls` can't tell a missing bucket from a new run."""
        folder = f"{self._key.rstrip('/')}/" if self._key else ""
        while True:
            page = self._call("list_objects_v2", Prefix=folder + prefix, **options)
            for entry in *page.get("Contents", []), *page.get("CommonPrefixes", []):
                if name := (entry.get("Key") or entry["Prefix"]).removeprefix(folder):
                    yield name, entry
            if not page.get("IsTruncated"):
                return
            options["ContinuationToken"] = page["NextContinuationToken"]

    @contextlib.contextmanager
    def open(self) -> Iterator[Source]:
        head = self._call("head_object", Key=self._key, **self._version)

        def fetch(start: int, end: int) -> bytes:
            span = f"bytes={start}-{end - 1}"
            return self._read({"Range": span, "IfMatch": head["ETag"], **self._version})

        with ThreadPool(CONNECTIONS) as pool:
            yield RangedSource(str(self._url), head["ContentLength"], fetch, pool)

    def upload(self, size: int, produce: Produce, progress: Progress) -> None:
        try:
            if size <= _SMALLEST_PART:
                body = bytearray()
                produce(lambda pieces: body.extend(b"".join(pieces)))
                self._call("put_object", Key=self._key, Body=bytes(body))
                progress.advance(size)
            else:
                self._upload_in_parts(size, produce, progress)
        finally:
            self._users_filesystem.invalidate_cache(self._path)

    def _upload_in_parts(self, size: int, produce: Produce, progress: Progress) -> None:
        upload_id = self._call("create_multipart_upload", Key=self._key)["UploadId"]
        upload = {"Key": self._key, "UploadId": upload_id}

        def send(number: int, body: bytes) -> dict[str, Any]:
            reply = self._call("upload_part", PartNumber=number, Body=body, **upload)
            progress.advance(len(body))
            return {"PartNumber": number, "ETag": reply["ETag"]}

        try:
            with ThreadPool(CONNECTIONS) as pool:
                parts = _Parts(part_size(size), send, pool)
                produce(parts.write)
                listing = {"Parts": parts.finish()}
            self._call("complete_multipart_upload", MultipartUpload=listing, **upload)
        except BaseException:
            with contextlib.suppress(OSError):
                self._call("abort_multipart_upload", **upload)
            raise

    def _call(self, method: str, **arguments: Any) -> Any:
        """Make one request, which botocore and s3fs retry a bounded number of times."""
        with translating_errors(self._url, OSError):
            return self._filesystem.call_s3(method, Bucket=self._bucket, **arguments)

    def _read(self, wanted: dict[str, str]) -> bytes:
        with translating_errors(self._url, OSError):
            try:
                arguments = {"Bucket": self._bucket, "Key": self._key, **wanted}
                body = self._filesystem.call_s3("get_object", **arguments)["Body"]
            except OSError as error:
                code = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
                if code in ("PreconditionFailed", "InvalidRange"):
                    raise ReplacedError(str(self._url)) from None
                raise
        with translating_errors(self._url):  # botocore does not retry a truncated body.
            data: bytes = fsspec.asyn.sync(self._filesystem.loop, _drain, body)
            return data


def _described(entry: dict[str, Any], size: int) -> Stat:
    return Stat(size, entry["LastModified"].timestamp(), entry["ETag"].strip('"'))


async def _drain(body: Any) -> Any:
    try:
        return await body.read()
    finally:
        body.close()


class _Parts:
    """Cuts a stream into equal parts, and keeps a bounded number of bytes in flight."""

    def __init__(self, size: int, send: Callable[[int, bytes], Any], pool: ThreadPool) -> None:
        self._size, self._send, self._pool = size, send, pool
        self._waiting = bytearray()
        self._in_flight: collections.deque[Task[Any]] = collections.deque()
        self._sent: list[Any] = []

    def write(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            while len(piece) >= (room := self._size - len(self._waiting)):
                self._start(b"".join([self._waiting, piece[:room]]))
                self._waiting.clear()
                piece = piece[room:]
            self._waiting += piece

    def finish(self) -> list[Any]:
        if self._waiting:
            self._start(bytes(self._waiting))
        return self._sent + [task.result() for task in self._in_flight]

    def _start(self, body: bytes) -> None:
        while self._in_flight and (len(self._in_flight) + 1) * self._size > _IN_FLIGHT_BYTES:
            self._sent.append(self._in_flight.popleft().result())
        number = len(self._sent) + len(self._in_flight) + 1
        self._in_flight.append(self._pool.submit(self._send, number, body))
