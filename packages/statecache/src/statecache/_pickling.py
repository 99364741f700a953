"""Split an object into a pickle and a table of the tensors that the pickle refers to by number.

Pickles from 0.1.0 name this module and its three item classes. Keep those names and their fields.
"""

import collections
import io
import itertools
import operator
import pickle
import types
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch

from statecache import _torch_compat
from statecache._memory import CPU
from statecache._ranks import is_sharded

Path: TypeAlias = tuple[Hashable, ...]

_PLAIN_DATA = frozenset({str, int, float, bool, tuple, list, dict, type(None)})
_DENSE_TYPES = frozenset({torch.Tensor, torch.nn.Parameter})
# `copy.deepcopy` keeps these types by reference. Pickle fails on some of them, such as lambdas.
_SHARED = (
    type,
    types.FunctionType,
    types.BuiltinFunctionType,
    types.CodeType,
    weakref.ref,
    property,
)


class TensorItem(NamedTuple):
    """A dense tensor, described as a view. `storage` is an index into the table's storages."""

    storage: int
    dtype: torch.dtype
    offset: int
    shape: torch.Size
    stride: tuple[int, ...]
    requires_grad: bool
    is_parameter: bool


class StorageItem(NamedTuple):
    """A storage that the pickle refers to directly, as it does for a quantized tensor."""

    storage: int
    dtype: torch.dtype | None


class SharedItem(NamedTuple):
    """A function or class, which is kept by reference."""

    value: object


Item: TypeAlias = TensorItem | StorageItem | SharedItem

# A pickled cacher holds these tags in place of the private classes.
_ITEM_TYPES: dict[str, type[Item]] = {
    "tensor": TensorItem,
    "storage": StorageItem,
    "shared": SharedItem,
}
_ITEM_TAGS = {kind: tag for tag, kind in _ITEM_TYPES.items()}


def encode_item(item: Item) -> tuple[Any, ...]:
    """Return a plain tuple of the item's tag and its fields."""
    return _ITEM_TAGS[type(item)], *item


def decode_item(encoded: tuple[Any, ...]) -> Item:
    return _ITEM_TYPES[encoded[0]](*encoded[1:])


class LazyTensorError(ValueError):
    """A tensor has no values yet."""


def refuse_lazy(tensor: torch.Tensor) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        raise LazyTensorError("A lazy module has no values yet. Run one batch through it first.")


def is_dense(tensor: torch.Tensor) -> bool:
    """Tell whether storage, dtype, offset, shape and strides fully describe the tensor's values."""
    return (
        type(tensor) in _DENSE_TYPES
        and (tensor.is_cpu or tensor.is_cuda)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
    )


class TensorTable:
    """Pickles objects, and collects the items and storages that those pickles refer to.

    The storages are not copied: they are still the memory of the caller's tensors.

    Args:
        module: The pickle module. With None, functions and classes are kept by reference, so
            lambdas work, but the pickle is valid only together with this table's items.
        protocol: The pickle protocol.
    """

    def __init__(self, module: Any, protocol: int) -> None:
        self.items: list[Item] = []
        self.storages: list[torch.UntypedStorage] = []
        self.devices: list[torch.device] = []
        self._module = module
        self._protocol = protocol
        self._item_numbers: dict[int, int] = {}
        self._storage_numbers: dict[int, int] = {}
        self._metadata: dict[tuple[Any, ...], tuple[Any, ...]] = {}
        self._alive: list[object] = []  # Keeps the objects alive, so that no id() is reused.

    def add_flat(self, state: Any) -> dict[Path, int] | None:
        """Number the tensors of a flat state dict on the CPU at once, and return its `slots`.

        This is a shortcut for an empty table. It gives the same items as `dump` alone, but with no
        Python call for each tensor. For any other object it does nothing, and returns None.
        """
        if type(state) not in (dict, collections.OrderedDict):
            return None
        keys = list(state)
        values = list(state.values())
        if not _are_plain_cpu_tensors(values):
            return None
        tensors, self._item_numbers, item_of_value = _numbered(values)
        storages = list(map(torch.Tensor.untyped_storage, tensors))
        self.storages, self._storage_numbers, storage_of_tensor = _numbered(storages)
        self.devices = [CPU] * len(self.storages)
        fields = zip(
            storage_of_tensor,
            _column("dtype", tensors),
            map(torch.Tensor.storage_offset, tensors),
            _interned(_column("shape", tensors)),
            _interned(map(torch.Tensor.stride, tensors)),
            _column("requires_grad", tensors),
            map(operator.is_not, map(type, tensors), itertools.repeat(torch.Tensor)),
            strict=True,
        )
        self.items = list(map(tuple.__new__, itertools.repeat(TensorItem), fields))
        self._alive += tensors
        return dict(zip(zip(keys), item_of_value, strict=True))

    def dump(self, obj: object) -> bytes:
        number = self._number if self._protocol else self._number_as_text
        base = _SharingPickler if self._module is None else self._module.Pickler
        pickler = type("Pickler", (_ViewsOfShards, base), {"persistent_id": staticmethod(number)})
        try:
            file = io.BytesIO()
            pickler(file, self._protocol).dump(obj)
        finally:
            # Only the garbage collector frees a class. Until then it would keep the tensors alive.
            del pickler.persistent_id  # type: ignore[attr-defined]
        return file.getvalue()

    def slots(self, state: object) -> dict[Path, int]:
        """Map the key path of each tensor in `state` to its item number."""
        found = ((path, self._item_numbers.get(id(value))) for path, value in tensor_paths(state))
        return {path: number for path, number in found if number is not None}

    def _number(self, obj: Any) -> int | None:
        kind = type(obj)
        if kind in _PLAIN_DATA:
            return None
        number = self._item_numbers.get(id(obj))
        if number is not None:
            return number
        item: Item
        if isinstance(obj, torch.Tensor):
            if not is_dense(obj) or obj.__dict__:
                refuse_lazy(obj)
                return None  # torch's `__reduce_ex__` splits it into dense tensors or storages.
            storage = self._storage_number(obj.untyped_storage(), obj.is_cpu)
            metadata = (
                obj.dtype,
                obj.storage_offset(),
                obj.shape,
                obj.stride(),
                obj.requires_grad,
                kind is not torch.Tensor,
            )
            # Tensors with equal metadata share one shape and one stride object. That saves memory
            # and time in the garbage collector.
            item = tuple.__new__(
                TensorItem, (storage, *self._metadata.setdefault(metadata, metadata))
            )
        elif isinstance(obj, torch.UntypedStorage):
            item = StorageItem(self._storage_number(obj), None)
        elif isinstance(obj, torch.TypedStorage):
            item = StorageItem(self._storage_number(_torch_compat.untyped(obj)), obj.dtype)
        elif self._module is None and isinstance(obj, _SHARED):
            item = SharedItem(obj)
        else:
            return None
        number = len(self.items)
        self._item_numbers[id(obj)] = number
        self.items.append(item)
        self._alive.append(obj)
        return number

    def _number_as_text(self, obj: object) -> str | None:
        number = self._number(obj)
        return None if number is None else str(number)  # Protocol 0 needs ids to be strings.

    def _storage_number(self, storage: torch.UntypedStorage, is_cpu: bool = False) -> int:
        number = self._storage_numbers.setdefault(id(storage), len(self.storages))
        if number == len(self.storages):
            self.storages.append(storage)
            self.devices.append(CPU if is_cpu or storage.device == CPU else storage.device)
        return number


def _column(name: str, tensors: list[Any]) -> Iterator[Any]:
    return map(operator.attrgetter(name), tensors)


def _are_plain_cpu_tensors(values: list[Any]) -> bool:
    """As `is_dense` for each, and also on the CPU and without attributes."""
    if not _DENSE_TYPES.issuperset(map(type, values)):
        return False
    facts = operator.attrgetter("is_cpu", "layout", "is_nested", "is_quantized")
    return (
        set(map(facts, values)) == {(True, torch.strided, False, False)}
        and not any(map(torch.Tensor.is_conj, values))
        and not any(map(torch.Tensor.is_neg, values))
        and not any(map(vars, values))
    )


def _numbered(objects: list[Any]) -> tuple[list[Any], dict[int, int], Iterable[int]]:
    """Return the distinct objects, their numbers by `id`, and the number of each object."""
    numbers = dict(zip(map(id, objects), itertools.count()))
    if len(numbers) == len(objects):
        return objects, numbers, range(len(objects))
    distinct = {id(each): each for each in objects}
    numbers = dict(zip(distinct, itertools.count()))
    return list(distinct.values()), numbers, [numbers[id(each)] for each in objects]


def _interned(values: Iterable[Any]) -> Iterator[Any]:
    """Give equal values one object."""
    return map({}.setdefault, *itertools.tee(values))


class _ViewsOfShards:
    """torch can't pickle a DTensor that starts inside its storage, as FSDP2's gradients do."""

    def reducer_override(self, obj: Any) -> Any:
        if is_sharded(obj) and obj.storage_offset():
            copy = obj.detach().clone().requires_grad_(obj.requires_grad)
            return copy.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        inherited = getattr(super(), "reducer_override", None)
        return inherited(obj) if inherited else NotImplemented


class _SharingPickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        # Pickle looks a bound method up by name, which fails if it was made from a lambda.
        if type(obj) is types.MethodType:
            return types.MethodType, (obj.__func__, obj.__self__)
        return NotImplemented


def tensor_paths(state: Any) -> Iterator[tuple[Path, torch.Tensor]]:
    """Yield the tensors that can be restored in place, each with its key path in `state`."""
    if isinstance(state, torch.Tensor):
        yield (), state
    elif is_optimizer_state(state):
        for index, entries in state["state"].items():
            for name, value in entries.items() if isinstance(entries, Mapping) else ():
                if isinstance(value, torch.Tensor):
                    yield ("state", index, name), value
    elif isinstance(state, Mapping):
        yield from (((name,), v) for name, v in state.items() if isinstance(v, torch.Tensor))


def is_optimizer_state(state: object) -> bool:
    return (
        isinstance(state, Mapping)
        and "param_groups" in state
        and isinstance(state.get("state"), Mapping)
    )
