"""Let one process or thread at a time change a folder of packages."""

import contextlib
import os
import site
import sysconfig
from collections.abc import Iterator


@contextlib.contextmanager
def locked(target: str | None) -> Iterator[None]:
    """Wait for the lock of `target`, or else of the environment. A killed holder frees it."""
    import filelock  # It is slow to import, and `depcheck.compat` imports this module.

    folder = target or _environment_folder()
    with contextlib.suppress(OSError):
        os.makedirs(folder, exist_ok=True)
    if not os.access(folder, os.W_OK):  # Then this process can't change it either.
        yield
        return
    # It lies in the folder itself, so that other machines which share the folder wait too.
    with filelock.FileLock(os.path.join(folder, ".depcheck.lock")):
        yield


def _environment_folder() -> str:
    """Return where pip installs: the user's own folder, if the environment is read-only."""
    own = sysconfig.get_path("purelib")
    if site.ENABLE_USER_SITE and not os.access(own, os.W_OK):
        return site.getusersitepackages()
    return own
