"""`Merge`: pair saved values with live ones, and plan the changes that make the two equal."""

import collections
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ckptio._base.trees import MISSING, KeyPath, at, children, label, updated
from ckptio._state.plan import Saved
from ckptio._state.values import leaves
from ckptio._state.values.classes import Names, UnknownNameError, is_code, name_of
from ckptio._state.values.filling import Filler
from ckptio._state.values.holders import GENERATOR, HOLDERS, LOADABLE, OBJECT, Holder, holder_of
from ckptio._state.values.leaves import ATOMS, Note
from ckptio._state.wrappers import with_keys_of

_NO_NOTE: Note = {}


class Merge:
    """Finds the object that stands for each saved node. Nothing live changes until `apply`.

    That object is the node's live twin if it has one that fits, and else a new one of its class.

    Args:
        parts: The live objects that have handlers of their own. They stay where they are.
        root: The part whose state dict is rebuilt, if that is the job.

    Attributes:
        mismatches: Why a node can't be restored, by its path. Its twin then stays.
    """

    def __init__(
        self,
        saved: Saved,
        names: Names,
        filler: Filler,
        parts: Mapping[KeyPath, Any],
        root: KeyPath = (),
    ) -> None:
        self.mismatches: dict[KeyPath, str] = {}
        self._saved = saved
        self._root = root
        self._names = names
        self._filler = filler
        self._parts = {saved.first_place(path): part for path, part in parts.items()}
        self._part_ids = set(map(id, parts.values()))
        self._twins: dict[KeyPath, Any] = {}
        self._claims: dict[int, tuple[KeyPath, Any]] = {}  # It keeps each twin, and so its id.
        self._entry_names: set[object] = set()
        self._results: dict[KeyPath, Any] = {}
        self._fills = collections.deque[Callable[[], None]]()

    def reserve(self, path: KeyPath, live: Any) -> None:
        """Make `live` the twin of the node at `path`, wherever that node is met first."""
        self._entry_names.add(path[0])
        first = self._saved.first_place(path)
        is_worth_keeping = type(live) not in ATOMS and first not in self._twins
        if is_worth_keeping and self._claim(live, first):
            self._twins[first] = live

    def result(self, path: KeyPath, live: Any = MISSING) -> Any:
        """Return the object for the node at `path`. It is complete after `apply`."""
        first = self._saved.first_place(path)
        return self._node(first, at(self._saved.entries, first), live)

    def apply(self) -> None:
        """Make the changes for all results so far. A second call does nothing."""
        self._filler.apply()
        while self._fills:
            self._fills.popleft()()

    def _node(self, path: KeyPath, node: Any, live: Any) -> Any:
        note = self._saved.notes.get(path, _NO_NOTE)
        if note.get("kind") == "alias":
            return self.result(path, live)
        if path in self._results:
            return self._results[path]
        live = self._twins.get(path, live)
        try:
            result = self._first(path, node, note, live)
        except UnknownNameError as error:
            result = self._saved.originals.get(path, MISSING)
            if result is MISSING:
                self.mismatches[path] = str(error)
                result = None if live is MISSING else live
        return result if type(result) in ATOMS else self._results.setdefault(path, result)

    def _first(self, path: KeyPath, node: Any, note: Note, live: Any) -> Any:
        kind = note.get("kind")
        if path in self._parts:
            return self._parts[path]
        if "is_part" in note and path != self._root:
            raise UnknownNameError("it has a state_dict, and has to be built before the restore")
        if id(live) in self._part_ids:
            live = MISSING
        if kind in leaves.KINDS:
            return leaves.decode(node, note, live, self._names)
        if kind == GENERATOR.name and not self._saved.is_own and holder_of(type(live)) is GENERATOR:
            return live  # It must not repeat another rank's numbers.
        if kind == "code":
            return self._code(node, live)
        if isinstance(node, torch.Tensor):
            place = note.get("view", [None])[0]
            whole = self.result(place) if place and place[0] in self._entry_names else None
            return self._filler.choose(live, node, note, whole, is_free=self._claim(live, path))
        if kind in HOLDERS:
            return self._holder(HOLDERS[kind], path, node, note, live)
        if kind:
            raise ValueError(f"{self._saved.name} holds a {kind}. Upgrade ckptio.")
        if type(node) in LOADABLE and (holder := holder_of(type(node))):
            return self._holder(holder, path, node, note, live)
        return live if _is_same(node, live) else node

    def _code(self, name: str, live: Any) -> Any:
        if live is not MISSING and is_code(type(live)):
            return live
        try:
            return self._names.find_code(name)
        except UnknownNameError:
            if live is MISSING:
                raise
            return live

    def _holder(self, holder: Holder, path: KeyPath, node: Any, note: Note, live: Any) -> Any:
        if type(node) is dict and not note and self._is_object_for(node, live):
            holder = OBJECT
        is_alike = self._is_alike(holder, node, note, live)
        cls = type(live) if is_alike else self._class_of(holder, node, note)
        own = holder.contents(live, note) if is_alike and holder is not GENERATOR else ()
        if holder.is_immutable(cls):
            contents = self._contents(path, node, own, live)
            if holder is OBJECT and is_alike:
                contents = own | contents
            if is_alike and _has_same_items(contents, own):
                return live
            return holder.build(cls, contents, note)
        is_twin = is_alike and holder.fits(live, note) and self._claim(live, path)
        if not is_twin and path in self._saved.originals:
            return self._saved.originals[path]
        target = live if is_twin else self._new(holder, cls, node, note, live if is_alike else None)
        self._results[path] = target  # Before its contents, which may lead back to it.
        if holder is OBJECT and is_twin:  # A function that it has yet to get is left to it too.
            node = {key: item for key, item in node.items() if not self._is_code((*path, key))}
        contents = self._contents(path, node, own, live)
        self._fills.append(functools.partial(holder.fill, target, contents, note))
        return target

    def _contents(self, path: KeyPath, node: Any, own: Any, live: Any) -> Any:
        """Return `node` with a result for each item. `own` are the contents of `live`."""
        if type(node) is set:
            return node
        twins = children(own)
        items = children(node)
        keys = list(items)
        if isinstance(own, dict) and torch.Tensor in map(type, own.values()):
            node = with_keys_of(own, node)
            keys = list(children(node))
        changed = {}
        for key, (saved_key, item) in zip(keys, items.items(), strict=True):
            inner = (*path, saved_key)
            note = self._saved.notes.get(inner, _NO_NOTE)
            if type(item) in ATOMS and not note and inner not in self._parts:
                continue
            twin = twins.get(key, MISSING)
            if twin is MISSING and "factory" in note and _has_factory(live):
                twin = live.default_factory()  # Only it knows the inner dict's own factory.
            changed[key] = self._node(inner, item, twin)
        return updated(node, changed)

    def _is_code(self, path: KeyPath) -> bool:
        return self._saved.notes.get(path, _NO_NOTE).get("kind") == "code"

    def _is_alike(self, holder: Holder, node: Any, note: Note, live: Any) -> bool:
        """Tell whether `live` supplies the class. It does for one that has moved or was renamed."""
        cls = type(live)
        if live is MISSING or holder_of(cls) is not holder or is_code(cls):
            return False
        if "class" not in note:
            # A state dict's `_metadata` would be lost in a placeholder.
            return not getattr(node, "__dict__", None) or hasattr(live, "__dict__")
        if cls in LOADABLE:
            return False
        name = note["class"]
        is_named = any(each.__name__ == name.rpartition(".")[2] for each in cls.__mro__)
        return is_named or self._names.class_named(name) is None

    def _is_object_for(self, node: dict[Any, Any], live: Any) -> bool:
        """Tell whether an object now stands where a dict of its attributes was saved."""
        is_object = holder_of(type(live)) is OBJECT and not is_code(type(live))
        return is_object and bool(node) and node.keys() <= OBJECT.items(live, _NO_NOTE).keys()

    def _class_of(self, holder: Holder, node: Any, note: Note) -> Any:
        if "class" not in note:
            return holder.base if note else type(node)
        cls = self._names.find_class(note["class"], holder.base)
        if holder_of(cls) is not holder:
            raise UnknownNameError(f"its class {name_of(cls)} is not a plain one")
        return cls

    def _new(self, holder: Holder, cls: Any, node: Any, note: Note, like: Any) -> Any:
        if "factory" in note and _has_factory(like):
            value = holder.new(cls, {}, self._names)
            value.default_factory = like.default_factory
            return value
        value = holder.new(cls, note, self._names)
        if type(node) is cls is collections.OrderedDict:
            vars(value).update(vars(node))
        return value

    def _claim(self, live: Any, path: KeyPath) -> bool:
        return self._claims.setdefault(id(live), (path, live))[0] == path


def rebuilt(saved: Saved, path: KeyPath, names: Names) -> Any:
    """Return the state dict at `path` as it was captured, or raise `UnknownNameError`."""
    if "has_notes" not in saved.notes.get(path, _NO_NOTE):
        return at(saved.entries, path)
    merge = Merge(saved, names, Filler(saved, (), dict), {}, root=path)
    result = merge.result(path)
    for place, reason in merge.mismatches.items():
        raise UnknownNameError(f"{label(place)} can't be restored: {reason}")
    merge.apply()
    return result


def _has_factory(value: Any) -> bool:
    return isinstance(value, collections.defaultdict) and value.default_factory is not None


def _has_same_items(new: Any, old: Any) -> bool:
    items = children(new)
    others = children(old)
    return items.keys() == others.keys() and all(_is_same(items[key], others[key]) for key in items)


def _is_same(new: Any, old: Any) -> bool:
    return new is old or (type(new) is type(old) and type(new) in ATOMS and repr(new) == repr(old))
