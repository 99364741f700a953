"""List the storages that a pickle names, by reading its opcodes and running none of them."""

import pickletools
from typing import Any, NamedTuple

import torch

from ckptio._base import torch_compat


class Claim(NamedTuple):
    """A storage as a pickle describes it."""

    key: str
    dtype: torch.dtype
    numel: int

    @property
    def nbytes(self) -> int:
        return self.numel * torch_compat.ELEMENT_SIZES[self.dtype]


def scan(pickle: Any, size: int) -> list[Claim]:
    """Scan one pickle of `size` bytes, as bytes or a file. A broken one raises `ValueError`."""
    claims = []
    literals: list[Any] = []  # One for each opcode that makes a value; None unless it is a literal.
    memo: dict[Any, Any] = {}
    marks, group = [], 0
    try:
        for opcode, argument, _ in pickletools.genops(pickle):
            name = opcode.name
            if name.endswith("PUT") or name == "MEMOIZE":
                slot = len(memo) if argument is None else argument
                if slot > size:  # Python's unpickler would allocate a memo of that length.
                    raise ValueError("the pickle claims more memo slots than it can fill")
                memo[slot] = literals[-1]
            elif name.endswith("GET"):
                literals.append(memo[argument])
            elif name == "STACK_GLOBAL":
                literals[-2:] = [" ".join(literals[-2:])]
            elif name == "MARK":
                marks.append(len(literals))
            elif name != "FRAME":
                if pickletools.markobject in opcode.stack_before:
                    group = marks.pop()
                if name == "BINPERSID" and literals[group] == "storage":
                    storage_class, key, _, numel = literals[group + 1 : group + 5]
                    claims.append(claim_of(storage_class, key, numel))
                literals.append(argument)
    except (LookupError, TypeError, OverflowError) as error:
        raise ValueError("the pickle's opcodes don't fit together") from error
    return claims


def claim_of(storage_class: str, key: str, numel: int) -> Claim:
    """Read the fields of a storage's id, with its class given by name."""
    if not isinstance(numel, int) or numel < 0:
        raise ValueError("a storage's size is not a non-negative integer")
    try:
        dtype = torch_compat.storage_type(str(storage_class).rpartition(" ")[2]).dtype
    except KeyError:  # UntypedStorage
        dtype = torch.uint8
    return Claim(str(key), dtype, numel)
