"""`Importer`: read a state's entries from any checkpoint, and leave large tensors in its files."""

import collections
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from ckptio._base.errors import MismatchError, printable
from ckptio._base.ranks import is_distributed
from ckptio._base.trees import KeyPath, at, children, rebuild, with_node
from ckptio._format.pickles.inert import Call
from ckptio._format.pickles.unpickling import read_pickle, stand_ins
from ckptio._state import optimizer_keys
from ckptio._state.deferred import Backlog, Deferred, is_fillable, settle
from ckptio._state.entries import NOTES, Handler, State, is_hidden
from ckptio._state.placement import Placement
from ckptio._state.wrappers import unwrapped, with_keys_of
from ckptio._step import named_optimizers
from ckptio._step.contents.building import Builder
from ckptio._step.contents.choosing import part_of
from ckptio._step.contents.files import Contents
from ckptio._step.contents.leaves import as_dense
from ckptio._step.reading import HIDDEN_RECORD, SavedStep, read_parameters
from ckptio._step.shard_reading import entries_needed
from ckptio._step.twins import LiveTensors
from ckptio._step.views import Wants


@dataclass
class Importer:
    """Changes nothing in `state`. `contents` must stay open until the restore is applied.

    Attributes:
        rename: Gives the live name of a module's tensor or an optimizer's parameter, or None.
    """

    contents: Contents
    state: State
    wants: Wants
    rename: Callable[[str], str | None] = lambda name: name

    def read(self, root: KeyPath = (), lone_name: Any = None) -> SavedStep:
        """The entries lie at `root`. With a `lone_name`, that is the place of the one entry."""
        saved = self._open(root, lone_name)
        backlog = self._build(saved)
        for handler in self.state:
            place = saved.first_place(handler.path)
            node = at(saved.entries, place)
            if handler.noun == "module" and isinstance(node, dict):
                saved.entries = with_node(
                    saved.entries, place, self._for_module(handler, node, saved)
                )
            elif handler.noun == "optimizer" and isinstance(node, dict):
                node = self._for_optimizer(handler, node, saved)
                saved.entries = with_node(saved.entries, place, node)
                handler.arrange(saved, self.state)
        self._refuse_per_rank(saved)
        self._find_twins(saved, backlog)
        return saved

    def _open(self, root: KeyPath, lone_name: Any) -> SavedStep:
        """Return the stand-ins and a step's records, with paths as the state has them."""
        contents = self.contents
        saved = SavedStep(contents.name, {}, Placement(self.state.weights))
        saved.notes = self._notes()
        root = saved.first_place(root)
        new_root = () if lone_name is None else (lone_name,)

        def moved(path: KeyPath) -> KeyPath:
            return (*new_root, *path[len(root) :]) if path[: len(root)] == root else (None, *path)

        node = part_of(contents, root)
        saved.entries = dict(children(node)) if lone_name is None else {lone_name: node}
        saved.notes = {
            moved(path): note | ({"of": moved(note["of"])} if "of" in note else {})
            for path, note in saved.notes.items()
        }
        recorded = read_parameters(contents.archive) if contents.archive else {}
        prefix = ".".join(map(str, root))
        for name, rows in recorded.items():
            if not root or name == prefix:
                saved.parameters[str(lone_name) if root else name] = rows
        return saved

    def _notes(self) -> dict[KeyPath, Any]:
        archive = self.contents.archive
        notes = {}
        if archive and HIDDEN_RECORD in archive.records:
            notes = stand_ins(archive.name, read_pickle(archive, HIDDEN_RECORD)).get(NOTES, {})
        return dict(Builder(self.contents).build(notes | self.contents.notes))

    def _build(self, saved: SavedStep) -> Backlog:
        """Entries that the state does not ask for stay stand-ins, so they need no trust."""
        builder = Builder(self.contents)
        modules = [each for each in self.state.entries() if each.noun == "module"]
        tensors = {key: each for key, each in saved.entries.items() if as_dense(each)}
        if tensors and len(modules) == 1 and modules[0].name not in saved.entries:
            # torchtitan saves the model's tensors at the top, beside the other entries.
            rest = {key: each for key, each in saved.entries.items() if key not in tensors}
            saved.entries = rest | {modules[0].name: tensors}
        for module in modules:
            if type(node := saved.entries.get(module.name)) is dict:
                own = {key: each for key, each in node.items() if self._is_of(module, key, each)}
                saved.entries[module.name] = own
        for name in entries_needed(self.state, saved):
            if name in saved.entries:
                saved.entries[name] = builder.build(saved.entries[name])
        return builder.backlog

    def _is_of(self, module: Handler, key: Any, node: Any) -> bool:
        """Tell a state dict's item from another value that was saved beside the tensors."""
        is_tensor = type(node) is Call and repr(node.function).startswith("torch.")
        return is_tensor or unwrapped(key) in self.wants.own.get(module.path, [unwrapped(key)])

    def _for_module(self, handler: Handler, node: dict[Any, Any], saved: SavedStep) -> Any:
        live = handler.value.state_dict(keep_vars=True)
        renamed: Any = collections.OrderedDict()
        for key, value in node.items():
            new = self.rename(key) if isinstance(key, str) else key
            if new in renamed:
                raise MismatchError(printable(f"rename gives {new} to {key} and to another."))
            if new is not None and not self._is_for_another_rank(handler, new):
                renamed[new] = value
        has_versions = hasattr(node, "_metadata") and list(renamed) == list(node)
        renamed._metadata = getattr(node if has_versions else live, "_metadata", {})
        renamed = with_keys_of(live, renamed)
        if unknown := [key for key in renamed if key not in live]:
            saved.advice = (
                f"It has names such as {unknown[0]}, which load_into's rename= can change. "
            )
        loaded = {id(live[key]) for key in live.keys() & renamed.keys()}
        for key, tensor in live.items():  # A tied weight may be saved under one of its names.
            if key not in renamed and torch.is_tensor(tensor) and id(tensor) in loaded:
                renamed[key] = tensor
        return renamed

    def _for_optimizer(self, handler: Handler, node: dict[Any, Any], saved: SavedStep) -> Any:
        node = named_optimizers.as_standard(node)
        if not optimizer_keys.is_standard(node):
            return node
        recorded = saved.parameters.pop(str(handler.name), [])
        rows = named_optimizers.rows_of(node, recorded, self.rename)
        names = named_optimizers.live_names(handler.value, self.state)
        if rows is not None and names is not None:
            rows = {n: row for n, row in rows.items() if not self._is_for_another_rank(handler, n)}
            node, problem = named_optimizers.in_live_order(rows, handler.value, names)
            if problem:
                saved.problems[handler.path] = problem
            if problem and not node["state"]:
                saved.left_out.add(handler.path)
        elif any(isinstance(key, str) for group in node["param_groups"] for key in group["params"]):
            saved.left_out.add(handler.path)
            saved.problems[handler.path] = (
                "its state was saved by parameter name, and its own parameters have none. Load it "
                "in one state with its model, or build it from named_parameters()"
            )
        return node

    def _is_for_another_rank(self, handler: Handler, key: Any) -> bool:
        own = self.wants.own.get(handler.path, ())
        return unwrapped(key) not in own and unwrapped(key) in self.wants.of_any.get(
            handler.path, ()
        )

    def _refuse_per_rank(self, saved: SavedStep) -> None:
        if not is_distributed() or dist.get_world_size() == 1:
            return
        for handler in self.state:
            is_own = handler.is_per_rank or handler.generators()
            if is_own and not is_hidden(handler.name) and handler.path[0] in saved.entries:
                saved.left_out.add(handler.path)
                saved.problems[handler.path] = (
                    "each rank needs its own, and all would get the same. Leave it out, or resume "
                    "a run of ckptio's with its manager"
                )

    def _find_twins(self, saved: SavedStep, backlog: Backlog) -> None:
        """Note the live tensor of each, and read those that their handler can't take deferred."""
        live = LiveTensors(self.state, self.wants.peeks, {})
        kept = []

        def visit(path: KeyPath, node: Any, twin: Any) -> Any:
            if type(node) is not Deferred:
                return node
            node.stored.twin = live.find(path, node)
            is_odd = torch.is_tensor(node.stored.twin) and not is_fillable(node.stored.twin)
            if is_odd or not self.state.can_defer(path):
                return settle(node)
            kept.append(node)
            return node

        needed = entries_needed(self.state, saved)
        entries = {name: node for name, node in saved.entries.items() if name in needed}
        saved.entries |= rebuild(entries, entries, visit)
        backlog.keep_only(kept)
        saved.backlogs.append(backlog)
