"""The store for S3: parallel uploads that appear whole, and reads of one version."""

import asyncio
import collections
import contextlib
import functools
import io
import os
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from typing import Any

from fsspec.implementations.cached import CachingFileSystem

from ckptio._base.threads import Task, ThreadPool
from ckptio._storage import ranged, stalls
from ckptio._storage.network import (
    ReplacedError,
    StalledError,
    Url,
    translating_errors,
)
from ckptio._storage.progress import Progress
from ckptio._storage.remote import FsspecStore
from ckptio._storage.source import Source
from ckptio._storage.store import NO_CACHE, Download, Piece, Produce, Stat, Store

_MAX_PARTS = 10_000
_SMALLEST_PART = 5 << 20
_PARTS_AT_ONCE = 32
# With the client's buffers, the memory used is up to twice this.
_IN_FLIGHT_BYTES = _PARTS_AT_ONCE * _SMALLEST_PART
COPIED_PART_BYTES = 64 << 20
_UPLOAD_TAG = "ckptio-upload"
_NO_TIMEOUT = 86_400
_ATTEMPTS_IN_A_STALL = 3  # Often only one connection hangs, so a new one is tried.


class S3Store(FsspecStore):
    """An `s3://` URL, possibly behind a cache. It sends its own requests through s3fs's client."""

    @contextlib.contextmanager
    def open(self, download: Download = NO_CACHE) -> Iterator[Source]:
        is_cached = isinstance(self._resolve()[0], CachingFileSystem)
        with super().open() if is_cached else self._object().open() as source:
            yield source

    def stat(self) -> Stat:
        return self._object().stat()

    def kind(self) -> str | None:
        return self._object().kind()

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._object().delete()
        self._drop_cached_copy()

    def rename(self, new: Store) -> None:
        """s3fs would copy a large object part by part, with no sign of progress."""
        size = self.stat().size if self.kind() == "file" else 0
        if size <= COPIED_PART_BYTES:
            super().rename(new)
            return
        target = replace(self, address=new.address)
        target._object().copy_from(self._object(), size)
        target._drop_cached_copy()
        self.remove()

    def list_names(self) -> list[str]:
        entries = self._object().list_below("", Delimiter="/")
        return [name.rstrip("/") for name, _ in entries]

    def list_files(self, prefix: str) -> dict[str, Stat]:
        entries = self._object().list_below(prefix)
        return {name: _described(entry, entry["Size"]) for name, entry in entries}

    def _upload(self, size: int, produce: Produce, progress: Progress) -> None:
        self._object().upload(size, produce, progress)

    def _object(self) -> "_S3Object":
        timeout = super()._backend()[0].config_kwargs.get("read_timeout")
        patience = timeout * _ATTEMPTS_IN_A_STALL if timeout else stalls.STALL_SECONDS
        return _S3Object(self, *self._backend(), patience)

    def _backend(self) -> tuple[Any, str]:
        """Return a twin of the user's file system, with settings for many parallel requests."""
        given, path = super()._backend()
        pool = {"max_pool_connections": 2 * ranged.CONNECTIONS}  # Each may have a probe beside it.
        # A watchdog takes their place. botocore would start another upload after each timeout.
        timeouts = dict.fromkeys(["connect_timeout", "read_timeout"], _NO_TIMEOUT)
        options = given.storage_options | {
            "config_kwargs": pool | given.config_kwargs | timeouts,
            # Up to 2026.7, s3fs leaves `requester_pays` to the caller of each request.
            "s3_additional_kwargs": given.req_kw | given.s3_additional_kwargs,
        }
        return type(given)(*given.storage_args, **options), path


def part_size(size: int) -> int:
    """Return the size of all parts but the last; Cloudflare's R2 wants them equal."""
    return max(_SMALLEST_PART, -(-size // _MAX_PARTS))


class _S3Object:
    """One key in a bucket. No call here goes through s3fs's cache of listings, or globs."""

    def __init__(self, url: Url, filesystem: Any, path: str, patience: float) -> None:
        self._url = url
        self._filesystem = filesystem
        self._patience = patience
        self._bucket, self._key, version = filesystem.split_path(path)
        self._version = {"VersionId": version} if version else {}

    def stat(self) -> Stat:
        head = self._call("head_object", Key=self._key, **self._version)
        return _described(head, head["ContentLength"])

    def kind(self) -> str | None:
        with contextlib.suppress(FileNotFoundError):
            if self._key and self.stat():
                return "file"
        with contextlib.suppress(FileNotFoundError):
            if next(self.list_below("", MaxKeys=2), None) or not self._key:
                return "directory"
        return None

    def delete(self) -> None:
        self._call("delete_object", Key=self._key, **self._version)

    def list_below(self, prefix: str, **options: Any) -> Iterator[tuple[str, Any]]:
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

    def open(self) -> contextlib.AbstractContextManager[Source]:
        head = self._call("head_object", Key=self._key, **self._version)

        def fetch(start: int, end: int) -> Awaitable[Piece]:
            span = f"bytes={start}-{end - 1}"
            return self._read({"Range": span, "IfMatch": head["ETag"], **self._version})

        return ranged.on_loop(str(self._url), head["ContentLength"], fetch, self._filesystem.loop)

    def upload(self, size: int, produce: Produce, progress: Progress) -> None:
        if size > _SMALLEST_PART:
            self._upload_in_parts(size, produce, progress)
            return
        body = bytearray()
        produce(lambda pieces: body.extend(b"".join(pieces)))
        self._call("put_object", bytes(body), Key=self._key)
        progress.advance(size)

    def copy_from(self, source: "_S3Object", size: int) -> None:
        """Have the server copy the parts of another object, side by side."""
        origin = {"Bucket": source._bucket, "Key": source._key}
        step = max(COPIED_PART_BYTES, part_size(size))

        def send(upload: dict[str, str], number: int, start: int) -> dict[str, Any]:
            span = f"bytes={start}-{min(start + step, size) - 1}"
            options: dict[str, Any] = {"CopySource": origin, "CopySourceRange": span, **upload}
            reply = self._call("upload_part_copy", PartNumber=number, **options)
            return self._listed(number, reply["CopyPartResult"])

        def send_all(upload: dict[str, str], pool: ThreadPool) -> list[Any]:
            starts = enumerate(range(0, size, step), 1)
            tasks = [pool.submit(send, upload, number, start) for number, start in starts]
            return [task.result() for task in tasks]

        self._in_parts(send_all)

    def _upload_in_parts(self, size: int, produce: Produce, progress: Progress) -> None:
        def send(upload: dict[str, Any], number: int, body: bytes) -> dict[str, Any]:
            reply = self._call("upload_part", body, PartNumber=number, **upload)
            progress.advance(len(body))
            return self._listed(number, reply)

        def send_all(upload: dict[str, str], pool: ThreadPool) -> list[Any]:
            parts = _Parts(part_size(size), functools.partial(send, upload), pool)
            produce(parts.write)
            return parts.finish()

        self._in_parts(send_all)

    def _listed(self, number: int, reply: dict[str, Any]) -> dict[str, Any]:
        """Return what the request that completes an upload must say of a part."""
        algorithm = self._filesystem.s3_additional_kwargs.get("ChecksumAlgorithm", "")
        names = "ETag", f"Checksum{algorithm.upper()}"
        return {"PartNumber": number} | {name: reply[name] for name in names if name in reply}

    def _in_parts(self, send_all: Callable[[dict[str, str], ThreadPool], list[Any]]) -> None:
        tag = os.urandom(8).hex()
        metadata = self._filesystem.s3_additional_kwargs.get("Metadata", {}) | {_UPLOAD_TAG: tag}
        # The request outlives a stall, so that an upload which starts late is still aborted.
        start = self._request("create_multipart_upload", Key=self._key, Metadata=metadata)
        started = asyncio.run_coroutine_threadsafe(start, self._filesystem.loop)

        async def abort() -> None:
            with contextlib.suppress(Exception):
                upload_id = (await asyncio.wrap_future(started))["UploadId"]
                await self._request("abort_multipart_upload", Key=self._key, UploadId=upload_id)

        try:
            reply = self._once(lambda: asyncio.shield(asyncio.wrap_future(started)))
            upload = {"Key": self._key, "UploadId": reply["UploadId"]}
            with ThreadPool(_PARTS_AT_ONCE) as pool:
                parts = send_all(upload, pool)
            self._complete(upload | {"MultipartUpload": {"Parts": parts}}, tag)
        except BaseException:
            with contextlib.suppress(StalledError):  # It goes on while this process lives.
                watchdog = stalls.Watchdog(self._filesystem.loop, self._patience / 12)
                watchdog.run(lambda: asyncio.shield(abort()))
            raise

    def _complete(self, upload: dict[str, Any], tag: str) -> None:
        """If the reply is lost, the client's retry fails, though the object is there."""
        try:
            self._once(lambda: self._request("complete_multipart_upload", **upload))
        except StalledError:
            raise
        except OSError:
            with contextlib.suppress(OSError):
                stored = self._call("head_object", Key=self._key)["Metadata"]
                if {name.lower(): value for name, value in stored.items()}.get(_UPLOAD_TAG) == tag:
                    return
            raise

    def _call(self, method: str, body: bytes | None = None, **arguments: Any) -> Any:
        """Make a request that may be repeated. botocore and s3fs retry its errors."""

        def request(feed: Callable[[], None]) -> Awaitable[Any]:
            sent = {} if body is None else {"Body": _WatchedBody(body, feed)}
            return self._request(method, **arguments, **sent)

        with translating_errors(self._url, OSError):
            return stalls.run_on(self._filesystem.loop, lambda: self._watched(request))

    async def _read(self, wanted: dict[str, str]) -> Piece:
        async def request(feed: Callable[[], None]) -> Piece:
            with translating_errors(self._url, OSError):
                try:
                    reply = await self._request("get_object", Key=self._key, **wanted)
                except OSError as error:
                    code = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
                    if code in ("PreconditionFailed", "InvalidRange"):
                        raise ReplacedError(str(self._url)) from None
                    raise
            # botocore does not retry a truncated body.
            with translating_errors(self._url), contextlib.closing(reply["Body"]) as body:
                # Filled as the chunks come, since joining them would take twice the memory.
                data = memoryview(bytearray(reply["ContentLength"]))
                done = 0
                while chunk := await body.read(len(data) or 1):
                    data[done : done + len(chunk)] = chunk
                    done += len(chunk)
                    feed()
                return data[:done]

        try:
            data: Piece = await self._watched(request)
        except StalledError as error:
            raise StalledError(f"{self._url}: {error}") from None
        return data

    async def _watched(self, request: Callable[[Callable[[], None]], Awaitable[Any]]) -> Any:
        def attempt(probe: Callable[[], Awaitable[Any]] | None) -> Awaitable[Any]:
            seconds = self._patience / _ATTEMPTS_IN_A_STALL
            watchdog = stalls.Watchdog(self._filesystem.loop, seconds, probe)
            return watchdog.watch(lambda: request(watchdog.feed))

        for _ in range(_ATTEMPTS_IN_A_STALL - 1):
            with contextlib.suppress(StalledError):
                return await attempt(None)
        # A tunnel's buffers may hide that a slow upload is moving.
        return await attempt(self._probe)

    def _once(self, request: Callable[[], Awaitable[Any]]) -> Any:
        """Wait for a request that must not be repeated, and that may take a server minutes."""
        watchdog = stalls.Watchdog(self._filesystem.loop, self._patience, self._probe)
        with translating_errors(self._url, OSError):
            return watchdog.run(request)

    async def _probe(self) -> Any:
        return await self._request("head_object", Key=self._key or "probe")

    async def _request(self, method: str, **arguments: Any) -> Any:
        return await self._filesystem._call_s3(method, Bucket=self._bucket, **arguments)


def _described(entry: dict[str, Any], size: int) -> Stat:
    return Stat(size, entry["LastModified"].timestamp(), entry["ETag"].strip('"'))


class _WatchedBody(io.BytesIO):
    """A request's body. The client reads on only when the socket has taken what came before."""

    def __init__(self, data: bytes, feed: Callable[[], None]) -> None:
        super().__init__(data)
        self._feed = feed

    def read(self, size: int | None = -1) -> bytes:
        self._feed()
        return super().read(size)

    def getbuffer(self) -> memoryview:
        """Return the bytes read-only. aiohttp asks for their length, and BytesIO would copy."""
        return memoryview(self.getvalue())


class _Parts:
    """Cuts a stream into equal parts, and keeps a bounded number of bytes in flight."""

    def __init__(self, size: int, send: Callable[[int, bytes], Any], pool: ThreadPool) -> None:
        self._size = size
        self._send = send
        self._pool = pool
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
