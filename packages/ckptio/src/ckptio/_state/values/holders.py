"""The values that hold others: containers, plain objects, and generators."""

import collections
import functools
import random
import sys
import types
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from ckptio._base.generators import get_state, set_state
from ckptio._state.values import arrays
from ckptio._state.values.classes import (
    Names,
    UnknownNameError,
    attributes_of,
    dict_of,
    is_transparent,
    name_of,
    set_attributes,
)
from ckptio._state.values.leaves import ATOMS, Note

# torch's restricted unpickler builds these itself.
LOADABLE = frozenset({dict, list, tuple, set, collections.OrderedDict, collections.Counter})


class Holder:
    """One kind of them. A subclass of a built-in container may have attributes beside its items.

    Attributes:
        name: What a note calls the kind.
        base: The built-in class that holds the items.
    """

    name: ClassVar[str]
    base: ClassVar[Any]

    def matches(self, cls: type) -> bool:
        return issubclass(cls, self.base) and is_transparent(cls, self.base)

    def note(self, value: Any) -> Note:
        """Return what a restore must know beside the contents."""
        note: Note = {"kind": self.name}
        if type(value) not in LOADABLE:
            note["class"] = name_of(type(value))
            if self.base is not object and attributes_of(value):
                note["has_attributes"] = True
        return note

    def contents(self, value: Any, note: Note) -> Any:
        """Return a dict, list or tuple of what `value` holds, in the form that `note` has."""
        items = self.items(value, note)
        if note.get("has_attributes"):
            return {"items": items, "attributes": attributes_of(value)}
        return items

    def is_immutable(self, cls: type) -> bool:
        return False

    def fits(self, live: Any, note: Note) -> bool:
        """Tell whether `live`, which is of this kind, can take the saved contents."""
        return True

    def new(self, cls: Any, note: Note, names: Names) -> Any:
        """Return an empty one. No method of a subclass runs."""
        return self.base.__new__(cls)

    def build(self, cls: Any, contents: Any, note: Note) -> Any:
        """Return an immutable one."""
        return self.base.__new__(cls, contents)

    def fill(self, value: Any, contents: Any, note: Note) -> None:
        if note.get("has_attributes"):
            set_attributes(value, contents["attributes"])
            contents = contents["items"]
        self.put(value, contents, note)

    def items(self, value: Any, note: Note) -> Any:
        return list(self.base.__iter__(value))

    def put(self, value: Any, items: Any, note: Note) -> None:
        self.base.clear(value)
        self.base.extend(value, items)


class _Dict(Holder):
    name = "dict"
    base = dict

    def matches(self, cls: type) -> bool:
        return issubclass(cls, dict) and is_transparent(cls, _dict_base(cls))

    def note(self, value: Any) -> Note:
        note = super().note(value)
        if not _are_plain(value.keys()):
            note["as_pairs"] = True
        if isinstance(value, collections.defaultdict) and value.default_factory is not None:
            note["factory"] = name_of(value.default_factory)
        if type(value) not in LOADABLE and dict_of(value) is value:
            note["is_own_dict"] = True
        return note

    def new(self, cls: Any, note: Note, names: Names) -> Any:
        value = _dict_base(cls).__new__(cls)
        if "factory" in note:
            value.default_factory = names.find_code(note["factory"])
        if note.get("is_own_dict"):
            object.__setattr__(value, "__dict__", value)
        return value

    def items(self, value: Any, note: Note) -> Any:
        items = dict(_dict_base(type(value)).items(value))
        if note.get("as_pairs"):
            return {"keys": list(items), "values": list(items.values())}
        return items

    def put(self, value: Any, items: Any, note: Note) -> None:
        if note.get("as_pairs"):
            items = dict(zip(items["keys"], items["values"], strict=True))
        base = _dict_base(type(value))
        base.clear(value)
        for key, item in items.items():
            base.__setitem__(value, key, item)


class _List(Holder):
    name = "list"
    base = list


class _Deque(Holder):
    name = "deque"
    base = collections.deque

    def note(self, value: Any) -> Note:
        return super().note(value) | {"maxlen": value.maxlen}

    def fits(self, live: Any, note: Note) -> bool:
        return bool(live.maxlen == note["maxlen"])

    def new(self, cls: Any, note: Note, names: Names) -> Any:
        value = super().new(cls, note, names)
        collections.deque.__init__(value, (), note["maxlen"])
        return value


class _Set(Holder):
    name = "set"
    base = set

    def put(self, value: Any, items: Any, note: Note) -> None:
        set.clear(value)
        set.update(value, items)


class _Tuple(Holder):
    name = "tuple"
    base: ClassVar[Any] = tuple

    def is_immutable(self, cls: type) -> bool:
        return True

    def items(self, value: Any, note: Note) -> Any:
        return tuple(super().items(value, note))


class _FrozenSet(_Tuple):
    name = "frozenset"
    base = frozenset


class _ByteArray(Holder):
    name = "bytearray"
    base = bytearray


class _ObjectArray(Holder):
    name = "object array"
    base = object

    def matches(self, cls: type) -> bool:
        return arrays.is_array(cls)

    def note(self, value: Any) -> Note:
        return {"kind": self.name, "shape": list(value.shape)}

    def fits(self, live: Any, note: Note) -> bool:
        return bool(live.dtype.kind == "O" and list(live.shape) == note["shape"])

    def new(self, cls: Any, note: Note, names: Names) -> Any:
        return arrays.empty_of_objects(note["shape"])

    def items(self, value: Any, note: Note) -> Any:
        return list(value.flat)

    def put(self, value: Any, items: Any, note: Note) -> None:
        for index, item in zip(sys.modules["numpy"].ndindex(value.shape), items, strict=True):
            value[index] = item


class _Generator(Holder):
    """It holds its state, and NumPy's also the seed from which it spawns others."""

    name = "generator"
    base = object

    def matches(self, cls: type) -> bool:
        numpy = sys.modules.get("numpy.random")
        return cls in (torch.Generator, random.Random) or (
            numpy is not None and cls in (numpy.Generator, numpy.RandomState)
        )

    def note(self, value: Any) -> Note:
        if isinstance(value, torch.Generator):
            return {"kind": self.name, "family": ["torch", value.device.type]}
        if isinstance(value, random.Random):
            return {"kind": self.name, "family": ["Random", ""]}
        bits = get_state(value)["bit_generator"]
        return {"kind": self.name, "family": [type(value).__name__, bits]}

    def fits(self, live: Any, note: Note) -> bool:
        return bool(self.note(live)["family"] == note["family"])

    def new(self, cls: Any, note: Note, names: Names) -> Any:
        family, detail = note["family"]
        if family == "torch":
            return torch.Generator(detail)
        if family == "Random":
            return random.Random(0)
        import numpy as np

        bits = getattr(np.random, detail, None)
        if not (isinstance(bits, type) and issubclass(bits, np.random.BitGenerator)):
            raise UnknownNameError(f"its {detail} has to be built before the restore")
        return (np.random.Generator if family == "Generator" else np.random.RandomState)(bits(0))

    def items(self, value: Any, note: Note) -> Any:
        seed = _seed_of(value)
        return {"state": get_state(value), **({"seed": seed.state} if seed else {})}

    def put(self, value: Any, items: Any, note: Note) -> None:
        set_state(value, items["state"])
        if "seed" in items and (seed := _seed_of(value)):
            seed.__init__(**items["seed"])


class _Object(Holder):
    """Attributes that were not saved stay, as those that a newer program has added."""

    name = "object"
    base = object

    def is_immutable(self, cls: type) -> bool:
        return bool(getattr(getattr(cls, "__dataclass_params__", None), "frozen", False))

    def new(self, cls: Any, note: Note, names: Names) -> Any:
        base = types.SimpleNamespace if issubclass(cls, types.SimpleNamespace) else object
        return base.__new__(cls)

    def build(self, cls: Any, contents: Any, note: Note) -> Any:
        value = object.__new__(cls)
        set_attributes(value, contents)
        return value

    def items(self, value: Any, note: Note) -> Any:
        return attributes_of(value)

    def put(self, value: Any, items: Any, note: Note) -> None:
        set_attributes(value, items)


GENERATOR = _Generator()
OBJECT = _Object()
HOLDERS = {
    each.name: each
    for each in (
        _Dict(),
        _List(),
        _Tuple(),
        _Deque(),
        _Set(),
        _FrozenSet(),
        _ByteArray(),
        _ObjectArray(),
        GENERATOR,
        OBJECT,
    )
}


def _find_holder(cls: type) -> Holder | None:
    return next((each for each in HOLDERS.values() if each.matches(cls)), None)


holder_of: Callable[[type], Holder | None] = functools.lru_cache(maxsize=1024)(_find_holder)


def is_mutable(value: object) -> bool:
    holder = holder_of(type(value))
    return holder is not None and not holder.is_immutable(type(value))


def _are_plain(keys: Any) -> bool:
    if ATOMS.issuperset(map(type, keys)):
        return True
    return all(type(key) in ATOMS or (type(key) is tuple and _are_plain(key)) for key in keys)


def _dict_base(cls: type) -> Any:
    bases = collections.OrderedDict, collections.defaultdict, dict
    return next(base for base in bases if issubclass(cls, base))


def _seed_of(generator: Any) -> Any:
    seed = getattr(getattr(generator, "bit_generator", None), "seed_seq", None)
    return seed if hasattr(seed, "state") else None
