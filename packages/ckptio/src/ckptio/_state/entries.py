"""`Handler`, the seam for a kind of object, and `State`, which has one for each entry."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch

from ckptio._base.trees import KeyPath
from ckptio._state.plan import Plan, Saved
from ckptio._state.tensors import has_tensors, storages_in


class Handler:
    """Saves and restores one entry of a state. Each kind of object has a subclass.

    A save calls `capture`. A restore calls `plan` for all entries, and then applies the plans. The
    constructor raises `TypeError` for a value that must not be in a state.

    Attributes:
        name: The entry's name.
        value: The live object.
        noun: What a message calls an object of this kind, if one needs to.
        is_per_rank: Whether each rank saves its own.
        follows_rank_0: Whether a rank that has saved none can go on from rank 0's.
        is_random_state: Whether it has its turn last, after any draws by the other entries.
        refusal: If `weights_only` refuses every such object, what is wrong and what to do.
    """

    noun: ClassVar[str] = ""
    follows_rank_0: ClassVar[bool] = False
    is_random_state: ClassVar[bool] = False
    refusal: ClassVar[str] = ""
    is_per_rank = False

    def __init__(self, name: str, value: Any) -> None:
        self.name = name
        self.value = value

    @staticmethod
    def matches(value: object) -> bool:
        raise NotImplementedError

    def capture(self) -> Any:
        """Return what is saved, as tensors and plain data. Copy nothing."""
        raise NotImplementedError

    def plan(self, saved: Any, context: "Context") -> Plan:
        """Check that `saved` fits. Change nothing."""
        raise NotImplementedError

    @classmethod
    def plan_all(cls, entries: Sequence["Handler"], context: "Context") -> dict[str, Plan]:
        """Plan the entries of this kind. Override it if their plans depend on each other."""
        return {each.name: each.plan(context.saved.entries[each.name], context) for each in entries}

    def peek(self) -> Any:
        """Return `capture()` for a look at the live tensors, or None if that would change it."""
        return self.capture()

    def comparable(self) -> Any:
        """Return the part of `capture()` that is the same in a resumed run and an unbroken one."""
        return self.capture()

    def parts_kept_as_loaded(self, saved: Any) -> list[KeyPath]:
        """Return the parts of `saved` whose tensors it keeps on whatever device they come."""
        return [()] if has_tensors(saved) else []

    def parameters(self) -> Iterable[tuple[str, torch.Tensor]]:
        """Return its parameters, by names that start with the entry's. A tied one has several."""
        return ()

    def weights(self) -> Iterable[torch.Tensor]:
        """Return its parameters without their names, which take time to build."""
        return (tensor for _, tensor in self.parameters())

    def trained(self) -> list[torch.Tensor]:
        """Return the parameters that it updates, in the order in which its state numbers them."""
        return []

    def optimizers(self) -> Iterable[torch.optim.Optimizer]:
        """Return the optimizers that it is or holds."""
        return ()


class State:
    """The user's mapping, as one call has resolved it. Iterating gives the handlers."""

    def __init__(self, mapping: Mapping[str, Any], entries: Iterable[Handler]) -> None:
        self.mapping = mapping
        self._entries = {each.name: each for each in entries}

    def __iter__(self) -> Iterator[Handler]:
        return iter(self._entries.values())

    def __getitem__(self, name: str) -> Handler:
        return self._entries[name]

    def without(self, names: Iterable[str]) -> "State":
        left_out = set(names)
        return State(self.mapping, (each for each in self if each.name not in left_out))

    def random_state_last(self) -> list[Handler]:
        return sorted(self, key=lambda each: each.is_random_state)

    def capture(self) -> dict[str, Any]:
        """Return what is saved for each entry. Nothing is copied."""
        saved = {each.name: each.capture() for each in self.random_state_last()}
        return {name: saved[name] for name in self._entries}

    def parameters(self) -> dict[str, torch.Tensor]:
        return {name: tensor for each in self for name, tensor in each.parameters()}

    def weights(self) -> list[torch.Tensor]:
        return [tensor for each in self for tensor in each.weights()]

    def optimizers(self) -> set[torch.optim.Optimizer]:
        return {optimizer for each in self for optimizer in each.optimizers()}

    def storages(self) -> set[object]:
        """Return the storages that a save would write."""
        found = set()
        for each in self:
            with contextlib.suppress(Exception):  # Some have no state before their first use.
                found |= storages_in(each.peek())
        return found

    def parts_kept_as_loaded(self, saved: Mapping[str, Any]) -> list[KeyPath]:
        """Return the saved parts that must be loaded to the device that they were saved from.

        The rest is copied to its owner's device, so loading it to a GPU would hold it there twice.
        """
        return [
            (each.name, *part)
            for each in self
            if each.name in saved
            for part in each.parts_kept_as_loaded(saved[each.name])
        ]


class Context(NamedTuple):
    """What a plan may need beside its own entry."""

    state: State
    saved: Saved
    strict: bool
