"""Split an object into a pickle and the storages that it refers to, as `torch.save` does."""

import pickle
import types
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ckptio._base import torch_compat
from ckptio._base.errors import printable
from ckptio._base.memory import Blob, Capture, DeviceBytes, view_of
from ckptio._format.pickles.opcodes import MARKER, PROTOCOL, StorageId, splice

# The restricted unpickler takes any value of these types, and any int that pickles as LONG1.
_ALWAYS_LOADABLE = frozenset({str, bool, float, type(None), dict, list, OrderedDict})
_LONG1_LIMIT = 1 << 2000
_CPU = torch.device("cpu")
_BYTE_CLASSES = {torch.UntypedStorage, torch_compat.STORAGE_CLASSES[torch.uint8]}
PICKLING_ERRORS = (pickle.PicklingError, TypeError, AttributeError)


class _Pickler(pickle.Pickler):
    def __init__(self, chunks: list[bytes], first_key: int) -> None:
        super().__init__(types.SimpleNamespace(write=chunks.append), PROTOCOL)
        self._first_key = first_key
        self.blobs: list[Blob] = []
        # By id(): torch keeps one Python object per storage, and the blob keeps that alive.
        self._ids: dict[int, StorageId] = {}
        self.tensors: list[tuple[torch.Tensor, StorageId]] = []  # One for each marker.
        self.unusual: list[object] = []
        self._tuples: dict[int, object] = {}

    def persistent_id(self, obj: Any) -> StorageId | int | None:
        kind = type(obj)
        if kind in _ALWAYS_LOADABLE or (kind is int and abs(obj) < _LONG1_LIMIT):
            return None
        if kind is torch.Tensor and torch_compat.is_plain(obj):
            dtype = obj.dtype
            storage = obj.untyped_storage()
            self.tensors.append(
                (obj, self._identify(storage, dtype, torch_compat.STORAGE_CLASSES[dtype]))
            )
            return MARKER
        if obj is OrderedDict or (kind is tuple and not (obj and id(obj) in self._tuples)):
            # One that comes again may contain itself, which is refused.
            self._tuples[id(obj)] = obj
            return None
        if isinstance(obj, torch.UntypedStorage):
            return self._identify(obj, torch.uint8, torch.UntypedStorage)
        if isinstance(obj, torch.TypedStorage):
            storage_class = torch_compat.STORAGE_CLASSES.get(obj.dtype)
            if storage_class is None:
                raise TypeError(f"torch's file format has no place for {obj.dtype}")
            return self._identify(torch_compat.untyped(obj), obj.dtype, storage_class)
        self.unusual.append(obj)
        return None

    def _identify(
        self, storage: torch.UntypedStorage, dtype: torch.dtype, storage_class: type
    ) -> StorageId:
        """Return the id that the pickle gives `storage`, and note its bytes the first time."""
        known = self._ids.get(id(storage))
        if known is not None:
            _, known_class, key, location, numel = known
            if known_class is storage_class or {known_class, storage_class} == _BYTE_CLASSES:
                return known
            if numel == 0:
                return "storage", storage_class, key, location, 0
            raise RuntimeError(
                "Two tensors view the same memory as different dtypes, which torch's file format "
                f"can't hold. Save a clone() of the {dtype} one."
            )
        element_size = torch_compat.ELEMENT_SIZES[dtype]
        numel = storage.nbytes() // element_size
        # torch.load refuses a record that ends in part of an element.
        nbytes = numel * element_size
        key = str(self._first_key + len(self.blobs))
        if storage.device == _CPU:
            location = "cpu"
            self.blobs.append(view_of(storage, nbytes))
        else:
            location = torch_compat.location_tag(storage)
            self.blobs.append(DeviceBytes(storage, nbytes))
        new = "storage", storage_class, key, location, numel
        self._ids[id(storage)] = new
        return new


def capture(obj: object, unusual: list[object] | None = None, first_key: int = 0) -> Capture:
    """Pickle `obj`. No tensor is copied: the result points at live memory.

    Each object in it that `weights_only=True` might refuse is appended to `unusual`. The storages
    are numbered from `first_key`, so that a second pickle can share an archive with the first.
    """
    try:
        return _capture(obj, unusual, first_key)
    except PICKLING_ERRORS as error:
        if type(error) not in PICKLING_ERRORS:
            raise
        place = find_culprit(obj, fails_to_pickle)
        message = f"{place} can't be pickled: {error}. Leave it out, or save plain values for it."
        raise type(error)(printable(message)) from error


def _capture(obj: object, unusual: list[object] | None = None, first_key: int = 0) -> Capture:
    chunks: list[bytes] = []
    pickler = _Pickler(chunks, first_key)
    pickler.dump(obj)
    if unusual is not None:
        unusual += pickler.unusual
    tensors = pickler.tensors
    blobs = pickler.blobs
    first_slot = len(pickler.memo.copy())
    del pickler  # Its memo holds several copies of a NumPy array or a bytes object.
    pickled = b"".join(chunks)
    chunks.clear()
    return Capture(splice(pickled, tensors, first_slot), blobs)


def fails_to_pickle(obj: object) -> bool:
    try:
        _capture(obj)
    except PICKLING_ERRORS:
        return True
    return False


def find_culprit(obj: object, is_bad: Callable[[object], bool], root: str = "checkpoint") -> str:
    """Name the innermost bad value in nested dicts and lists, as `checkpoint['a'][0]`."""
    place = root
    seen = set()
    while isinstance(obj, (Mapping, list, tuple)):
        seen.add(id(obj))
        items = obj.items() if isinstance(obj, Mapping) else enumerate(obj)
        found = next((item for item in items if id(item[1]) not in seen and is_bad(item[1])), None)
        if found is None:
            break
        place = f"{place}[{found[0]!r}]"
        obj = found[1]
    return place
