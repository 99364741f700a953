"""Close the hole in the restricted unpickler of torch before 2.10 (CVE-2026-24747).

It lets a pickle assign to the items of any object, such as a tensor or a storage. The other half of
that hole is a storage that is larger than its record, which `find_record` refuses.
"""

import io
import pickle
import pickletools
import weakref
from typing import Any

from ckptio._base import torch_compat


def restricted_unpickler(pickled: bytes) -> Any:
    """Return the unpickler behind `weights_only=True`, which honours `safe_globals`."""
    if torch_compat.CHECKS_ITEM_TARGETS:
        return torch_compat.restricted_unpickler(io.BytesIO(pickled), pickled)
    file = _GuardedPickle(pickled)
    unpickler = torch_compat.restricted_unpickler(file, pickled)
    file.unpickler = weakref.proxy(unpickler)  # A cycle would keep the tensors in its memo.
    return unpickler


class _GuardedPickle(io.BytesIO):
    """Parses its opcodes one ahead of the unpickler, and checks the target of each assignment."""

    unpickler: Any

    def __init__(self, pickled: bytes) -> None:
        super().__init__(pickled)
        self._ahead = io.BytesIO(pickled)
        self._opcodes = pickletools.genops(self._ahead)

    def read(self, size: int | None = -1) -> bytes:
        if size == 1 and self.tell() == self._ahead.tell():
            name = next(self._opcodes)[0].name
            if name.startswith("SETITEM"):
                target = torch_compat.item_target(self.unpickler, has_mark=name == "SETITEMS")
                if not isinstance(target, dict):
                    raise pickle.UnpicklingError(f"Can't set an item of a {type(target).__name__}")
        return super().read(size)
