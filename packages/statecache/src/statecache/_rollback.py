"""`rollback`, which undoes what a `with` block did to training state.

Pickles from 0.1.0 can name `rollback` and `Rollback` in this module. Keep those names.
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
    """The snapshot that a `rollback` block took on entry."""

    def __init__(self, cacher: StateCacher) -> None:
        self._cacher = cacher
        self._keys: list[Hashable] = []
        self._steps: list[_Step] | None = []
        self._is_kept = False

    def restore(self) -> None:
        """Roll back now. You can call this any number of times inside the block."""
        if self._steps is None:
            raise RuntimeError("The rollback block has ended, and its snapshot is gone.")
        for step in self._steps:
            step()

    def keep(self) -> None:
        """Keep the changes: do not roll back when the block ends."""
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
        """Snapshot `obj`, and yield the functions that restore it, in the order to call them."""
        if isinstance(obj, torch.Tensor):
            yield self._step_for_tensor(obj, with_values=True)
            return
        if isinstance(obj, torch.nn.Module):
            yield from map(_record_structure, obj.modules())
            in_state = set(map(id, obj.state_dict(keep_vars=True).values()))
            for tensor in *obj.parameters(), *obj.buffers():
                yield self._step_for_tensor(tensor, with_values=id(tensor) not in in_state)
        elif isinstance(obj, torch.optim.Optimizer):
            yield _record_groups(obj)
        yield functools.partial(self._cacher.restore, self._store(obj.state_dict()), obj)

    def _step_for_tensor(self, tensor: torch.Tensor, *, with_values: bool) -> _Step:
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError("A lazy module can't be rolled back. Run one batch through it first.")
        memory, requires_grad = tensor.detach(), tensor.requires_grad
        values = self._store(memory) if with_values else None
        grad = tensor.grad if tensor.is_leaf else None
        gradient = None if grad is None else self._store(grad)
        was_dense = grad is not None and is_dense(grad)

        def undo() -> None:
            # `.to()` and `.half()` replace a parameter's storage. Reattach the original one.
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

        return undo


@contextlib.contextmanager
def rollback(
    *objects: object,
    rng: bool = True,
    generators: Iterable[object] = (),
    cacher: StateCacher | None = None,
) -> Iterator[Rollback]:
    """Restore the state of `objects` when the block ends, even if it raises an exception.

    Training after the block is bit-identical to training without it.

    Args:
        objects: Modules (weights, all buffers, gradients, modes), optimizers (state and groups),
            tensors, and anything with `state_dict` and `load_state_dict`. None is ignored.
        rng: Also restore Python's, NumPy's and torch's global generators.
        generators: Other generators to restore, such as a DataLoader's.
        cacher: The cacher for the snapshot, such as one on disk. By default it stays in memory.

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
                "Pass each object as a separate argument, and generators as generators=[...]."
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


def _record_structure(module: torch.nn.Module) -> _Step:
    """Record a module's mode, children and tensors, since `forward` may reassign a buffer."""
    training, children = module.training, dict(module.named_children())
    dicts = [(tensors, dict(tensors)) for tensors in _torch_compat.tensor_dicts(module)]

    def undo() -> None:
        module.training = training
        for name, child in children.items():
            if getattr(module, name, None) is not child:
                setattr(module, name, child)
        for tensors, entries in dicts:
            tensors.clear()
            tensors.update(entries)

    return undo


def _record_groups(optimizer: torch.optim.Optimizer) -> _Step:
    """Record an optimizer's groups. After `add_param_group`, the snapshot would not match them."""
    groups = [(group, list(group["params"])) for group in optimizer.param_groups]

    def undo() -> None:
        optimizer.param_groups[:] = [group for group, _ in groups]
        for group, parameters in groups:
            group["params"][:] = parameters

    return undo


def _is_same_memory(left: torch.Tensor, right: torch.Tensor) -> bool:
    return (left.device, left.dtype) == (right.device, right.dtype) and (
        (left.data_ptr(), left.shape, left.stride())
        == (right.data_ptr(), right.shape, right.stride())
    )
