"""List what a pickle names, by reading its opcodes in bounded memory and running none of them."""

import io
import pickletools
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

import torch

from ckptio._base import torch_compat

LARGE_BYTES = 1 << 20  # A longer string is passed over.
_LARGE = object()
_OPCODES = {opcode.code.encode("latin-1"): opcode for opcode in pickletools.opcodes}
_LENGTH_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_LINES = {"STRING", "UNICODE"}  # How protocol 0 writes a string.
# What is kept of the memo and of the stack. A storage's id needs far less.
_NAME_LENGTH = 256
_MEMO_ENTRIES = 1 << 17
_GROUP_VALUES = 8
_DEPTH = 1 << 16


class Claim(NamedTuple):
    """A storage as a pickle describes it."""

    key: str
    dtype: torch.dtype
    numel: int

    @property
    def nbytes(self) -> int:
        return self.numel * torch_compat.ELEMENT_SIZES[self.dtype]


@dataclass
class Scan:
    """What one pickle names.

    Attributes:
        claims: Its storages.
        locations: The devices that those were saved from.
        modules: The modules of its classes and functions.
        large: The span of each opcode that holds a large value.
    """

    claims: list[Claim] = field(default_factory=list)
    locations: set[str] = field(default_factory=set)
    modules: set[str] = field(default_factory=set)
    large: list[slice] = field(default_factory=list)


def scan(file: IO[bytes], size: int) -> Scan:
    """Read one pickle of up to `size` bytes. A broken one raises `ValueError`."""
    found = Scan()
    stack = _Stack(size)
    frame_end = 0
    try:
        while (opcode := _OPCODES[file.read(1)]).name != "STOP":
            argument, start = _read_argument(file, opcode)
            if opcode.name == "FRAME":
                frame_end = file.tell() + argument
                if frame_end > size:
                    raise ValueError("the pickle's frame is longer than the pickle")
                continue
            if argument is _LARGE and start >= frame_end:
                found.large.append(slice(start, file.tell()))
            stack.follow(opcode, argument)
            if opcode.name in ("GLOBAL", "STACK_GLOBAL", "INST"):
                found.modules.add(str(stack.last).partition(" ")[0])
            elif opcode.name == "BINPERSID" and stack.closed[:1] == ["storage"]:
                _, storage_class, key, location, numel, *_ = stack.closed
                if location is not None:
                    found.locations.add(str(location))
                if key is not None:  # Otherwise it has left the memo, so it was claimed before.
                    found.claims.append(claim_of(storage_class, key, numel))
    except (LookupError, TypeError, OverflowError) as error:
        raise ValueError("the pickle's opcodes don't fit together") from error
    return found


def claim_of(storage_class: str, key: str, numel: int) -> Claim:
    """Read the fields of a storage's id, with its class given by name."""
    if not isinstance(numel, int) or numel < 0:
        raise ValueError("a storage's size is not a non-negative integer")
    try:
        dtype = torch_compat.storage_type(str(storage_class).rpartition(" ")[2]).dtype
    except KeyError:  # UntypedStorage
        dtype = torch.uint8
    return Claim(str(key), dtype, numel)


def _read_argument(file: IO[bytes], opcode: pickletools.OpcodeInfo) -> tuple[Any, int]:
    """Return an opcode's argument; or `_LARGE`, and where the opcode starts."""
    form = opcode.arg
    if form is None:
        return None, 0
    if width := _LENGTH_BYTES.get(form.n):
        head = file.read(width)
        length = int.from_bytes(head, "little")
        if length <= LARGE_BYTES:
            return form.reader(io.BytesIO(head + file.read(length))), 0
        start = file.tell() - width - 1
        while length and (data := file.read(min(length, LARGE_BYTES))):
            length -= len(data)
        return _LARGE, start
    if form.n != pickletools.UP_TO_NEWLINE:
        return form.reader(file), 0
    line = file.readline(LARGE_BYTES)
    if opcode.name in _LINES and not line.endswith(b"\n"):
        start = file.tell() - len(line) - 1
        while line and not line.endswith(b"\n"):
            line = file.readline(LARGE_BYTES)
        return _LARGE, start
    if form.name.endswith("pair"):
        line += file.readline(LARGE_BYTES)
    return form.reader(io.BytesIO(line)), 0


class _Stack:
    """Follows the short literals that an unpickler would hold. Any other value counts as None.

    Attributes:
        last: The newest value.
        closed: The first values of the group that was last closed, as a storage's id is.
    """

    def __init__(self, size: int) -> None:
        self.last: Any = None
        self.closed: list[Any] = []
        self._previous: Any = None
        self._groups: list[list[Any]] = [[]]
        self._memo: dict[int, str] = {}
        self._size = size
        self._slots = 0

    def follow(self, opcode: pickletools.OpcodeInfo, argument: Any) -> None:
        name = opcode.name
        groups = self._groups
        if name.endswith("PUT") or name == "MEMOIZE":
            self._remember(self._slots if argument is None else argument)
            return
        if name == "MARK":
            if len(groups) > _DEPTH:
                raise ValueError("the pickle is nested too deeply")
            groups.append([])
            return
        if name.endswith("GET"):
            if not 0 <= argument < self._slots:
                raise ValueError("the pickle reads a memo slot that it has not filled")
            argument = self._memo.get(argument)
        elif name == "STACK_GLOBAL":
            argument = f"{self._previous} {self.last}"
            if len(groups[-1]) < _GROUP_VALUES:
                del groups[-1][-2:]
        elif pickletools.markobject in opcode.stack_before:
            self.closed = groups.pop()
        elif not isinstance(argument, int):
            is_name = isinstance(argument, str) and len(argument) <= _NAME_LENGTH
            argument = argument if is_name else None
        self._previous = self.last
        self.last = argument
        if len(groups[-1]) < _GROUP_VALUES:
            groups[-1].append(argument)

    def _remember(self, slot: int) -> None:
        if not 0 <= slot <= self._size:  # Python's unpickler would allocate a memo of that length.
            raise ValueError("the pickle claims more memo slots than it can fill")
        self._slots = max(self._slots, slot + 1)
        self._memo.pop(slot, None)
        text = self.last
        if isinstance(text, str) and (
            len(self._memo) < _MEMO_ENTRIES or text == "storage" or text.startswith("torch")
        ):
            self._memo[slot] = text
