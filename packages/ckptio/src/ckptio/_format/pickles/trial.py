"""Find out at `save` what `weights_only=True` would refuse at `restore`."""

import io
import pickle
import re
from typing import Any

import torch

from ckptio._base import torch_compat
from ckptio._base.errors import printable
from ckptio._base.memory import Capture
from ckptio._format.pickles.hardening import restricted_unpickler
from ckptio._format.pickles.opcodes import PROTOCOL
from ckptio._format.pickles.pickling import PICKLING_ERRORS, capture, find_culprit
from ckptio._format.pickles.scan import LARGE_BYTES


class _SkeletonPickler(pickle.Pickler):
    """Leaves out what is always allowed and would cost time: tensors, storages, long strings."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, PROTOCOL)
        self.left_out: list[object] = []

    def persistent_id(self, obj: Any) -> tuple[str, int] | None:
        is_long = type(obj) in (bytes, str) and len(obj) > LARGE_BYTES
        if is_long or (type(obj) in (torch.Tensor, torch.nn.Parameter) and not obj.__dict__):
            self.left_out.append(obj)
        elif isinstance(obj, torch.UntypedStorage):
            self.left_out.append(torch_compat.typed(obj, torch.uint8))
        elif isinstance(obj, torch.TypedStorage):
            self.left_out.append(obj)
        else:
            return None
        return "storage", len(self.left_out) - 1  # The only form of id that every torch accepts.


def capture_loadable(state: dict[str, Any], first_key: int = 0) -> Capture:
    """Capture `state`, and raise as `require_loadable` does. Only unusual values are tried."""
    unusual: list[object] = []
    captured = capture(state, unusual, first_key)
    if unusual and refusal_of(unusual) is not None:
        require_loadable(state)
    return captured


def require_loadable(state: dict[str, Any]) -> None:
    """Raise a `TypeError` that names the first value which torch's restricted unpickler refuses."""
    reason = refusal_of(state)
    if reason is None:
        return
    place = find_culprit(state, lambda value: refusal_of(value) is not None, root="state")
    blocked = re.search(r"GLOBAL (\S+)", reason)
    cause = f"it needs {blocked[1]}" if blocked else reason
    raise TypeError(
        printable(
            f"{place} could be saved but not restored under weights_only=True: {cause}. Save a "
            "plain value for it, such as float(x), str(x), x.tolist() or vars(x); or allow its "
            "class with torch.serialization.add_safe_globals; or pass weights_only=False to the "
            "manager."
        )
    )


def refusal_of(obj: object) -> str | None:
    """Run the real unpickler, because no list says everything that it refuses."""
    file = io.BytesIO()
    pickler = _SkeletonPickler(file)
    try:
        pickler.dump(obj)
    except PICKLING_ERRORS:
        return None  # The save itself will report this.
    unpickler = restricted_unpickler(file.getvalue())
    unpickler.persistent_load = lambda saved_id: pickler.left_out[saved_id[1]]
    try:
        with torch_compat.rebuilding_tensors(None, weights_only=False):
            unpickler.load()
    except pickle.UnpicklingError as error:
        return str(error)
    return None
