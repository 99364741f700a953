"""Compare nested state bit for bit."""

import struct
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_map

_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}


def assert_identical(actual: object, expected: object) -> None:
    """Raise an `AssertionError` that names each place where two states differ."""
    __tracebackhide__ = True
    if found := differences(actual, expected):
        raise AssertionError("\n".join([f"{len(found)} differences:", *found[:20]]))


def differences(actual: object, expected: object) -> list[str]:
    """List where two states differ, in type, order, bits, strides, device or sharing of memory.

    A NaN equals a NaN with the same bits, and 0.0 differs from -0.0.
    """
    return list(_Comparison().compare(actual, expected, "state"))


def local(state: Any) -> Any:
    """Return a state with this rank's shard in place of each DTensor."""
    return tree_map(lambda each: each.to_local() if hasattr(each, "to_local") else each, state)


class _Comparison:
    def __init__(self) -> None:
        # For each side, the place where each storage was first met. Holding it keeps its id unique.
        self._first_seen: tuple[dict[int, tuple[str, object]], ...] = {}, {}

    def compare(self, actual: Any, expected: Any, place: str) -> Iterator[str]:
        if type(actual) is not type(expected):
            yield f"{place}: {type(actual).__name__}, expected {type(expected).__name__}"
            return
        facts, parts = self._describe(actual, place, side=0)
        expected_facts, expected_parts = self._describe(expected, place, side=1)
        for name, fact in facts.items():
            if fact != expected_facts.get(name):
                detail = f"{fact!r:.200}, expected {expected_facts.get(name)!r:.200}"
                yield f"{place}: other bits" if name == "bits" else f"{place}: {name} {detail}"
                return
        if list(parts) != list(expected_parts):
            yield f"{place}: has {list(parts)!r:.200}, expected {list(expected_parts)!r:.200}"
            return
        for step, part in parts.items():
            yield from self.compare(part, expected_parts[step], place + step)

    def _describe(self, value: Any, place: str, side: int) -> tuple[dict[str, Any], dict[str, Any]]:
        """Split a value into facts to compare with `==`, and parts to go into."""
        attributes = {f".{name}": item for name, item in getattr(value, "__dict__", {}).items()}
        if isinstance(value, torch.Tensor):
            return self._describe_tensor(value, place, side, attributes)
        if isinstance(value, Mapping):
            return {}, {f"[{key!r}]": item for key, item in value.items()} | attributes
        if isinstance(value, (list, tuple)):
            return {}, {f"[{index}]": item for index, item in enumerate(value)}
        if isinstance(value, (float, complex)):
            return {"value": (repr(value), struct.pack("dd", value.real, value.imag))}, {}
        if hasattr(value, "__array_interface__"):
            return {"dtype": value.dtype, "shape": value.shape, "bits": value.tobytes()}, {}
        if not _defines_equality(value) and attributes and not _is_code(value):
            return {}, attributes
        return {"value": value}, {}

    def _describe_tensor(
        self, tensor: torch.Tensor, place: str, side: int, attributes: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        names = "dtype", "device", "layout", "requires_grad", "is_nested"
        facts = {name: getattr(tensor, name) for name in names}
        if tensor.is_nested:
            return facts, {f"[{index}]": row.clone() for index, row in enumerate(tensor.unbind())}
        facts["shape"] = tuple(tensor.shape)
        if tensor.layout in _SPARSE_PARTS:
            facts["coalesced"] = tensor.is_sparse and tensor.is_coalesced()
            methods = _SPARSE_PARTS[tensor.layout]
            return facts, {f".{name}()": getattr(tensor, name)() for name in methods}
        facts |= {"stride": tensor.stride(), "conj": tensor.is_conj(), "neg": tensor.is_neg()}
        if tensor.is_meta:
            return facts, attributes
        storage = tensor.untyped_storage()
        if storage.nbytes():
            first, _ = self._first_seen[side].setdefault(id(storage), (place, storage))
            facts |= {"shares memory with": first, "offset": tensor.storage_offset()}
        if tensor.is_quantized:
            return facts, {".int_repr()": tensor.int_repr(), **_quantizer(tensor)}
        return facts | {"bits": _bits(tensor)}, attributes


def _defines_equality(value: object) -> bool:
    return any("__eq__" in vars(base) for base in type(value).__mro__[:-1])


def _is_code(value: object) -> bool:
    return isinstance(value, type) or hasattr(value, "__code__")


def _quantizer(tensor: torch.Tensor) -> dict[str, Any]:
    names = ["q_per_channel_scales", "q_per_channel_zero_points", "q_per_channel_axis"]
    if tensor.qscheme() == torch.per_tensor_affine:
        names = ["q_scale", "q_zero_point"]
    return {f".{name}()": getattr(tensor, name)() for name in names}


def _bits(tensor: torch.Tensor) -> bytearray:
    """Read the elements as bytes, which works for dtypes that have no kernels of their own."""
    width = tensor.element_size()
    shape = (*tensor.shape, width)
    stride = (*(step * width for step in tensor.stride()), 1)
    bits = bytearray(tensor.numel() * width)
    if bits:
        raw = torch.empty(0, dtype=torch.uint8, device=tensor.device)
        raw.set_(tensor.untyped_storage(), int(tensor.storage_offset()) * width, shape, stride)
        torch.frombuffer(bits, dtype=torch.uint8).view(shape).copy_(raw)
    return bits
