"""Bare tensors, and the ordinary values: containers, arrays, generators and plain objects."""

import collections
import functools
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import torch

from ckptio._base.trees import KeyPath, label, rebuild
from ckptio._state.entries import Context, Handler, Role, State
from ckptio._state.plan import Plan, describe, refused
from ckptio._state.tensors import has_tensors
from ckptio._state.values import arrays
from ckptio._state.values.encoding import Encoder, Notes
from ckptio._state.values.filling import Filler, tensor_fits
from ckptio._state.values.holders import GENERATOR, holder_of, is_mutable
from ckptio._state.values.merging import Merge


class TensorHandler(Handler):
    fills_in_place = True

    @staticmethod
    def matches(value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def capture(self) -> Any:
        return self.value.detach()

    def plan(self, saved: Any, context: Context) -> Plan:
        if describe(self.value) != describe(saved):  # `copy_` would silently broadcast or cast.
            return refused(f"it is {describe(self.value)}, but the file has {describe(saved)}")
        hollow = [self.value] if self.value.is_meta and not saved.is_meta else []
        fill = functools.partial(context.saved.fill, [(self.value, saved)])
        return Plan(fill, hollow=hollow)

    def can_defer(self, keys: KeyPath) -> bool:
        return True

    def parts_kept_as_loaded(self, saved: Any) -> list[KeyPath]:
        return []

    def role_of(self, keys: KeyPath, tensor: torch.Tensor) -> Role:
        return Role.WEIGHT if self.value.requires_grad else super().role_of(keys, tensor)

    def parameters(self) -> list[tuple[str, torch.Tensor]]:
        return [(str(self.name), self.value)]


class ValueHandler(Handler):
    """Any other entry. The parts inside it have handlers of their own.

    Args:
        tree: The value as an `Encoder` has turned it out.
        parts: The paths of all parts in the state.
    """

    def __init__(self, path: KeyPath, value: Any, tree: Any, parts: Mapping[KeyPath, Any]) -> None:
        super().__init__(path, value)
        self._tree = tree
        self._parts = parts

    @staticmethod
    def matches(value: object) -> bool:
        return True

    def capture(self) -> Any:
        return self._tree

    def encode(self, values: Encoder, notes: Notes) -> Any:
        return self._tree

    def can_defer(self, keys: KeyPath) -> bool:
        return True

    def generators(self) -> list[object]:
        return [self.value] if holder_of(type(self.value)) is GENERATOR else []

    def parts_kept_as_loaded(self, saved: Any) -> list[KeyPath]:
        def unless_placed(path: KeyPath, node: Any, live: Any) -> Any:
            has_twin = isinstance(node, torch.Tensor) and tensor_fits(live, node)
            return None if has_twin or (*self.path, *path) in self._parts else node

        return [()] if has_tensors(rebuild(saved, self._tree, unless_placed)) else []

    @classmethod
    def plan_all(cls, entries: Sequence[Handler], context: Context) -> dict[Handler, Plan]:
        """Plan them at once, because they may share objects."""
        state = context.state
        filler = Filler(context.saved, state.values.wholes, functools.partial(_owners_in, state))
        parts = {each.path: each.value for each in state if not isinstance(each, ValueHandler)}
        merge = Merge(context.saved, context.names, filler, parts)
        _reserve_twins(merge, entries, context)
        plans = {}
        for entry in entries:
            known = len(merge.mismatches)
            result = merge.result(entry.path, entry.value)
            if result is not entry.value and not isinstance(state.mapping, MutableMapping):
                raise TypeError(
                    f"{label(entry.path)} can't be updated in place, so the state must be a dict."
                )
            problems = list(merge.mismatches.items())[known:]
            mismatches = [f"{label(path)} can't be restored: {why}" for path, why in problems]
            if _is_left_behind(entry.value, result):
                plans[entry] = refused(
                    f"it is a {_form_of(entry.value)}, so the saved {_form_of(result)} can't be "
                    "restored in place. Build it as before, or put None into the state and take "
                    "the saved value from there"
                )
            else:
                apply = functools.partial(_apply, merge, entry, result, context)
                plans[entry] = Plan(apply, mismatches)
        return plans


def _owners_in(state: State) -> dict[object, KeyPath | None]:
    return dict.fromkeys(state.storages()) | state.owners(lambda each: each.peek())


def _reserve_twins(merge: Merge, entries: Sequence[Handler], context: Context) -> None:
    """Pair the entries first, and then each object that the saved state reaches in several ways."""
    for entry in entries:
        merge.reserve(entry.path, entry.value)
    names = {entry.name for entry in entries}
    live = context.state.values.by_path()
    for path, note in context.saved.notes.items():
        places = [note["of"], path] if note.get("kind") == "alias" else note.get("view", [])[:1]
        for place in places:
            if place in live and place[0] in names:
                merge.reserve(place, live[place])


def _is_left_behind(live: Any, result: Any) -> bool:
    """Tell whether a program that fills `live` through its own variable would go on with that.

    Nothing can fill an empty array, and a dict that was saved as a state dict was assigned too.
    """
    if result is live or not is_mutable(live):
        return False
    if arrays.is_array(type(live)) and not live.size:
        return False
    if type(live) is dict and type(result) is collections.OrderedDict:
        return False
    return _form_of(live) != _form_of(result)  # If they are equal, the loop has made an alias.


def _form_of(value: Any) -> str:
    """Describe what no restore in place can change."""
    name = type(value).__name__
    if arrays.is_array(type(value)):
        return f"{value.dtype} array of shape {value.shape}"
    if isinstance(value, collections.deque):
        return f"{name} with maxlen={value.maxlen}"
    if holder_of(type(value)) is GENERATOR:
        return f"generator {GENERATOR.note(value)['family']}"
    return name


def _apply(merge: Merge, entry: Handler, result: Any, context: Context) -> None:
    merge.apply()
    if result is entry.value:
        return
    entry.value = result
    context.state.mapping[entry.name] = result  # type: ignore[index]
