"""`Handler`, the seam for a kind of object, and `State`, which has one for each entry."""

import contextlib
import enum
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch

from ckptio._base.trees import MISSING, KeyPath, at, children, with_node
from ckptio._state.plan import Plan, Saved, refused
from ckptio._state.tensors import has_tensors, storage_of, storages_in
from ckptio._state.values.classes import Names, UnknownNameError
from ckptio._state.values.encoding import Encoder, Notes, StateDictEncoder
from ckptio._state.values.merging import rebuilt
from ckptio._state.wrappers import unwrapped

# What a step holds beside the user's entries has names that start with this.
HIDDEN = "ckptio/"
NOTES = f"{HIDDEN}notes"
RUN = f"{HIDDEN}run"
SETTINGS = f"{HIDDEN}settings"


def is_hidden(name: object) -> bool:
    return isinstance(name, str) and name.startswith(HIDDEN)


class Role(enum.Enum):
    """What it means for a tensor to differ between the ranks."""

    WEIGHT = "No rank has the whole model, or the whole state of its optimizer."
    STATISTIC = "Each rank has seen other batches, and any rank's value will do for a new one."
    OTHER = "Each rank has data of its own."


class Handler:
    """Saves and restores one object of a state. Each kind of object has a subclass.

    The object is an entry, or a part of an entry, such as an optimizer in a list. A save calls
    `capture`. A restore calls `plan` for all objects, and then applies the plans. The constructor
    raises `TypeError` for a value that must not be in a state.

    Attributes:
        path: The entry's name, and then the keys and attributes that lead to the object.
        name: The entry's name, or for a part its path with dots.
        value: The live object.
        noun: The part that it plays in a run, if any: "module", "optimizer", "scheduler", "scaler"
            or "loader". Other code asks for this, and never for a handler's class.
        is_per_rank: Whether each rank saves its own.
        follows_rank_0: Whether a rank that has saved none can go on from rank 0's.
        is_random_state: Whether it has its turn last, after any draws by the other entries.
        fills_in_place: Whether it keeps its tensors at a restore, so that aliases of them stay.
        company: How many ranks make this call together.
    """

    noun: ClassVar[str] = ""
    follows_rank_0: ClassVar[bool] = False
    is_random_state: ClassVar[bool] = False
    fills_in_place: ClassVar[bool] = False
    is_per_rank = False
    company = 1

    def __init__(self, path: KeyPath, value: Any) -> None:
        self.path = path
        self.name: Any = path[0] if len(path) == 1 else ".".join(map(str, path))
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
    def plan_all(cls, entries: Sequence["Handler"], context: "Context") -> dict["Handler", Plan]:
        """Plan the objects of this kind. Override it if their plans depend on each other."""
        plans = {}
        for each in entries:
            try:
                plans[each] = each.plan(context.saved_for(each.path), context)
            except UnknownNameError as error:
                plans[each] = refused(str(error))
        return plans

    def encode(self, values: Encoder, notes: Notes) -> Any:
        """Return `capture()` with tensors in place of arrays and so on, and add to `notes`."""
        encoder = StateDictEncoder(values.is_part)
        node = encoder.encode(self.capture(), self.path)
        if encoder.notes:
            own = notes.get(self.path, {}) | encoder.notes.get(self.path, {})
            notes.update(encoder.notes)
            notes[self.path] = own | {"has_notes": True}
        return node

    def peek(self) -> Any:
        """Return `capture()` for a look at the live tensors, or None if that would change it."""
        return self.capture()

    def by_name(self, node: Any, state: "State") -> Any:
        """Return a captured `node` with keys that mean the same on every rank."""
        return node

    def arrange(self, saved: Saved, state: "State") -> None:
        """Give its node in `saved` the keys and the order of `capture()`, as far as that fits."""

    def can_defer(self, keys: KeyPath) -> bool:
        """Tell whether `plan` takes a `Deferred` at `keys` in its saved node."""
        return False

    def is_divisible(self, node: Any) -> bool:
        """Tell whether ranks may hold different keys of `node`, as a pipeline's stages do."""
        return False

    def role_of(self, keys: KeyPath, tensor: torch.Tensor) -> Role:
        """Describe the tensor at `keys` in its captured node."""
        return Role.STATISTIC if tensor.numel() == 1 else Role.OTHER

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
        """Return the parameters that it updates."""
        return []

    def numbered(self) -> list[torch.Tensor]:
        """Return the parameters that its captured state numbers, in that order."""
        return self.trained()

    def optimizers(self) -> Iterable[torch.optim.Optimizer]:
        """Return the optimizers that it is or holds."""
        return ()

    def generators(self) -> Iterable[object]:
        """Return the random number generators whose state it restores, beside the global ones."""
        return ()

    def loader_generators(self) -> Iterable[object] | None:
        """For a loader that leaves it to the run to restore its generators, return them."""
        return None

    def progress(self) -> object:
        """For a loader, return a value that changes as soon as a loop over it goes on."""
        return None


class State:
    """The user's mapping, as one call has resolved it. Iterating gives the handlers.

    Attributes:
        values: What is known of the ordinary values in it.
    """

    def __init__(
        self, mapping: Mapping[str, Any], handlers: Iterable[Handler], values: Encoder
    ) -> None:
        self.mapping = mapping
        self.values = values
        self._handlers = {each.path: each for each in handlers}

    def __iter__(self) -> Iterator[Handler]:
        return iter(self._handlers.values())

    def __getitem__(self, name: Any) -> Handler:
        return self._handlers[name,]

    def entries(self) -> list[Handler]:
        """Return the handlers of the user's entries, without their parts."""
        return [each for each in self if len(each.path) == 1 and not is_hidden(each.name)]

    def with_noun(self, *nouns: str) -> list[Handler]:
        return [each for each in self if each.noun in nouns]

    def handler_of(self, path: KeyPath) -> Handler | None:
        """Return the innermost handler whose saved tree has the node at `path`."""
        prefixes = (path[:end] for end in range(len(path), 0, -1))
        return next((self._handlers[each] for each in prefixes if each in self._handlers), None)

    def can_defer(self, path: KeyPath) -> bool:
        handler = self.handler_of(path)
        return handler is not None and handler.can_defer(path[len(handler.path) :])

    def without(self, names: Iterable[str]) -> "State":
        left_out = set(names)
        handlers = (each for each in self if each.path[0] not in left_out)
        return State(self.mapping, handlers, self.values)

    def random_state_last(self) -> list[Handler]:
        return sorted(self, key=lambda each: each.is_random_state)

    def per_rank(self) -> set[Any]:
        """Return the names of the entries that are, or hold, something that each rank has."""
        paths = [each.path for each in self if each.is_per_rank]
        return {path[0] for path in (*paths, *self.values.generators)}

    def capture(self) -> dict[str, Any]:
        """Return what is saved for each entry, and any notes. Nothing large is copied."""
        notes = dict(self.values.notes)
        nodes = {each.path: each.encode(self.values, notes) for each in self.random_state_last()}
        contents: dict[Any, Any] = {path[0]: nodes[path] for path in self._handlers if not path[1:]}
        for path in self._handlers:
            if path[1:]:
                contents = with_node(contents, path, nodes[path])
        if self.values.tensors:
            owners = self.owners(lambda each: nodes[each.path])
            for path, tensor in self.values.tensors.items():
                if owner := owners.get(storage_of(tensor)):
                    notes[path] = notes.get(path, {}) | {"owner": owner}
        return contents | {NOTES: notes} if notes else contents

    def parameters(self) -> dict[str, torch.Tensor]:
        return {name: tensor for each in self for name, tensor in each.parameters()}

    @functools.cached_property
    def names(self) -> dict[int, tuple[str, str]]:
        """Each parameter's name by its `id`, with its entry's name in front and without."""
        found: dict[int, tuple[str, str]] = {}
        for each in self:
            for name, tensor in each.parameters():
                found.setdefault(id(tensor), (name, name.removeprefix(f"{each.name}.")))
        return found

    def weights(self) -> list[torch.Tensor]:
        return [tensor for each in self for tensor in each.weights()]

    def optimizers(self) -> set[torch.optim.Optimizer]:
        return {optimizer for each in self for optimizer in each.optimizers()}

    def storages(self) -> set[object]:
        """Return the storages that a save would write for the objects that have a state dict."""
        found = set()
        for each in self:
            if each.path not in self.values.entry_paths and not is_hidden(each.name):
                with contextlib.suppress(Exception):  # Some have no state before their first use.
                    found |= storages_in(each.peek())
        return found

    def owners(self, node_of: Callable[[Handler], Any]) -> dict[object, KeyPath]:
        """Return the place of each storage that its handler fills in place, as a module's are."""
        found: dict[object, KeyPath] = {}
        for each in self:
            node = node_of(each) if each.fills_in_place else {}
            for key, tensor in [(None, node), *children(node).items()]:
                if isinstance(tensor, torch.Tensor):
                    found.setdefault(storage_of(tensor), (each.name, unwrapped(key)))
        return found

    def parts_kept_as_loaded(self, saved: Mapping[str, Any]) -> list[KeyPath]:
        """Return the saved parts that must be loaded to the device that they were saved from.

        The rest is copied to its owner's device, so loading it to a GPU would hold it there twice.
        """
        found: dict[KeyPath, None] = {}
        for each in self:
            node = at(saved, each.path)
            for part in [] if node is MISSING else each.parts_kept_as_loaded(node):
                found[each.path[:1] if each.path[1:] else (*each.path, *part)] = None
        return list(found)


class Context(NamedTuple):
    """What a plan may need beside its own entry."""

    state: State
    saved: Saved
    strict: bool
    names: Names

    def has(self, path: KeyPath) -> bool:
        """Tell whether something was saved for the object at `path`."""
        node = at(self.saved.entries, self.saved.first_place(path))
        return node is not MISSING and (node is not None or len(path) == 1)

    def saved_for(self, path: KeyPath) -> Any:
        """Return what `capture` had returned for the object at `path`, or None."""
        if not self.has(path):
            return None
        return rebuilt(self.saved, self.saved.first_place(path), self.names)
