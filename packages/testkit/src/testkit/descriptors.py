"""Tell which files this process has open, to find leaks."""

import contextlib
import os


def open_descriptors() -> set[tuple[int, int]]:
    """Return the number and inode of each open descriptor.

    A count would not do: a socket of an earlier test may close at any time, and hide a leak.
    """
    found = set()
    for number in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # The listing's own descriptor is closed by now.
            found.add((number, os.fstat(number).st_ino))
    return found
