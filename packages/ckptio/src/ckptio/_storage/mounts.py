"""Recognize, before anything is written, the Linux mounts on which a file can't be renamed."""

import os
import re
import sys
from pathlib import Path

from ckptio._base import linux

_O_PATH = 0o10000000  # A Python that was built against an old C library lacks the name.


def is_mountpoint_for_s3(path: str) -> bool:
    """Tell whether `path`, which need not exist, is on Amazon's FUSE client for S3."""
    while not os.path.exists(path):
        parent = os.path.dirname(path) or os.curdir
        if parent == path:
            break
        path = parent
    mount = _mount_id(path) if linux.is_on_fuse(path) else None
    if mount is None:
        return False
    line = rb"^%d .* - fuse\S* mountpoint-s3 " % mount
    return re.search(line, Path("/proc/self/mountinfo").read_bytes(), re.MULTILINE) is not None


def is_bound_file(path: str) -> bool:
    """Tell whether a file is a mount of its own, as from `docker run -v model.pt:/model.pt`."""
    mounts = {_mount_id(path), _mount_id(os.path.dirname(path))}
    return len(mounts - {None}) > 1


def _mount_id(path: str) -> int | None:
    if sys.platform != "linux":
        return None
    try:
        fd = os.open(path, _O_PATH)
    except OSError:
        return None
    try:
        with open(f"/proc/self/fdinfo/{fd}", "rb", buffering=0) as info:
            found = re.search(rb"^mnt_id:\s*(\d+)", info.read(4096), re.MULTILINE)
    except OSError:
        return None
    finally:
        os.close(fd)
    return int(found[1]) if found else None
