"""The store for http(s) URLs. It reads from a cache, by ranges, or from a new download."""

import contextlib
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, Any

from ckptio._base.errors import CorruptCheckpointError
from ckptio._storage import atomic
from ckptio._storage.http import Client, Reply
from ckptio._storage.network import ReplacedError, Url, retrying
from ckptio._storage.progress import Progress
from ckptio._storage.remote import FsspecStore
from ckptio._storage.source import FileSource, Source
from ckptio._storage.store import NO_CACHE, Download, PathLike, Write

_CONDITIONS = {"ETag": "If-None-Match", "Last-Modified": "If-Modified-Since"}
# Query fields of S3's, CloudFront's, Google's and Azure's signatures. They don't identify the file.
_SIGNATURE_FIELD = re.compile(
    r"(x-amz-.*|x-goog-.*|signature|expires|policy|key-pair-id|awsaccesskeyid|googleaccessid"
    r"|sig|se|st|sp|spr|sr|sv|sk[a-z]+)=",
    re.IGNORECASE,
)
_FOOTER_BYTES = 1024


class HttpStore(FsspecStore):
    """An http(s) URL, which is read-only."""

    def kind(self) -> str:
        return "file"

    @contextlib.contextmanager
    def open(self, download: Download = NO_CACHE) -> Iterator[Source]:
        is_chained = not self.address.lower().startswith(("http://", "https://"))
        with super().open() if is_chained else _open_http(self, download) as source:
            yield source

    def _backend(self) -> tuple[Any, str]:
        raise ValueError(f"{self} can only be loaded. Save to a path or to an object store.")


class _CacheEntry:
    """The cache's file for one URL: the download, then a footer of JSON that gives its version."""

    def __init__(self, url: Url, folder: PathLike | None) -> None:
        import torch.hub  # Only here, so that the stores load without torch.

        folder = os.path.join(torch.hub.get_dir(), "ckptio") if folder is None else folder
        address, _, query = url.address.partition("?")
        fields = query.split("&")
        if any(re.match(r"(x-\w+-)?sig(nature)?=", field, re.IGNORECASE) for field in fields):
            fields = [field for field in fields if not _SIGNATURE_FIELD.match(field)]
        key = hashlib.sha256(json.dumps([address, fields]).encode()).hexdigest()
        self._is_private = bool(url.options) or str(url) != url.address  # It took credentials.
        self.path = os.path.join(os.path.expanduser(folder), key)

    def open(self, name: str, stack: contextlib.ExitStack) -> tuple[Source, dict[str, str]] | None:
        try:
            file = stack.enter_context(open(self.path, "rb"))  # noqa: SIM115
            size = file.seek(-_FOOTER_BYTES, os.SEEK_END)
            version = dict(json.loads(file.read()))
        except (OSError, ValueError, TypeError):
            return None
        file.seek(0)
        source = FileSource(file, name)
        source.size = size
        return source, version

    def keep(self, chunks: Iterable[bytes], reply: Reply) -> None:
        def produce(write: Write) -> None:
            for chunk in chunks:
                write([chunk])
            write([_footer(reply)])

        atomic.replace_file(self.path, 0, produce, durable=False, is_private=self._is_private)

    def drop(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self.path)


@contextlib.contextmanager
def _open_http(url: Url, download: Download) -> Iterator[Source]:
    entry = None if download.cache_dir is False else _CacheEntry(url, download.cache_dir)
    with contextlib.ExitStack() as stack:
        cached = entry.open(str(url), stack) if entry else None
        source = retrying(lambda: _open(url, entry, cached, download, stack))
        try:
            yield source
        except CorruptCheckpointError:
            if entry:
                entry.drop()
            if cached and source is cached[0]:  # Only the cached copy may be corrupt.
                raise ReplacedError(str(url)) from None
            raise


def _open(
    url: Url,
    entry: _CacheEntry | None,
    cached: tuple[Source, dict[str, str]] | None,
    download: Download,
    stack: contextlib.ExitStack,
) -> Source:
    client = Client(url)
    name = str(url)
    progress = download.progress
    conditions = {_CONDITIONS[key]: value for key, value in cached[1].items()} if cached else {}
    # A GET of one byte, not a HEAD: a URL is signed for one method, and this shows Range support.
    with client.get({"Range": "bytes=0-0", **conditions}) as reply:
        if cached and _is_unchanged(reply, *cached):
            return cached[0]
        if entry:
            entry.drop()
        if reply.status == 200:
            return _download(reply.body(), reply, entry, name, progress, stack)
    if reply.status != 206 or reply.size is None:
        with client.get({}) as reply:
            return _download(reply.body(), reply, entry, name, progress, stack)
    ranged = stack.enter_context(client.ranges(reply, reply.size))
    if download.partly or entry is None:
        return ranged
    return _download(ranged.chunks(), reply, entry, name, progress, stack)


def _is_unchanged(reply: Reply, source: Source, version: dict[str, str]) -> bool:
    # Some servers ignore the condition, but still show the version.
    return reply.status == 304 or (reply.version == version and reply.size in (None, source.size))


def _footer(reply: Reply) -> bytes:
    return json.dumps(reply.version).encode().ljust(_FOOTER_BYTES)


def _download(
    chunks: Iterable[bytes],
    reply: Reply,
    entry: _CacheEntry | None,
    name: str,
    progress: Progress,
    stack: contextlib.ExitStack,
) -> Source:
    def counted() -> Iterator[bytes]:
        progress.begin(reply.size)
        for chunk in chunks:
            yield chunk
            progress.advance(len(chunk))
        progress.finish()

    if entry and reply.is_settled and len(_footer(reply)) == _FOOTER_BYTES:
        entry.keep(counted(), reply)
        if opened := entry.open(name, stack):
            return opened[0]
        raise ReplacedError(name)  # Another process has just dropped it.
    file: IO[bytes] = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    file.writelines(counted())
    file.seek(0)
    return FileSource(file, name)
