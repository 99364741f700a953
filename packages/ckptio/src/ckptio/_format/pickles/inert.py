"""Take a pickle apart and put it together again, without importing or calling anything in it.

Every class and function that it names becomes a stand-in that only records how it was used. This
builds no real object: whatever is to be loaded goes through torch's own unpickler afterwards.
"""

import copyreg
import hashlib
import io
import pickle
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ckptio._format.pickles.scan import Claim, claim_of

_NEW_OBJECT: Any = copyreg.__newobj__  # type: ignore[attr-defined]


class Global(type):
    """Stands for a class or a function. It is a type itself, as pickle's NEWOBJ demands one."""

    module: str
    name: str

    def __call__(cls, *args: object) -> "Call":
        return Call(cls, args)

    def __repr__(cls) -> str:
        return f"{cls.module}.{cls.name}"


class Call:
    """Stands for the object that a call would return, with what the pickle then puts into it."""

    def __init__(self, function: Any, args: tuple[Any, ...], *, is_new: bool = False) -> None:
        self.function = function
        self.args = args
        self.is_new = is_new
        self.state: Any = None
        self.elements: list[Any] = []
        self.entries: dict[Any, Any] = {}

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Pose as an instance, since a pickler checks that of what it makes by NEWOBJ."""
        return self.function if self.is_new else Call

    def __call__(self, *args: object) -> "Call":
        return Call(self, args)

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None:
        self.entries[key] = value

    def append(self, element: object) -> None:
        self.elements.append(element)

    def extend(self, elements: Iterable[object]) -> None:
        self.elements.extend(elements)


@dataclass(frozen=True, eq=False)
class StorageRef:
    """Stands for a storage; `fields` is its id in the pickle of `file`."""

    fields: tuple[Any, ...]
    claim: Claim
    file: str = ""

    @property
    def identity(self) -> tuple[str, str]:
        return self.file, self.claim.key

    def __setstate__(self, state: object) -> None:
        raise pickle.UnpicklingError("this value has no state")


@dataclass(frozen=True, eq=False, repr=False)
class LargeValue:
    """Stands for a long string, which stays in the pickle as its `opcode`."""

    opcode: memoryview

    def __repr__(self) -> str:
        digest = hashlib.sha256(self.opcode).hexdigest()[:16]
        return f"<{len(self.opcode):,} bytes, SHA-256 {digest}>"

    __setstate__ = StorageRef.__setstate__


def _new(cls: Global, *args: object, **keywords: object) -> Call:
    if keywords:
        return Call(global_named("copyreg", "__newobj_ex__"), (cls, args, keywords))
    return Call(cls, args, is_new=True)


def global_named(module: str, name: str) -> Global:
    return Global("StandIn", (), {"module": module, "name": name, "__new__": _new})


class _Unpickler(pickle.Unpickler):
    file: str
    large: list[LargeValue]

    def find_class(self, module: str, name: str) -> Any:
        # State dicts are OrderedDicts, and must be real for their keys to be looked up.
        return (
            OrderedDict
            if (module, name) == ("collections", "OrderedDict")
            else global_named(module, name)
        )

    def persistent_load(self, fields: Any) -> Any:
        if isinstance(fields, int):
            return self.large[fields]
        if fields[0] == "module":  # Files from before torch 1.6 attach its source to a class.
            return fields[1]
        _, storage_class, key, _, numel, *_ = fields
        return StorageRef(fields, claim_of(storage_class.name, key, numel), self.file)


def take_apart(pickled: bytes, file: str = "", large: Sequence[slice] = ()) -> Any:
    """Return the tree of stand-ins for a pickle that `scan` has passed, or raise `ValueError`."""
    view = memoryview(pickled)
    parts: list[bytes | memoryview] = []
    end = 0
    for number, span in enumerate(large):
        parts += (
            view[end : span.start],
            pickle.BININT + number.to_bytes(4, "little"),
            pickle.BINPERSID,
        )
        end = span.stop
    rest = b"".join([*parts, view[end:]]) if large else pickled
    unpickler = _Unpickler(io.BytesIO(rest), encoding="utf-8")
    unpickler.file = file
    unpickler.large = [LargeValue(view[span]) for span in large]
    try:
        return unpickler.load()
    except (pickle.UnpicklingError, TypeError, AttributeError, LookupError, EOFError) as error:
        raise ValueError(f"the pickle can't be followed: {error}") from error


# Python's own pickler, as the compiled one insists on importing each name that it writes.
class _Pickler(pickle._Pickler):
    write: Callable[[bytes], object]
    _write_large_bytes: Callable[[bytes, memoryview], None]
    memoize: Callable[[object], None]
    memo: Any
    rename: Callable[[StorageRef], tuple[Any, ...]]

    def persistent_id(self, obj: object) -> tuple[Any, ...] | None:
        return self.rename(obj) if isinstance(obj, StorageRef) else None

    def save(self, obj: object, save_persistent_id: bool = True) -> None:
        if isinstance(obj, LargeValue) and id(obj) not in self.memo:
            self._write_large_bytes(b"", obj.opcode)
            self.memoize(obj)
        else:
            super().save(obj, save_persistent_id)  # type: ignore[misc]

    def reducer_override(self, obj: object) -> Any:
        if not isinstance(obj, Call):
            return NotImplemented
        function = obj.function
        args = obj.args
        if obj.is_new:
            args = (function, *args)
            function = _NEW_OBJECT
        return function, args, obj.state, iter(obj.elements), iter(obj.entries.items())

    def save_global(self, obj: Any, name: str | None = None) -> None:
        if isinstance(obj, Global):
            self.write(pickle.GLOBAL + f"{obj.module}\n{obj.name}\n".encode())
            self.memoize(obj)
        else:
            super().save_global(obj, name)  # type: ignore[misc]


def put_together(
    tree: object, protocol: int, rename: Callable[[StorageRef], tuple[Any, ...]]
) -> bytes:
    """Pickle a tree of stand-ins as what they stand for; `rename` gives each storage's id."""
    file = io.BytesIO()
    pickler = _Pickler(file, protocol)
    pickler.rename = rename
    pickler.dump(tree)
    return file.getvalue()


def protocol_of(pickled: bytes) -> int:
    """Return the protocol in which to write parts of a pickle: its own, and at least torch's."""
    return max(pickled[1], 2) if pickled.startswith(pickle.PROTO) else 2
