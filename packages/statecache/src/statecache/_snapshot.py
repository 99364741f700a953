"""Take a snapshot of an object, and rebuild copies of the object from it."""

import collections
import copy
import dataclasses
import importlib
import io
import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import torch

from statecache import _memory, _restricted, _torch_compat
from statecache._blobs import Blob, BlobStore, Source
from statecache._memory import CPU
from statecache._pickling import (
    Item,
    LazyTensorError,
    Path,
    SharedItem,
    StorageItem,
    TensorItem,
    TensorTable,
)

MapLocation: TypeAlias = (
    str | torch.device | Mapping[str, str] | Callable[[torch.UntypedStorage, str], Any] | None
)

_BYTES_PER_SYNC = 16 << 20


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A stored object. The field names are keys in a pickled cacher, so they must not change.

    Attributes:
        blobs: The bytes of each storage, followed by the object's pickle. For a module or an
            optimizer, the pickle of its state dict comes last.
        devices: The original device of each storage.
        items: The tensors, storages and functions that the pickles refer to by number.
        slots: The item number of each tensor that can be restored in place, by its key path.
        pickle_module: The name of the module that wrote the pickles.
        is_flat: Whether the state dict has nothing but the tensors in `slots`.
        deep_copy: A deep copy of an object that can't be pickled. The other fields are then unused.
    """

    blobs: list[Blob] = dataclasses.field(default_factory=list)
    devices: list[torch.device] = dataclasses.field(default_factory=list)
    items: list[Item] = dataclasses.field(default_factory=list)
    slots: dict[Path, int] = dataclasses.field(default_factory=dict)
    pickle_module: str = "pickle"
    is_flat: bool = False
    deep_copy: Any = None


def take(obj: object, store: BlobStore, module: Any, protocol: int) -> Snapshot:
    """Snapshot `obj`. If `module` is None, accept any object that `copy.deepcopy` can copy."""
    table = TensorTable(module, protocol)
    has_state = isinstance(obj, (torch.nn.Module, torch.optim.Optimizer))
    state = obj.state_dict() if has_state else obj  # type: ignore[attr-defined]
    flat_slots = table.add_flat(obj)
    try:
        pickles = [table.dump(obj), table.dump(state)] if has_state else [table.dump(obj)]
    except Exception as error:
        if module is not None or isinstance(error, LazyTensorError):
            raise
        return Snapshot(deep_copy=copy.deepcopy(obj))
    _memory.synchronize(set(table.devices))
    blobs = store.add(_sources(table, pickles))
    slots = flat_slots or table.slots(state)
    name = (module or pickle).__name__
    is_flat = isinstance(state, dict) and len(state) == len(slots)
    return Snapshot(blobs, table.devices, table.items, slots, name, is_flat)


def _sources(table: TensorTable, pickles: list[bytes]) -> Iterator[Source]:
    """Yield each storage's bytes. A GPU is waited for once for many small ones."""
    started: list[Source] = []
    copying: set[torch.device] = set()
    nbytes = 0
    for storage, device in zip(table.storages, table.devices, strict=True):
        if device is CPU:
            address = storage.data_ptr()
            source = _memory.view_at(address, storage.nbytes()), address
            if started:  # It must wait for the copies before it, to keep the order.
                started.append(source)
            else:
                yield source
            continue
        started.append((_memory.start_copy(storage), None))
        copying.add(device)
        nbytes += storage.nbytes()
        if nbytes >= _BYTES_PER_SYNC:
            _memory.synchronize(copying)
            yield from started
            started.clear()
            copying.clear()
            nbytes = 0
    _memory.synchronize(copying)
    yield from started
    for pickled in pickles:
        yield memoryview(bytearray(pickled)), None


def export(snapshots: list[Snapshot], store: BlobStore) -> list[dict[str, Any]]:
    """Return a copy of each object on the CPU, with its devices. Equal storages are copied once."""
    shared: dict[tuple[object, ...], torch.UntypedStorage] = {}
    return [
        {
            "value": _SharingRebuilder(snapshot, store, shared).load_object(),
            "devices": [str(device) for device in snapshot.devices],
        }
        for snapshot in snapshots
    ]


def load_restricted(snapshot: Snapshot, store: BlobStore) -> dict[str, Any]:
    """As `export`, for a snapshot from a file that is not trusted."""
    value = _RestrictedRebuilder(snapshot, store, CPU if snapshot.blobs else None).load_object()
    return {"value": value, "devices": [str(device) for device in snapshot.devices]}


def on_devices(snapshot: Snapshot, names: list[str]) -> Snapshot:
    """Give the snapshot of an exported object its original devices back."""
    if len(names) != len(snapshot.devices):
        return snapshot
    return dataclasses.replace(snapshot, devices=list(map(torch.device, names)))


class Rebuilder:
    """Builds one copy of a snapshot. Tensors that shared a storage also share one in the copy."""

    def __init__(
        self, snapshot: Snapshot, store: BlobStore, map_location: MapLocation = None
    ) -> None:
        self._snapshot = snapshot
        self._store = store
        self._map_location = map_location
        self._storages: dict[int, torch.UntypedStorage] = {}
        self._built: dict[int, Any] = {}

    def load_object(self) -> Any:
        """Return the object that was stored."""
        if self._snapshot.blobs:
            return self._unpickle(self._snapshot.blobs[len(self._snapshot.devices)])
        if self._map_location is not None:
            raise ValueError("map_location can't be applied to an object that can't be pickled.")
        return copy.deepcopy(self._snapshot.deep_copy)

    def load_state(self, given: Mapping[int, torch.Tensor]) -> Any:
        """Return the object's state dict, with the `given` tensors in place of copies."""
        self._built.update(given)
        obj = (
            self._unpickle(self._snapshot.blobs[-1]) if self._snapshot.blobs else self.load_object()
        )
        return obj.state_dict() if hasattr(obj, "state_dict") else obj

    def _unpickle(self, blob: Blob) -> Any:
        base = self._unpickler_class()
        unpickler = type("Unpickler", (base,), {"persistent_load": staticmethod(self._item)})
        try:
            return unpickler(io.BytesIO(self._store.read(blob))).load()
        finally:
            # Only the garbage collector frees a class. Until then it would keep the tensors alive.
            del unpickler.persistent_load  # type: ignore[attr-defined]

    def _unpickler_class(self) -> Any:
        module = importlib.import_module(self._snapshot.pickle_module)
        return getattr(module, "Unpickler", pickle.Unpickler)  # cloudpickle has none of its own.

    def _item(self, reference: int | str) -> Any:
        number = int(reference)
        if number not in self._built:
            self._built[number] = self._build(self._snapshot.items[number])
        return self._built[number]

    def _build(self, item: Item) -> Any:
        if isinstance(item, SharedItem):
            return item.value
        if item.storage not in self._storages:
            self._storages[item.storage] = self._storage(item.storage)
        storage = self._storages[item.storage]
        if isinstance(item, StorageItem):
            return storage if item.dtype is None else _torch_compat.typed(storage, item.dtype)
        tensor = view_in(storage, item)
        if item.is_parameter:
            return torch.nn.Parameter(tensor, item.requires_grad)
        return tensor.requires_grad_() if item.requires_grad else tensor

    def _storage(self, number: int) -> torch.UntypedStorage:
        blob = self._snapshot.blobs[number]
        device = self._snapshot.devices[number]
        mapping = self._map_location
        if callable(mapping):
            placed: torch.UntypedStorage | None = mapping(self._copy_to(CPU, blob), str(device))
            return self._copy_to(device, blob) if placed is None else placed
        if isinstance(mapping, Mapping):
            mapping = mapping.get(str(device))
        return self._copy_to(device if mapping is None else torch.device(mapping), blob)

    def _copy_to(self, device: torch.device, blob: Blob) -> torch.UntypedStorage:
        storage = torch.UntypedStorage(blob.nbytes, device=device)
        if device.type == "cpu":
            self._store.read_into(blob, _memory.view_at(storage.data_ptr(), blob.nbytes))
        elif blob.nbytes:
            _memory.as_tensor(storage).copy_(host_bytes(self._store, blob))
        return storage


class _RestrictedRebuilder(Rebuilder):
    def _unpickler_class(self) -> Any:
        return _restricted.Unpickler


class _SharingRebuilder(Rebuilder):
    """Takes storages from those of other snapshots. Within one, equal storages stay apart."""

    def __init__(
        self,
        snapshot: Snapshot,
        store: BlobStore,
        shared: dict[tuple[object, ...], torch.UntypedStorage],
    ) -> None:
        super().__init__(snapshot, store)
        self._shared = shared
        self._uses = collections.Counter[object]()
        # A torch file can't hold one storage under two dtypes.
        self._dtypes = {i.storage: i.dtype for i in snapshot.items if not isinstance(i, SharedItem)}

    def _storage(self, number: int) -> torch.UntypedStorage:
        blob = self._snapshot.blobs[number]
        self._uses[blob] += 1
        key = (blob, self._uses[blob], self._dtypes[number])
        if key not in self._shared:
            self._shared[key] = self._copy_to(CPU, blob)
        return self._shared[key]


def view_in(storage: torch.UntypedStorage, item: TensorItem) -> torch.Tensor:
    tensor = torch.empty(0, dtype=item.dtype, device=storage.device)
    return tensor.set_(storage, item.offset, item.shape, item.stride)


def host_bytes(store: BlobStore, blob: Blob) -> torch.Tensor:
    """Return a non-empty blob as a CPU tensor of bytes. The caller must only read it."""
    return _memory.as_tensor(store.read(blob))
