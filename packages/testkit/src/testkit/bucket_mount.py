"""A FUSE file system with the documented rules of Mountpoint for S3, which no registry has.

`python -m testkit.bucket_mount BUCKET MOUNT NAME` shows the folder BUCKET at MOUNT. Beside BUCKET,
`reads.log` gets the offset of each read, and creating `stale` makes one later read fail.
"""

import errno
import io
import os
import stat
import sys
from pathlib import Path
from typing import Any

import mfusepy


def _refuse(code: int) -> Any:
    raise mfusepy.FuseOSError(code)


class _Bucket(mfusepy.Operations):  # type: ignore[misc]
    use_ns = True

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._uploads: dict[int, tuple[str, io.BytesIO]] = {}
        self._aborted: set[int] = set()
        self._handles = 0

    def getattr(self, path: str, fh: int | None = None) -> dict[str, int]:
        if sizes := [data.tell() for name, data in self._uploads.values() if name == path]:
            return {"st_mode": stat.S_IFREG | 0o644, "st_size": sizes[0], "st_nlink": 1}
        found = self._at(path).stat()
        return {
            "st_mode": found.st_mode,
            "st_size": found.st_size,
            "st_mtime": found.st_mtime_ns,
            "st_nlink": 1,
        }

    def readdir(self, path: str, fh: int) -> list[str]:
        return [".", "..", *os.listdir(self._at(path))]

    def mkdir(self, path: str, mode: int) -> int:
        self._at(path).mkdir()
        return 0

    def rmdir(self, path: str) -> int:
        self._at(path).rmdir()
        return 0

    def unlink(self, path: str) -> int:
        self._at(path).unlink()
        return 0

    def rename(self, old: str, new: str) -> Any:
        _refuse(errno.ENOSYS)

    def chmod(self, path: str, mode: int) -> Any:
        _refuse(errno.EPERM)

    def create(self, path: str, mode: int, flags: int = 0) -> int:
        return self.open(path, os.O_WRONLY | os.O_TRUNC)

    def open(self, path: str, flags: int) -> int:
        self._handles += 1
        if flags & os.O_WRONLY:
            if not flags & os.O_TRUNC:
                _refuse(errno.EPERM)
            self._uploads[self._handles] = path, io.BytesIO()
        return self._handles

    def read(self, path: str, size: int, offset: int, fh: int) -> bytes:
        if offset and (stale := self._folder.with_name("stale")).exists():
            stale.unlink()
            _refuse(errno.ESTALE)
        with self._folder.with_name("reads.log").open("a") as log:
            log.write(f"{offset}\n")
        with self._at(path).open("rb") as file:
            return os.pread(file.fileno(), size, offset)

    def write(self, path: str, data: bytes, offset: int, fh: int) -> int:
        if fh not in self._uploads or self._uploads[fh][1].tell() != offset:
            self._uploads.pop(fh, None)
            self._aborted.add(fh)
            _refuse(errno.EINVAL)
        return self._uploads[fh][1].write(data)

    def fsync(self, path: str, datasync: int, fh: int) -> int:
        if fh in self._aborted:
            _refuse(errno.EINVAL)
        if upload := self._uploads.pop(fh, None):
            self._at(upload[0]).write_bytes(upload[1].getvalue())
        return 0

    def flush(self, path: str, fh: int) -> int:
        is_empty = fh in self._uploads and not self._uploads[fh][1].tell()
        return 0 if is_empty else self.fsync(path, 0, fh)

    def release(self, path: str, fh: int) -> int:
        return self.fsync(path, 0, fh)

    def _at(self, path: str) -> Path:
        return self._folder / path.lstrip("/")

    def init_with_config(self, connection: Any, config: Any) -> None:
        config.direct_io = True  # The log then shows the reader's requests, and not the kernel's.
        config.hard_remove = True


if __name__ == "__main__":
    bucket, mount, name = sys.argv[1:]
    options = {"fsname": name, "attr_timeout": 0, "entry_timeout": 0}
    mfusepy.FUSE(_Bucket(Path(bucket)), mount, foreground=True, nothreads=True, **options)
