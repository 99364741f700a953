"""Let one writer at a time change a run's folder: by a lease, and on a local disk by a lock too.

A lock refuses the second writer. A lease can't, as nothing shows at once whether its writer is
alive. So the newer writer takes over, and the older one finds out before it changes anything.
"""

from collections.abc import Iterable

from ckptio._base.errors import printable
from ckptio._run.folder import RunFolder
from ckptio._storage import leases
from ckptio._storage.locks import FolderLock

_KIND = "writer"


class Ownership:
    """One writer's claim on a folder. A newer writer in the same process always takes over."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._token = object()
        self._lock: FolderLock | None = None
        self._lease: leases.Lease | None = None

    def claim(self, *, is_contested: bool) -> None:
        """Become the owner, or raise `FileExistsError`.

        A contested claim would replace or set aside steps. It first waits to see whether the
        owner of a lease is alive, and if so leaves the folder to it.
        """
        self.release()
        lock = self._folder.store.lock()
        self._lock = lock
        if lock and not lock.acquire(self._token):
            raise self._refusal(f"is being written by {lock.holder()}")
        others = self._writers(self._folder.control.list_names())
        for other in others:
            has_ended = other.is_of_this_process or (lock and other.has_lock)
            if is_contested and not has_ended and other.proves_alive():
                self.release()
                raise self._refusal(f"is being written by {other.holder}")
        number = others[-1].number + 1 if others else 1
        self._lease = leases.Lease(self._folder.control, _KIND, number, has_lock=bool(lock))
        for other in others:
            other.clear()

    def is_held(self, control_names: list[str] | None = None) -> bool:
        """Raise `FileExistsError` if another writer has taken over and is still there.

        Return False if the claim was never made, or is gone, as after the folder was deleted.
        """
        if self._lock:
            lock = self._folder.store.lock()
            if lock and lock.owner not in (self._token, None):
                raise self._refusal("was taken over by a newer manager in this process")
            if lock is None or lock.owner is None:
                return False
        if not self._lease:
            return False
        names = self._folder.control.list_names() if control_names is None else control_names
        writers = self._writers(names)
        if writers and writers[-1].name != self._lease.name:
            raise self._refusal(f"was taken over by {writers[-1].holder}")
        return bool(writers)

    def require(self, control_names: list[str] | None = None) -> None:
        if not self.is_held(control_names):
            raise self._refusal("was deleted, or used by another writer, during this save")

    def is_locked_by_another(self) -> bool:
        lock = self._folder.store.lock()
        if lock is None:
            return False
        is_free = lock.owner is None and lock.acquire(self._token)
        lock.release(self._token)
        return not is_free

    def seems_taken(self) -> bool:
        """Tell, without waiting, whether another writer may be alive."""
        if self.is_locked_by_another():
            return True
        sees_locks = self._folder.store.lock() is not None
        writers = self._writers(self._folder.control.list_names())
        return any(each.renewed_at() for each in writers if not (sees_locks and each.has_lock))

    def release(self) -> None:
        lock = self._lock
        lease = self._lease
        self._lock = None
        self._lease = None
        try:
            if lease:
                lease.release()
        finally:
            if lock:
                lock.release(self._token)

    def _writers(self, names: Iterable[str]) -> list[leases.Listed]:
        return leases.listed(self._folder.control, names, _KIND)

    def _refusal(self, fact: str) -> FileExistsError:
        return FileExistsError(
            printable(
                f"{self._folder.store} {fact}. A run's folder has one writer: stop one of the two, "
                "or give it another folder. If only some ranks share it, or they come at very "
                "different times, pass process_group=. An evaluator records its scores with "
                "add_metrics."
            )
        )
