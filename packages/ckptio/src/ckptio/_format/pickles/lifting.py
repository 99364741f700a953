"""Lift the plain tensors out of a pickle, so that an unpickler has two opcodes to run for each.

torch's restricted unpickler is written in Python, and a tensor takes about 25 opcodes. Only a call
that it always allows is lifted, with plain numbers for arguments. It still judges all the rest.
"""

import functools
import pickle
import pickletools
import re
from typing import NamedTuple

import torch

from ckptio._base import torch_compat
from ckptio._format.pickles.opcodes import PROTOCOL
from ckptio._format.pickles.scan import Claim

# The persistent id `()`. The restricted unpickler of torch 2.6 refuses a number.
_LIFTED = pickle.EMPTY_TUPLE + pickle.BINPERSID
_PUT = rb"(?:q.|r....)"
_GET = rb"h.|j...."
_INTEGER = rb"(?:K.|M..|J....|\x8a\x05.{5})"
_NAME = rb"(%s|c[\w.]+\n\w+\n%s?)" % (_GET, _PUT)
_SHORT_TEXTS = b"|".join(re.escape(bytes([n, 0, 0, 0])) + b".{%d}" % n for n in range(1, 17))
_TEXT = rb"(%s|X(?:%s)%s?)" % (_GET, _SHORT_TEXTS, _PUT)
_SIZES = rb"(\)|\(%s*t|%s\x85|%s{2}\x86|%s{3}\x87)%s?" % (*[_INTEGER] * 4, _PUT)
# rebuild(("storage", class, key, location, numel), offset, shape, stride, False, OrderedDict()),
# where the newer dtypes come last.
_TENSOR = re.compile(
    rb"%s\(\(%s%s%s%s(%s)t%s?Q" % (_NAME, _TEXT, _NAME, _TEXT, _TEXT, _INTEGER, _PUT)
    + rb"(%s)%s%s\x89%s\)R%s?" % (_INTEGER, _SIZES, _SIZES, _NAME, _PUT)
    + rb"%s?t%s?R" % (_NAME, _PUT),
    re.DOTALL,
)
_FIXED_WIDTHS = {
    ord(each.code): 1 + (each.arg.n if each.arg else 0)
    for each in pickletools.opcodes
    if each.proto <= PROTOCOL and (each.arg is None or each.arg.n >= 0)
}
_PUTS = pickle.BINPUT + pickle.LONG_BINPUT
_GETS = pickle.BINGET + pickle.LONG_BINGET
_STARTS = _GETS + pickle.GLOBAL


class PlainTensor(NamedTuple):
    """A dense tensor that needs no gradient, as its pickle describes it.

    Attributes:
        location: The device that it was saved from.
        is_argument: Whether it goes straight into a call, as the data of a `Parameter` does.
    """

    claim: Claim
    location: str
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    is_argument: bool

    def on(self, storage: torch.UntypedStorage) -> torch.Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        return tensor.set_(storage, self.offset, self.shape, self.stride)


def lift(pickled: bytes) -> tuple[bytes, list[PlainTensor]]:
    """Return the pickle with the persistent id `()` for each tensor, and those in order."""
    if pickled.startswith(pickle.PROTO + bytes([PROTOCOL])) and b"_rebuild_tensor_v" in pickled:
        try:
            return _Lifter(pickled).run()
        except (LookupError, ValueError):  # torch did not write it so. The unpickler will judge.
            pass
    return pickled, []


def lone_tensor(pickled: bytes) -> PlainTensor | None:
    """Return the plain tensor that is all that the pickle holds, if so."""
    rest, tensors = lift(pickled)
    return tensors[0] if tensors and rest[2:] == _LIFTED + pickle.STOP else None


class _Lifter:
    """Goes from one opcode to the next, since a string may hold what looks like a tensor."""

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled
        self._parts: list[bytes | memoryview] = []
        self._copied = 0
        # For each memo slot, the opcode of the name or the string in it. It is empty for any other.
        self._memo: dict[int, bytes] = {}
        self._lifted_slots: set[int] = set()

    def run(self) -> tuple[bytes, list[PlainTensor]]:
        pickled = self._pickled
        tensors = []
        position = 0
        last = b""  # As in the memo, for the value on top of the stack.
        while (code := pickled[position]) != pickle.STOP[0]:
            match = _TENSOR.match(pickled, position) if code in _STARTS else None
            tensor = match and self._describe(match, is_argument=last.startswith(pickle.GLOBAL))
            if match and tensor:
                tensors.append(tensor)
                self._replace(position, match.end(), _LIFTED)
                position = match.end()
                last = b""
                continue
            end = _end_of(pickled, position)
            if code in _PUTS:
                slot = int.from_bytes(pickled[position + 1 : end], "little")
                self._memo[slot] = last
                self._lifted_slots.discard(slot)
            elif code in _GETS:
                slot = int.from_bytes(pickled[position + 1 : end], "little")
                last = self._memo[slot]
                if slot in self._lifted_slots:
                    self._replace(position, end, last)
            elif code != pickle.MARK[0]:
                is_literal = code in b"cX" and end - position < 64
                last = pickled[position:end] if is_literal else b""
            position = end
        self._replace(len(pickled), len(pickled), b"")
        return b"".join(self._parts), tensors

    def _describe(self, match: re.Match[bytes], *, is_argument: bool) -> PlainTensor | None:
        function, kind, storage, key, location, *numbers, hooks, dtype = match.groups()
        literal = self._literal
        dtypes = _dtypes_of(literal(function), literal(kind), literal(storage), literal(dtype))
        key = literal(key)
        location = literal(location)
        is_plain = literal(hooks) == b"ccollections\nOrderedDict\n" and key[:1] == location[:1]
        if not (dtypes and is_plain and key.startswith(pickle.BINUNICODE)):
            return None
        numel, offset, shape, stride = _numbers_in(*numbers)
        claim = Claim(key[5:].decode(), dtypes[0], numel)
        where = location[5:].decode()
        return PlainTensor(claim, where, dtypes[1], offset, shape, stride, is_argument)

    def _literal(self, opcodes: bytes | None) -> bytes:
        """Return the opcode of a name or a string, and note the slot that it is put into."""
        if not opcodes:
            return b""
        if opcodes[0] in _GETS:
            return self._memo[int.from_bytes(opcodes[1:], "little")]
        end = _end_of(opcodes, 0)
        if end < len(opcodes):
            slot = int.from_bytes(opcodes[end + 1 :], "little")
            self._memo[slot] = opcodes[:end]
            self._lifted_slots.add(slot)
        return opcodes[:end]

    def _replace(self, start: int, end: int, opcodes: bytes) -> None:
        self._parts += memoryview(self._pickled)[self._copied : start], opcodes
        self._copied = end


def _end_of(pickled: bytes, position: int) -> int:
    """Return where the opcode at `position` ends. Raise `KeyError` if torch writes no such one."""
    code = pickled[position]
    if code == pickle.BINUNICODE[0]:
        return position + 5 + int.from_bytes(pickled[position + 1 : position + 5], "little")
    if code == pickle.GLOBAL[0]:
        return pickled.index(b"\n", pickled.index(b"\n", position) + 1) + 1
    if code == pickle.LONG1[0]:
        return position + 2 + pickled[position + 1]
    return position + _FIXED_WIDTHS[code]


@functools.lru_cache(maxsize=256)
def _dtypes_of(
    function: bytes, kind: bytes, storage: bytes, dtype: bytes
) -> tuple[torch.dtype, torch.dtype] | None:
    """Return the dtypes of the storage and of the tensor, if the opcodes name a plain tensor."""
    if kind != b"X\7\0\0\0storage":
        return None
    if function == b"ctorch._utils\n_rebuild_tensor_v2\n" and not dtype:
        for each in torch_compat.PLAIN_DTYPES:
            if storage == f"ctorch\n{torch_compat.STORAGE_CLASSES[each].__name__}\n".encode():
                return each, each
    if (function, storage) == (
        b"ctorch._utils\n_rebuild_tensor_v3\n",
        b"ctorch.storage\nUntypedStorage\n",
    ):
        for each in torch_compat.NEWER_DTYPES:
            if dtype == f"c{each}\n".replace(".", "\n").encode():
                return torch.uint8, each
    return None


@functools.lru_cache(maxsize=1024)
def _numbers_in(*opcodes: bytes) -> tuple[int, int, tuple[int, ...], tuple[int, ...]]:
    """They have matched `_INTEGER` and `_SIZES`, so they can build nothing else."""
    numel, offset, shape, stride = (pickle.loads(each + pickle.STOP) for each in opcodes)
    return numel, offset, shape, stride
