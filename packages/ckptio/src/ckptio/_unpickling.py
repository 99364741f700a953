"""Rebuild the object in an archive, with torch's restricted unpickler or with Python's own."""

import contextlib
import io
import pickle
import re
from typing import Any

from ckptio import _torch_compat, _zip
from ckptio._errors import CorruptCheckpointError, damaged, printable
from ckptio._reader import Reader
from ckptio._scan import Claim, scan
from ckptio._storages import MapLocation, Storages

_TRUST_ADVICE = "pass weights_only=False, which lets the file run any code"


class _TrustingUnpickler(pickle.Unpickler):
    """Python's unpickler, taught the names that old checkpoints use."""

    persistent_load: Any

    def find_class(self, module: str, name: str) -> Any:
        if module in ("torch", "torch.cuda") and name.endswith("Storage"):
            with contextlib.suppress(KeyError):
                return _torch_compat.storage_type(name)
        return super().find_class("torch._tensor" if module == "torch.tensor" else module, name)


def unpickle(reader: Reader, map_location: MapLocation, *, weights_only: bool) -> Any:
    pickled = reader.read(reader.records[_zip.PICKLE_RECORD])
    if weights_only:
        unpickler = _torch_compat.restricted_unpickler(pickled)
    else:
        unpickler = _TrustingUnpickler(io.BytesIO(pickled), encoding="utf-8")
    unpickler.persistent_load = Storages(reader, map_location).persistent_load
    try:
        with _torch_compat.rebuilding_tensors(map_location, weights_only=weights_only):
            return unpickler.load()
    except CorruptCheckpointError:
        raise
    except Exception as error:
        scan_archive(reader)  # Without a checksum, this is the first sign of a damaged pickle.
        if weights_only and isinstance(error, pickle.UnpicklingError):
            raise refusal(reader.name, error) from None
        raise


def refusal(name: str, error: pickle.UnpicklingError) -> pickle.UnpicklingError:
    """Reword a refusal by torch's restricted unpickler: the file, the class and the ways out."""
    reason = str(error)
    blocked = re.search(r"GLOBAL (\S+)", reason)
    if blocked is None:
        reason = reason.rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
        problem = f"is refused by weights_only=True: {reason}. If you trust it, {_TRUST_ADVICE}."
    elif "is blocked" in reason:
        problem = (
            f"needs {blocked[1]}, which weights_only=True never allows. If you trust the file, "
            f"{_TRUST_ADVICE}."
        )
    else:
        problem = (
            f"needs {blocked[1]}, which weights_only=True does not allow. If you trust the file, "
            f"load it inside `with torch.serialization.safe_globals([{blocked[1]}]):`, or "
            f"{_TRUST_ADVICE}."
        )
    return pickle.UnpicklingError(printable(f"{name} {problem}"))


def scan_archive(reader: Reader) -> list[Claim]:
    """Return the storages that an archive's pickle names, without unpickling it."""
    try:
        return scan(reader.read(reader.records[_zip.PICKLE_RECORD]))
    except ValueError as error:
        raise damaged(reader.name, "is not a whole pickle", _zip.PICKLE_RECORD) from error
