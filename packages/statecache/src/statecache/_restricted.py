"""Unpickle a snapshot with no more rights than `torch.load(weights_only=True)` gives.

torch's own restricted unpickler reads only protocol 2, and snapshots in memory use a later one.
"""

import collections
import inspect
import pickle
from collections.abc import Callable
from typing import Any, ClassVar

from statecache import _torch_compat

# The unpickler that is written in C has no way to check an opcode before it runs.
_PythonUnpickler: Any = pickle._Unpickler


def _is_code(value: object) -> bool:
    return inspect.isclass(value) or inspect.isroutine(value)


def _checked(
    opcode: bytes, find: Callable[[Any], object], is_allowed: Callable[[object], bool]
) -> dict[int, Callable[[Any], None]]:
    """Return a handler for `opcode` that first checks the object on which it works."""

    def handle(unpickler: Any) -> None:
        if not is_allowed(target := find(unpickler)):
            raise pickle.UnpicklingError(
                f"A snapshot in this StateCacher calls or changes a {type(target).__name__}, "
                "which weights_only=True does not allow."
            )
        _PythonUnpickler.dispatch[opcode[0]](unpickler)

    return {opcode[0]: handle}


def _is_dict(value: object) -> bool:
    return isinstance(value, dict)


def _is_list(value: object) -> bool:
    return isinstance(value, list | collections.deque)


class Unpickler(_PythonUnpickler):  # type: ignore[misc]
    """Knows only the classes and functions that torch allows now, and never changes one."""

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = {
        **_PythonUnpickler.dispatch,
        **_checked(pickle.REDUCE, lambda self: self.stack[-2], _is_code),
        **_checked(pickle.BUILD, lambda self: self.stack[-2], lambda value: not _is_code(value)),
        **_checked(pickle.SETITEM, lambda self: self.stack[-3], _is_dict),
        **_checked(pickle.SETITEMS, lambda self: self.metastack[-1][-1], _is_dict),
        **_checked(pickle.APPEND, lambda self: self.stack[-2], _is_list),
        **_checked(pickle.APPENDS, lambda self: self.metastack[-1][-1], _is_list),
    }

    def find_class(self, module: str, name: str) -> Any:
        return _torch_compat.allowed_global(module, name)

    def get_extension(self, code: int) -> None:
        # Python's cache of these would skip `find_class`.
        raise pickle.UnpicklingError("weights_only=True does not allow copyreg's extension codes.")
