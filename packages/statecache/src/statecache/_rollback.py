"""`rollback`, which undoes what a `with` block did to training state.

Pickles from 0.1.0 name `statecache._rollback.rollback`, so that name must stay importable.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import torch

from statecache import _rng, _torch_compat
from statecache._cacher import StateCacher
from statecache._pickling import is_dense

_Step = Callable[[], object]


class Rollback:
    """The moment at which a `rollback` block began."""

    def __init__(self, cacher: StateCacher) -> None:
        self._cacher = cacher
        self._keys: list[Hashable] = []
        self._steps: list[_Step] | None = []
        self._is_kept = False

    def restore(self) -> None:
        """Go back now. It may be called any number of times inside the block."""
        if self._steps is None:
            raise RuntimeError("The rollback block has ended, and its snapshot is gone.")
        for step in self._steps:
            step()

    def keep(self) -> None:
        """Leave the block without going back."""
        self._is_kept = True

    def _store(self, value: object) -> Hashable:
        self._cacher.store(key := object(), value)
        self._keys.append(key)
        return key

    def _drop(self) -> None:
        self._steps = None
        for key in self._keys:
            if key in self._cacher:
                del self._cacher[key]

    def _steps_for(self, obj: Any) -> Iterator[_Step]:
        """Snapshot `obj`, and yield the steps that put it back, in their order."""
        if isinstance(obj, torch.Tensor):
            yield self._step_for_tensor(obj, with_values=True)
            return
        if isinstance(obj, torch.nn.Module):
            yield from map(_structure_of, obj.modules())
            in_state = set(map(id, obj.state_dict(keep_vars=True).values()))
            for tensor in *obj.parameters(), *obj.buffers():
                yield self._step_for_tensor(tensor, with_values=id(tensor) not in in_state)
        elif isinstance(obj, torch.optim.Optimizer):
            yield _groups_of(obj)
        yield functools.partial(self._cacher.restore, self._store(obj.state_dict()), obj)

    def _step_for_tensor(self, tensor: torch.Tensor, *, with_values: bool) -> _Step:
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError("A lazy module can't be rolled back. Run one batch through it first.")
        memory, requires_grad = tensor.detach(), tensor.requires_grad
        values = self._store(memory) if with_values else None
        grad = tensor.grad if tensor.is_leaf else None
        gradient = None if grad is None else self._store(grad)
        was_dense = grad is not None and is_dense(grad)

        def put_back() -> None:
            # `.to()` and `.half()` give a parameter other memory.
            if is_dense(tensor) and not _is_same_memory(tensor, memory):
                tensor.grad, tensor.data = None, memory
            if values is not None:
                self._cacher.restore(values, tensor)
            if not tensor.is_leaf:
                return
            tensor.requires_grad_(requires_grad)
            if gradient is None:
                tensor.grad = None
            elif tensor.grad is not None and is_dense(tensor.grad) and was_dense:
                self._cacher.restore(gradient, tensor.grad)
            else:
                tensor.grad = self._cacher.retrieve(gradient)

        return put_back


@contextlib.contextmanager
def rollback(
    *objects: object,
    rng: bool = True,
    generators: Iterable[object] = (),
    cacher: StateCacher | None = None,
) -> Iterator[Rollback]:
    """Put `objects` back when the block ends, also on an exception.

    Training after the block is bit-identical to training without it.

    Args:
        objects: Modules (weights, all buffers, gradients, modes), optimizers (state and groups),
            tensors, and anything with `state_dict` and `load_state_dict`. None is passed over.
        rng: Also put back Python's, NumPy's and torch's global generators.
        generators: Further generators, such as a DataLoader's.
        cacher: Where the snapshot is kept, such as on disk; by default in memory.

    Examples:
        with rollback(model, optimizer) as snapshot:
            if try_something() < best_loss:
                snapshot.keep()
    """
    objects = tuple(obj for obj in objects if obj is not None)
    for obj in objects:
        if not isinstance(obj, torch.Tensor) and not hasattr(obj, "load_state_dict"):
            raise TypeError(
                f"rollback takes tensors and objects with a state_dict, got {type(obj).__name__}. "
                "Pass each as an argument of its own, and generators as generators=[...]."
            )
    snapshot = Rollback(cacher or StateCacher())
    try:
        steps = [step for obj in objects for step in snapshot._steps_for(obj)]
        snapshot._steps = steps + _rng.capture(generators, with_globals=rng)
        try:
            yield snapshot
        finally:
            if not snapshot._is_kept:
                snapshot.restore()
    finally:
        snapshot._drop()


def _structure_of(module: torch.nn.Module) -> _Step:
    """Note a module's mode and which tensors it holds, since a forward pass may rebind a buffer."""
    training, children = module.training, dict(module.named_children())
    tables = [(table, dict(table)) for table in _torch_compat.tensor_tables(module)]

    def put_back() -> None:
        module.training = training
        for name, child in children.items():
            if getattr(module, name, None) is not child:
                setattr(module, name, child)
        for table, entries in tables:
            table.clear()
            table.update(entries)

    return put_back


def _groups_of(optimizer: torch.optim.Optimizer) -> _Step:
    """Note an optimizer's groups, since `add_param_group` would make the snapshot not fit."""
    groups = [(group, list(group["params"])) for group in optimizer.param_groups]

    def put_back() -> None:
        optimizer.param_groups[:] = [group for group, _ in groups]
        for group, parameters in groups:
            group["params"][:] = parameters

    return put_back


def _is_same_memory(left: torch.Tensor, right: torch.Tensor) -> bool:
    return (left.device, left.dtype) == (right.device, right.dtype) and (
        (left.data_ptr(), left.shape, left.stride())
        == (right.data_ptr(), right.shape, right.stride())
    )
