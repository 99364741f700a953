"""Give an unpickler the storages that it asks for, each on the device that it belongs on."""

import mmap
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch

from ckptio._base import memory, torch_compat
from ckptio._base.errors import damaged
from ckptio._base.staging import Staging
from ckptio._format.pickles.lifting import PlainTensor
from ckptio._format.pickles.scan import Claim
from ckptio._format.zip import spec
from ckptio._format.zip.index import Record
from ckptio._format.zip.reader import Reader

_LARGEST_ELEMENT = 16

MapLocation: TypeAlias = (
    str | torch.device | dict[str, str] | Callable[[torch.UntypedStorage, str], Any] | None
)

# Returns a record as a storage without reading it, or None if it has to be read.
MapRecord: TypeAlias = Callable[[Record], torch.UntypedStorage | None]


class Storages:
    """The storages of one archive. Each is read once, when it is first asked for."""

    def __init__(
        self, reader: Reader, map_location: MapLocation, map_record: MapRecord | None
    ) -> None:
        self._reader = reader
        self._restore = torch_compat.restorer(map_location)
        self._is_callback = callable(map_location)
        self._devices: dict[str, torch.device] = {}
        self._loaded: dict[str, torch.UntypedStorage] = {}
        self._staging: Staging | None = None
        self._is_swapped = is_swapped(reader)
        self._map_record = None if self._is_swapped else map_record

    def persistent_load(self, storage_id: Any) -> object:
        # Filled now, not later: rebuilding a nested or quantized tensor reads its storages.
        record, dtype, location = self._look_up(storage_id)
        return torch_compat.typed(self._get(record, dtype, location), dtype)

    def tensor(self, tensor: PlainTensor) -> torch.Tensor:
        record = find_record(self._reader, tensor.claim)
        return tensor.on(self._get(record, tensor.claim.dtype, tensor.location))

    def tensors(
        self, tensors: Sequence[PlainTensor], stand_ins: Mapping[int, torch.Tensor]
    ) -> Iterator[torch.Tensor]:
        """Yield each tensor, or the stand-in that has its number."""
        if self._reader.source.is_parallel:  # Any other is best read in the pickle's order.
            rest = (each for number, each in enumerate(tensors) if number not in stand_ins)
            self.preload(each for each in rest if self._stays_on_host(each.location))
        for number, tensor in enumerate(tensors):
            yield stand_ins[number] if number in stand_ins else self.tensor(tensor)

    def loaded(self, record: Record) -> torch.UntypedStorage | None:
        return self._loaded.get(record.name)

    def hollow(self, record: Record, location: str) -> torch.UntypedStorage:
        """Return a storage with no memory for a record, and let `map_location` see it."""
        return self._restore(torch.UntypedStorage(record.size, device="meta"), location)

    def preload(self, tensors: Iterable[PlainTensor]) -> None:
        """Read the storages of these tensors side by side, which is faster than one at a time."""
        if self._is_swapped or self._map_record:
            return
        fresh = {}
        for tensor in tensors:
            record = find_record(self._reader, tensor.claim)
            if record.name not in self._loaded and record.name not in fresh:
                fresh[record.name] = record, new_storage(record.size), tensor.location
        self._reader.read_many(
            (record, memory.view_of(storage, record.size)) for record, storage, _ in fresh.values()
        )
        for name, (_, storage, location) in fresh.items():
            self._loaded[name] = self._restore(storage, location)

    def _stays_on_host(self, location: str) -> bool:
        """A function may send each storage elsewhere, and must not meet them all at once."""
        return not self._is_callback and self._device_for(location).type == "cpu"

    def _get(self, record: Record, dtype: torch.dtype, location: str) -> torch.UntypedStorage:
        if record.name not in self._loaded:
            self._loaded[record.name] = self._load(record, dtype, location)
        return self._loaded[record.name]

    def _look_up(self, storage_id: Any) -> tuple[Record, torch.dtype, str]:
        try:
            _, storage_class, key, location, numel = storage_id
            dtype = torch.uint8 if storage_class is torch.UntypedStorage else storage_class.dtype
            if not isinstance(location, str):
                raise TypeError("the location is no string")
            return find_record(self._reader, Claim(key, dtype, numel)), dtype, location
        except (TypeError, ValueError, AttributeError, KeyError) as error:
            fact = "has a malformed storage id"
            raise damaged(self._reader.name, fact, spec.PICKLE_RECORD) from error

    def _load(self, record: Record, dtype: torch.dtype, location: str) -> torch.UntypedStorage:
        device = None if self._is_callback else self._device_for(location)
        if device is not None and device.type == "meta":
            return torch.UntypedStorage(record.size, device=device)
        if device is not None and memory.is_staged(device) and not self._is_swapped:
            return self._stream_to(device, record)
        storage = self._map_record(record) if self._map_record else None
        if storage is None:
            storage = read_storage(self._reader, record)
        if self._is_swapped:
            storage.byteswap(dtype)
        return self._restore(storage, location)

    def _device_for(self, location: str) -> torch.device:
        """Ask torch where a storage would go, by sending an empty one there."""
        if location not in self._devices:
            self._devices[location] = self._restore(torch.UntypedStorage(0), location).device
        return self._devices[location]

    def _stream_to(self, device: torch.device, record: Record) -> torch.UntypedStorage:
        storage = torch.UntypedStorage(record.size, device=device)
        target = memory.as_tensor(storage)
        self._staging = self._staging or Staging(device)
        done = 0
        for size in self._reader.stream(record, self._staging.view):
            target[done : done + size].copy_(self._staging.tensor[:size])
            done += size
        return storage


def new_storage(size: int) -> torch.UntypedStorage:
    # The slice can't be resized, so a tensor that claims more than its record holds fails.
    storage: torch.UntypedStorage = torch.UntypedStorage(size)[:]
    return storage


def read_storage(reader: Reader, record: Record) -> torch.UntypedStorage:
    storage = new_storage(record.size)
    reader.read_into(record, memory.view_of(storage, record.size))
    return storage


def mapping_whole_file(reader: Reader) -> MapRecord:
    """Return the function that gives each record as a part of one mapping of the file."""
    fd = reader.source.fd
    if fd is None:
        raise ValueError(f"mmap=True needs a local file, and {reader.name} is not one.")
    mapping = mmap.mmap(fd, 0, access=mmap.ACCESS_COPY)  # Changes stay out of the file.

    def map_record(record: Record) -> torch.UntypedStorage | None:
        if record.is_deflated or not record.size:
            return None
        start = reader.data_offset(record)
        if start % _LARGEST_ELEMENT:
            return None  # Zip tools don't align what they store.
        window = torch.frombuffer(mapping, dtype=torch.uint8, count=record.size, offset=start)
        return window.untyped_storage()

    return map_record


def find_record(reader: Reader, claim: Claim) -> Record:
    """Return the record of a storage, provided that it is there and has the size claimed."""
    name = f"{spec.STORAGE_FOLDER}{claim.key}"
    record = reader.records.get(name)
    if record is None:
        raise damaged(reader.name, "is missing", name)
    # Rounded down, as torch.save keeps the odd bytes of a storage that ends in part of an element.
    if record.size // torch_compat.ELEMENT_SIZES[claim.dtype] != claim.numel:
        fact = f"holds {record.size:,} bytes where the pickle claims {claim.nbytes:,}"
        raise damaged(reader.name, fact, name)
    return record


def is_swapped(reader: Reader) -> bool:
    """Tell whether the file's byte order is not this machine's."""
    return _byte_order(reader) != sys.byteorder


def _byte_order(reader: Reader) -> str:
    record = reader.records.get(spec.BYTE_ORDER_RECORD)
    if record is None:  # Files from before torch 2.1 don't say.
        setting = torch.serialization.get_default_load_endianness()
        assumed = "little" if setting is None else setting.name.lower()
        return sys.byteorder if assumed == "native" else assumed
    order = reader.read_alone(record).decode(errors="replace")
    if order not in ("little", "big"):
        raise damaged(reader.name, "names no byte order", record.name)
    return order
