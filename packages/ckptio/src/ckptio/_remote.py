"""Move whole files to and from fsspec URLs."""

import contextlib
import functools
import shutil
from collections.abc import Callable
from typing import IO

from ckptio._batches import BATCH_BYTES, Write
from ckptio._location import Url
from ckptio._streams import write_pieces


def upload(url: Url, produce: Callable[[Write], None]) -> None:
    if url.is_http:
        raise ValueError(f"{url} can only be loaded. Save to a path or to an object store.")
    filesystem, path = url.resolve()
    file = filesystem.open(path, "wb", autocommit=False)
    try:
        produce(functools.partial(write_pieces, file))
        file.close()  # Close before commit, or s3fs drops the last part.
        file.commit()
    except BaseException:
        with contextlib.suppress(Exception):
            file.discard()
        raise


def download(url: Url, into: IO[bytes]) -> None:
    filesystem, path = url.resolve()
    # Over HTTP a block size of 0 means one plain GET, which needs no Range support.
    with filesystem.open(path, "rb", block_size=0 if url.is_http else None) as file:
        shutil.copyfileobj(file, into, BATCH_BYTES)
