"""Rebuild the object in an archive, with torch's restricted unpickler or with Python's own."""

import collections
import contextlib
import io
import pickle
import re
from collections.abc import Callable
from typing import IO, Any, TypeAlias

import torch

from ckptio._base import torch_compat
from ckptio._base.errors import CorruptCheckpointError, damaged, printable, unreadable
from ckptio._base.trees import KeyPath
from ckptio._format.pickles import inert
from ckptio._format.pickles.hardening import restricted_unpickler
from ckptio._format.pickles.keys import prune
from ckptio._format.pickles.lifting import PlainTensor, lift
from ckptio._format.pickles.scan import Claim, Scan, scan
from ckptio._format.pickles.storages import MapLocation, MapRecord, Storages, find_record
from ckptio._format.zip import spec
from ckptio._format.zip.reader import Reader
from ckptio._storage.streams import reading

_TRUST_ADVICE = "pass weights_only=False, which lets the file run any code"
# What dense tensors and plain values are rebuilt from. Any other class can raise by itself.
_BUILT_IN = {"torch", "torch._utils", "torch.storage", "__builtin__", "collections", "_codecs"}

# Returns stand-ins for those plain tensors that are not to be read yet, by their numbers.
Defer: TypeAlias = Callable[[Storages, list[PlainTensor]], dict[int, torch.Tensor]]


class _TrustingUnpickler(pickle.Unpickler):
    """Python's unpickler, taught the names that old checkpoints use."""

    persistent_load: Any

    def find_class(self, module: str, name: str) -> Any:
        if module in ("torch", "torch.cuda") and name.endswith("Storage"):
            with contextlib.suppress(KeyError):
                return torch_compat.storage_type(name)
        return super().find_class("torch._tensor" if module == "torch.tensor" else module, name)


def unpickle(
    reader: Reader,
    map_location: MapLocation = None,
    *,
    weights_only: bool = True,
    keys: list[KeyPath] | None = None,
    map_record: MapRecord | None = None,
    defer: Defer | None = None,
    record: str = spec.PICKLE_RECORD,
) -> Any:
    """Rebuild the object, or with `keys` only those parts of it, reading no other storage."""
    pickled = read_pickle(reader, record)
    storages = Storages(reader, map_location, map_record)
    refs = None
    if keys is not None:
        pickled, refs = pruned_pickle(reader.name, pickled, keys)
    pickled, tensors = lift(pickled)
    deferred = defer(storages, tensors) if defer else {}
    wanted = reader.unread if refs is None else [find_record(reader, ref.claim) for ref in refs]
    reader.expect(wanted, counted=not map_record)
    in_order = storages.tensors(tensors, deferred)

    def persistent_load(storage_id: Any) -> object:
        is_lifted = type(storage_id) is tuple and not storage_id
        tensor = next(in_order, None) if is_lifted else None
        return storages.persistent_load(storage_id) if tensor is None else tensor

    if weights_only:
        unpickler = restricted_unpickler(pickled)
    else:
        unpickler = _TrustingUnpickler(io.BytesIO(pickled), encoding="utf-8")
    unpickler.persistent_load = persistent_load
    try:
        with torch_compat.rebuilding_tensors(map_location, weights_only=weights_only):
            return unpickler.load()
    except CorruptCheckpointError:
        raise
    except Exception as error:
        pickled = read_pickle(reader, record)
        found = _scan(reader.name, io.BytesIO(pickled), len(pickled))
        if weights_only and isinstance(error, pickle.UnpicklingError):
            raise refusal(reader.name, error) from None
        # A pickle that has passed its checksum is as it was saved, so the cause lies elsewhere.
        if not (reader.verifies and reader.has_checksum(reader.records[record])):
            raise_if_damaged(error, found, reader.name, map_location)
        raise


def raise_if_damaged(error: Exception, found: Scan, name: str, map_location: MapLocation) -> None:
    """Judge an error from a pickle with no checksum: it is damage if nothing else took part."""
    stays_on_cpu = found.locations <= {"cpu"} and map_location in (None, "cpu")
    is_of_machine = isinstance(error, (MemoryError, OSError, Warning))
    if stays_on_cpu and found.modules <= _BUILT_IN and not is_of_machine:
        fact = f"it describes no valid object ({type(error).__name__}: {str(error)[:200]})"
        raise damaged(name, fact) from error


def refusal(
    name: str, error: pickle.UnpicklingError, advice: str = _TRUST_ADVICE
) -> pickle.UnpicklingError:
    """Reword a refusal by torch's restricted unpickler: the file, the class and the ways out."""
    reason = str(error)
    blocked = re.search(r"GLOBAL (\S+)", reason)
    if blocked is None:
        reason = reason.rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
        problem = f"is refused by weights_only=True: {reason}. If you trust it, {advice}."
    elif "is blocked" in reason:
        problem = (
            f"needs {blocked[1]}, which weights_only=True never allows. If you trust the file, "
            f"{advice}."
        )
    else:
        problem = (
            f"needs {blocked[1]}, which weights_only=True does not allow. If you trust the file, "
            f"load it inside `with torch.serialization.safe_globals([{blocked[1]}]):`, or "
            f"{advice}."
        )
    return pickle.UnpicklingError(printable(f"{name} {problem}"))


def read_pickle(reader: Reader, record: str = spec.PICKLE_RECORD) -> bytes:
    if spec.TORCHSCRIPT_RECORD in reader.records:
        problem = "is a TorchScript archive, not a checkpoint. Open it with torch.jit.load."
        raise unreadable(reader.name, problem)
    return reader.read_alone(reader.records[record])


def claims_in(reader: Reader) -> list[Claim]:
    """Check an archive's pickle in bounded memory, and return the storages that it names."""
    record = reader.records[spec.PICKLE_RECORD]
    chunks = reader.chunks(record)
    try:
        return _scan(reader.name, reading(chunks), record.size).claims
    finally:
        collections.deque(chunks, maxlen=0)  # A checksum that fails says more than the scan.


def stand_ins(name: str, pickled: bytes) -> Any:
    """Return a file's object with an inert stand-in for all that is not plain data."""
    large = _scan(name, io.BytesIO(pickled), len(pickled)).large
    try:
        return inert.take_apart(pickled, name, large)
    except ValueError as error:
        raise damaged(name, "is not a pickle that torch wrote", spec.PICKLE_RECORD) from error


def _scan(name: str, file: IO[bytes], size: int) -> Scan:
    try:
        return scan(file, size)
    except ValueError as error:
        raise damaged(name, "is not a whole pickle", spec.PICKLE_RECORD) from error


def pruned_pickle(
    name: str, pickled: bytes, keys: list[KeyPath]
) -> tuple[bytes, list[inert.StorageRef]]:
    """Return a pickle of only the chosen parts, and the storages that it names."""
    refs: dict[str, inert.StorageRef] = {}

    def note(ref: inert.StorageRef) -> tuple[Any, ...]:
        refs.setdefault(ref.claim.key, ref)
        return ref.fields

    tree = prune(stand_ins(name, pickled), keys, name)
    return inert.put_together(tree, inert.protocol_of(pickled), note), list(refs.values())
