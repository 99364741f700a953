"""`Encoder`: turn live values into trees of tensors and plain data, with notes on their types."""

import collections
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch

from ckptio._base.trees import KeyPath, children, label, updated
from ckptio._state.values import arrays, leaves
from ckptio._state.values.classes import is_code, name_of
from ckptio._state.values.holders import GENERATOR, LOADABLE, OBJECT, Holder, holder_of
from ckptio._state.values.leaves import ATOMS, Note
from ckptio._state.values.memory import place_of

Notes: TypeAlias = dict[KeyPath, Note]

_PART: Note = {"is_part": True}
_DEEPEST = 150  # A restore takes four of Python's 1,000 frames for each level.
_FLAT = ATOMS | {torch.Tensor}
_ARRAY: Note = {"kind": "array"}
_CODE: Note = {"kind": "code"}


class Encoder:
    """Encodes the values of one state. Nothing large is copied.

    A part is an object that has a handler of its own, such as a module. Its node is None, for the
    caller to fill.

    Attributes:
        is_part: Tells whether a value is a part.
        notes: What a restore must know about a node, by its path.
        entry_paths: The paths of the values that were given.
        originals: The value at each path that has a note.
        parts: Each part inside the values.
        opaque: Each value whose state can't be seen. It stays as it is, for pickle to store.
        generators: The random number generators.
        code: The functions and classes that were met, by their ids.
        wholes: For each root in memory, the first tensor or array that covers it.
        tensors: Each tensor that was met, apart from those made of arrays.
        arrays: The ids of the tensors that were made of arrays.
    """

    def __init__(self, is_part: Callable[[Any], bool]) -> None:
        self.notes: Notes = {}
        self.entry_paths: set[KeyPath] = set()
        self.originals: dict[KeyPath, Any] = {}
        self.parts: dict[KeyPath, Any] = {}
        self.opaque: dict[KeyPath, Any] = {}
        self.generators: dict[KeyPath, Any] = {}
        self.code: dict[int, Any] = {}
        self.wholes: dict[int, KeyPath] = {}
        self.tensors: dict[KeyPath, torch.Tensor] = {}
        self.arrays: set[int] = set()
        self.is_part = is_part
        self._seen: dict[int, tuple[KeyPath, Any]] = {}  # It keeps each value, and so its id.
        self._nodes: dict[int, Any] = {}
        self._class_notes: dict[type, Note] = {}
        self._views: dict[KeyPath, Any] = {}
        self._strides: dict[int, tuple[int, ...]] = {}  # Those of the `wholes`.
        self._methods: dict[type, Callable[[Encoder, Any, KeyPath], Any]] = {}

    def encode_entries(self, values: Mapping[Any, Any], parts: Mapping[Any, Any]) -> dict[Any, Any]:
        """Encode `values`. What they hold of each other, or of `parts`, is noted as an alias."""
        self.entry_paths = {(name,) for name in values}
        for name, value in (*parts.items(), *values.items()):
            self._seen.setdefault(id(value), ((name,), value))
        self._nodes |= dict.fromkeys(map(id, parts.values()))
        trees = {name: self.encode(value, (name,)) for name, value in values.items()}
        for path, value in self._views.items():
            place = place_of(value)
            whole = self.wholes.get(place.root)
            view = [whole, place.offset, place.strides, self._strides.get(place.root)]
            self.annotate(path, value, {"view": view})
        return trees

    def encode(self, value: Any, path: KeyPath) -> Any:
        """Return the node for `value`. That is `value` itself if nothing in it has to change."""
        cls = type(value)
        if cls in ATOMS:
            return value
        if cls not in self._methods:
            self._methods[cls] = self._method_for(value)
        return self._methods[cls](self, value, path)

    def by_path(self) -> dict[KeyPath, Any]:
        """Return every value that was met, apart from the plain numbers and strings."""
        return dict(self._seen.values()) | self.originals

    def annotate(self, path: KeyPath, value: Any, note: Note) -> None:
        self.notes[path] = self.notes[path] | note if path in self.notes else note
        self.originals[path] = value

    def _method_for(self, value: Any) -> Callable[["Encoder", Any, KeyPath], Any]:
        cls = type(value)
        if leaves.is_leaf(cls):
            return Encoder._leaf
        if is_code(cls):
            return type(self)._code
        self.code[id(cls)] = cls
        return Encoder._once

    def _leaf(self, value: Any, path: KeyPath) -> Any:
        data, note = leaves.encode(value)
        self.annotate(path, value, note)
        return data

    def _code(self, value: Any, path: KeyPath) -> Any:
        self.code[id(value)] = value
        self.annotate(path, value, _CODE)
        return name_of(value)

    def _once(self, value: Any, path: KeyPath) -> Any:
        """Encode a value at its first place. At another, refer to that one."""
        first, _ = self._seen.setdefault(id(value), (path, value))
        if id(value) not in self._nodes:
            self._nodes[id(value)] = None  # What a cycle finds.
            self._nodes[id(value)] = self._first(value, first)
        node = self._nodes[id(value)]
        if first != path and not (type(value) is tuple and ATOMS.issuperset(map(type, value))):
            self.annotate(path, value, {"kind": "alias", "of": first})
        return node

    def _first(self, value: Any, path: KeyPath) -> Any:
        cls = type(value)
        if isinstance(value, torch.Tensor):
            self.tensors[path] = value
            self._locate(value, path)
            return value
        if arrays.is_array(cls) and not value.dtype.hasobject:
            tensor, details = arrays.as_tensor(value)
            self.annotate(path, value, _ARRAY | details if details else _ARRAY)
            self.arrays.add(id(tensor))
            self._locate(value, path)
            return tensor
        if cls not in LOADABLE and self.is_part(value):
            return self._part(value, path)
        holder = holder_of(cls)
        if holder is None or (arrays.is_array(cls) and value.dtype.kind != "O"):
            return self._opaque(value, path)
        return self._holder(holder, value, path)

    def _locate(self, value: Any, path: KeyPath) -> None:
        place = place_of(value)
        if not place.is_whole or self.wholes.setdefault(place.root, path) != path:
            self._views[path] = value
        else:
            self._strides[place.root] = place.strides

    def _part(self, value: Any, path: KeyPath) -> Any:
        self.parts[path] = value
        self.annotate(path, value, _PART)

    def _opaque(self, value: Any, path: KeyPath) -> Any:
        self.opaque[path] = value
        return value

    def _holder(self, holder: Holder, value: Any, path: KeyPath) -> Any:
        cls = type(value)
        if cls in (list, tuple, set) and ATOMS.issuperset(map(type, value)):
            return value
        if len(path) > _DEEPEST:
            raise TypeError(
                f"{label(path[:3])} is nested more than {_DEEPEST} levels deep. Give its "
                "holder a state_dict and a load_state_dict that store it flat."
            )
        note = self._note_of(holder, value)
        if "has_attributes" in note and holder.is_immutable(cls):
            return self._opaque(value, path)
        is_as_it_is = cls in LOADABLE and cls is not set and "as_pairs" not in note
        contents = value if is_as_it_is else holder.contents(value, note)
        if not is_as_it_is:
            self.annotate(path, value, note)
        if holder is GENERATOR:
            self.generators[path] = value
        if factory := "factory" in note and value.default_factory:
            self.code[id(factory)] = factory
        changed = {}
        # A copy, since another thread of the program may be adding to it.
        for key, item in list(children(contents).items()):
            if type(item) not in ATOMS:
                node = self.encode(item, (*path, key))
                if node is not item:
                    changed[key] = node
        return updated(contents, changed) if changed else contents

    def _note_of(self, holder: Holder, value: Any) -> Note:
        """Let the objects of one class share their note, which is then stored once."""
        note = holder.note(value)
        first = self._class_notes.setdefault(type(value), note)
        return first if first == note else note


class StateDictEncoder(Encoder):
    """Encodes what `state_dict` has returned, which comes back as new objects.

    So an object that holds more than data, such as a function, is left to pickle.
    """

    def _method_for(self, value: Any) -> Callable[[Encoder, Any, KeyPath], Any]:
        if isinstance(value, torch.Tensor):
            return _unchanged
        if type(value) in (dict, collections.OrderedDict):
            return _unless_flat
        return super()._method_for(value)

    def _code(self, value: Any, path: KeyPath) -> Any:
        return self._opaque(value, path)

    def _part(self, value: Any, path: KeyPath) -> Any:
        return self._opaque(value, path)

    def _holder(self, holder: Holder, value: Any, path: KeyPath) -> Any:
        if holder is not OBJECT:
            return super()._holder(holder, value, path)
        records: list[dict[Any, Any]] = [self.notes, self._seen, self._nodes, self.opaque]
        counts = list(map(len, records))
        node = super()._holder(holder, value, path)
        if len(self.opaque) == counts[-1] and not hasattr(type(value), "__del__"):
            return node
        for record, count in zip(records, counts, strict=True):  # Undo what it has noted.
            while len(record) > count:
                record.popitem()
        return self._opaque(value, path)


def _unchanged(encoder: Encoder, value: Any, path: KeyPath) -> Any:
    return value


def _unless_flat(encoder: Encoder, value: Any, path: KeyPath) -> Any:
    """Pass quickly over a module's state dict, and over each parameter's in an optimizer's."""
    is_flat = _FLAT.issuperset(map(type, value.values())) and ATOMS.issuperset(map(type, value))
    return value if is_flat else encoder._once(value, path)
