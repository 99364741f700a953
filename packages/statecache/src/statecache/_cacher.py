"""`StateCacher`, which keeps snapshots under keys.

Pickles from 0.1.0 name `statecache._cacher.StateCacher`, so that name must stay importable.
"""

import contextlib
import gc
import importlib
import os
import pickle
import re
import sys
import tempfile
import threading
from collections.abc import Hashable, Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any

from statecache import _restore, _snapshot, _torch_compat
from statecache._blobs import Blob, BlobStore
from statecache._pickling import decode_item, encode_item
from statecache._snapshot import MapLocation, Rebuilder, Snapshot

_SIZE = re.compile(r"\s*(\d+(?:\.\d*)?)\s*(?:([kmgt])(i)?b|b)?\s*", re.IGNORECASE)
# The format of a pickled cacher. Version 1 has no such key, and holds items as instances.
_VERSION_KEY = "_statecache_version"
_VERSION = 2
_STATE_VERSION = 1  # The format of `state_dict`.


def private_key() -> Hashable:
    """Make a key for a `rollback`'s or a guard's snapshot, which the cacher's state leaves out."""
    return "statecache", object()


def _is_private(key: Any) -> bool:
    return type(key) is tuple and list(map(type, key)) == [str, object] and key[0] == "statecache"


class StateCacher:
    """Keeps snapshots of objects under keys, in memory or on disk.

    Tensors with equal contents are stored only once, across all snapshots. On disk, the cacher
    uses an unnamed temporary file, so it leaves nothing behind even if the process is killed.

    Args:
        in_memory: Whether to keep snapshots in memory. There, you can store any object that
            `copy.deepcopy` can copy.
        cache_dir: The folder for data on disk. The default is the system's temporary folder.
        allow_overwrite: Whether `store` may replace a key.
        pickle_module: The module that pickles objects for disk, such as `dill` or `cloudpickle`.
        pickle_protocol: The protocol that `pickle_module` uses.
        max_memory: A memory limit, in bytes or as a string such as "4GB". Above it, the least
            recently used tensors move to disk.

    Examples:
        >>> cacher, model = StateCacher(), torch.nn.Linear(2, 2)
        >>> cacher.store("best", model.state_dict())
        >>> cacher.restore("best", model)
    """

    _blobs: BlobStore

    def __init__(
        self,
        in_memory: bool = True,
        cache_dir: str | os.PathLike[str] | None = None,
        allow_overwrite: bool = True,
        pickle_module: ModuleType | None = pickle,
        pickle_protocol: int = 2,
        *,
        max_memory: int | str | None = None,
    ) -> None:
        self.in_memory = in_memory
        self.cache_dir = tempfile.gettempdir() if cache_dir is None else cache_dir
        self.allow_overwrite = allow_overwrite
        self.pickle_module = pickle_module or pickle
        self.pickle_protocol = pickle_protocol
        self._max_memory = None if max_memory is None else _as_bytes(max_memory)
        if not os.path.isdir(os.path.expanduser(self.cache_dir)):
            raise ValueError(f"cache_dir must be an existing folder, got {self.cache_dir!r}.")
        if max_memory is not None and not in_memory:
            raise ValueError("max_memory has no effect with in_memory=False. Remove one of them.")
        self._start_empty()

    def store(
        self,
        key: Hashable,
        data_obj: Any,
        pickle_module: ModuleType | None = None,
        pickle_protocol: int | None = None,
    ) -> None:
        """Snapshot `data_obj` under `key`. If that fails, the cacher is unchanged."""
        with self._changing():
            if key in self._snapshots and not (self.allow_overwrite or _is_private(key)):
                raise RuntimeError(f"The key {key!r} already exists, and allow_overwrite is False.")
            new = self._take(data_obj, pickle_module, pickle_protocol)
            old = self._snapshots.get(key)
            self._snapshots[key] = new
            self._blobs.release(old.blobs if old else ())

    def retrieve(self, key: Hashable, *, map_location: MapLocation = None) -> Any:
        """Return a new copy of the stored object. Changing the copy does not change the snapshot.

        Tensors come back on their original devices, unless you pass `map_location`, which works as
        in `torch.load`.
        """
        with self._lock_and_pause_gc():
            return Rebuilder(self._find(key), self._blobs, map_location).load_object()

    def restore(self, key: Hashable, target: Any) -> None:
        """Load the snapshot into `target`. It may be of a state dict or of a whole object.

        A module, an optimizer or a tensor is written in place, with no second copy of the state.
        For any other target, `load_state_dict` is called with a new copy.

        Raises:
            ValueError: The keys, shapes or dtypes differ. Nothing has been changed.
        """
        with self._lock_and_pause_gc():
            _restore.restore(self._find(key), self._blobs, target)

    def state_dict(self) -> dict[str, Any]:
        """Return the keys and a copy of each stored object, on the CPU.

        It loads with `weights_only=True` if the keys and the objects would.
        """
        with self._lock_and_pause_gc():
            keys = self._own_keys()
            return {"version": _STATE_VERSION, "keys": keys, "snapshots": self._export(keys)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Replace the contents by those of a state. If that fails, the cacher is unchanged."""
        if state_dict.get("version") != _STATE_VERSION or "keys" not in state_dict:
            raise ValueError(
                f"Expected the state_dict() of a StateCacher, version {_STATE_VERSION}. If a later "
                "statecache wrote it, upgrade."
            )
        exported = dict(zip(state_dict["keys"], state_dict["snapshots"], strict=True))
        with self._lock_and_pause_gc():
            self._import(exported, replaced=self._own_keys())

    def close(self) -> None:
        """Delete every snapshot, and free the memory and the disk space."""
        with self._lock_and_pause_gc():
            self._snapshots.clear()
            self._blobs.finish_freeing()
            self._blobs = BlobStore()

    @property
    def nbytes(self) -> int:
        """The bytes that the snapshots take, in memory and on disk together."""
        return self._blobs.nbytes

    def __contains__(self, key: object) -> bool:
        return key in self._snapshots

    def __delitem__(self, key: Hashable) -> None:
        with self._changing():
            snapshot = self._find(key)
            del self._snapshots[key]
            self._blobs.release(snapshot.blobs)
            self._blobs.finish_freeing()

    def __iter__(self) -> Iterator[Hashable]:
        return iter(list(self._snapshots))

    def __len__(self) -> int:
        return len(self._snapshots)

    def __bool__(self) -> bool:
        return True  # Even when empty, because callers use `if self.cacher:` to test for None.

    def __enter__(self) -> "StateCacher":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        with self._lock_and_pause_gc():
            state = {k: v for k, v in vars(self).items() if k not in ("_blobs", "_lock", "_pid")}
            state["pickle_module"] = (self.pickle_module or pickle).__name__
            numbers: dict[Blob, int] = {}
            state["_snapshots"] = []
            for key, snapshot in self._snapshots.items():
                blobs = [numbers.setdefault(blob, len(numbers)) for blob in snapshot.blobs]
                items = list(map(encode_item, snapshot.items))
                state["_snapshots"].append((key, vars(snapshot) | {"blobs": blobs, "items": items}))
            contents = [bytes(self._blobs.read(blob)) for blob in numbers]
            return state | {"_contents": contents, _VERSION_KEY: _VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        version = state.get(_VERSION_KEY, 1)
        if version > _VERSION:
            raise ValueError(
                f"This StateCacher was pickled in format {version}, but this statecache reads "
                f"only up to format {_VERSION}. Upgrade statecache."
            )
        is_restricted = _torch_compat.is_loading_weights_only()
        # No entry may hide a method, or it could turn the restriction off.
        vars(self).update({k: v for k, v in state.items() if not hasattr(type(self), k)})
        vars(self).pop(_VERSION_KEY, None)
        vars(self).pop("_contents", None)
        self._start_empty()
        self.pickle_module = _import_pickle_module(state["pickle_module"], is_restricted)
        if is_restricted:
            # Store each object anew, so that no pickle from the file is left to run later.
            scratch = BlobStore()
            for key, snapshot in _snapshots_in(state, scratch):
                self._import({key: _snapshot.load_restricted(snapshot, scratch)}, replaced=[key])
                scratch.release(snapshot.blobs)
            return
        with self._changing():
            self._snapshots.update(_snapshots_in(state, self._blobs))
            self._blobs.release(())

    def _start_empty(self) -> None:
        self._snapshots: dict[Hashable, Snapshot] = {}
        self._blobs = BlobStore()
        self._lock = threading.RLock()
        self._pid = os.getpid()

    def _own_keys(self) -> list[Hashable]:
        return [key for key in self._snapshots if not _is_private(key)]

    def _take(self, obj: object, module: Any = None, protocol: int | None = None) -> Snapshot:
        if self.in_memory:
            return _snapshot.take(obj, self._blobs, None, pickle.HIGHEST_PROTOCOL)
        protocol = self.pickle_protocol if protocol is None else protocol
        return _snapshot.take(obj, self._blobs, module or self.pickle_module or pickle, protocol)

    def _export(self, keys: Iterable[Hashable]) -> list[dict[str, Any]]:
        with self._lock_and_pause_gc():
            return _snapshot.export(list(map(self._find, keys)), self._blobs)

    def _import(self, exported: Mapping[Any, Any], replaced: Iterable[Hashable]) -> None:
        """Store what `_export` gave, and drop the keys in `replaced`, all in one step."""
        with self._changing():
            new = {
                key: _snapshot.on_devices(self._take(each["value"]), each["devices"])
                for key, each in exported.items()
            }
            kept = dict(self._snapshots)
            old = [kept.pop(key) for key in replaced if key in kept]
            self._snapshots = kept | new
            self._blobs.release(blob for snapshot in old for blob in snapshot.blobs)

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """After a failure or Ctrl-C at any point, derive the accounts from the snapshots again."""
        with self._lock_and_pause_gc():
            try:
                yield
            except BaseException:
                self._blobs.recount(b for each in self._snapshots.values() for b in each.blobs)
                raise

    def _find(self, key: Hashable) -> Snapshot:
        if key not in self._snapshots:
            raise KeyError(f"Nothing is stored under {key!r}. The keys are {list(self)!r:.200}.")
        return self._snapshots[key]

    @contextlib.contextmanager
    def _lock_and_pause_gc(self) -> Iterator[None]:
        """Hold the lock, and pause the garbage collector, which can take longer than the work."""
        if self._pid != os.getpid():
            # After a fork, the lock may be held by a thread that does not exist in the child.
            self._lock = threading.RLock()
            self._pid = os.getpid()
        with self._lock:
            self._blobs.limit = self._max_memory if self.in_memory else 0
            self._blobs.folder = os.path.expanduser(self.cache_dir)
            was_enabled = gc.isenabled()
            try:
                gc.disable()
                yield
            finally:
                if was_enabled:
                    gc.enable()


def _snapshots_in(state: dict[str, Any], store: BlobStore) -> Iterator[tuple[Hashable, Snapshot]]:
    """Yield the keys and snapshots of a pickled cacher, and add their bytes to `store`."""
    for key, fields in state["_snapshots"]:
        views = (memoryview(bytearray(state["_contents"][number])) for number in fields["blobs"])
        blobs = store.add((view, 0) for view in views)
        is_first_version = state.get(_VERSION_KEY, 1) == 1
        items = fields["items"] if is_first_version else list(map(decode_item, fields["items"]))
        yield key, Snapshot(**fields | {"blobs": blobs, "items": items})


def _import_pickle_module(name: str, is_restricted: bool) -> ModuleType:
    if is_restricted and name not in sys.modules and name not in ("cloudpickle", "dill"):
        raise pickle.UnpicklingError(
            f"This StateCacher uses the pickle module {name!r}, which weights_only=True does not "
            "import. If you trust that module, import it before the load."
        )
    return importlib.import_module(name)


def _as_bytes(size: int | str) -> int:
    match = _SIZE.fullmatch(str(size))
    if match is None:
        raise ValueError(
            f"max_memory must be a number of bytes, or a string such as '4GB' or '512MiB'; "
            f"got {size!r}."
        )
    power = " kmgt".index((match[2] or " ").lower())
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)
