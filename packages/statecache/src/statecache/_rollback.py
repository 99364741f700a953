"""`rollback`, which undoes what a `with` block did to training state.

Pickles from 0.1.0 can name `rollback` and `Rollback` in this module. Keep those names.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import torch

from statecache import _attributes, _loaders, _rng, _schedulers
from statecache._cacher import StateCacher, private_key
from statecache._pickling import is_dense, refuse_lazy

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
        run_all(self._steps)

    def keep(self) -> None:
        """Keep the changes: do not roll back when the block ends."""
        self._is_kept = True

    def _store(self, value: object) -> Hashable:
        key = private_key()
        self._cacher.store(key, value)
        self._keys.append(key)
        return key

    def _drop(self) -> None:
        self._steps = None
        for key in self._keys:
            if key in self._cacher:
                del self._cacher[key]

    def _steps_for_all(self, listed: tuple[Any, ...]) -> Iterator[_Step]:
        """Snapshot them, and yield the functions that restore them, in the order to call them."""
        roots = [each for each in listed if isinstance(each, torch.nn.Module)]
        modules = [module for root in roots for module in root.modules()]
        tensors = [tensor for root in roots for tensor in (*root.parameters(), *root.buffers())]
        covered = set(map(id, [*listed, *tensors]))
        objects = list(listed)
        yield from map(_attributes.record_module, modules)
        for value in _attributes.values_in(modules):
            if id(value) in covered:
                continue
            if _attributes.has_state(value):
                objects.append(value)
            else:
                yield from self._steps_for_attribute(value)
        for obj in objects:
            yield from self._steps_for(obj)
        yield from _schedulers.record(objects)

    def _steps_for_attribute(self, value: Any) -> Iterator[_Step]:
        if isinstance(value, torch.Tensor):
            if _has_values(value):
                yield self._step_for_plain_tensor(value)
        elif _attributes.is_writable_array(value):
            key = self._store(value)
            yield lambda: operator.setitem(value, ..., self._cacher.retrieve(key))
        else:
            yield from _attributes.record(value)

    def _step_for_plain_tensor(self, tensor: torch.Tensor) -> _Step:
        if tensor.requires_grad and tensor.is_leaf:
            return self._step_for_tensor(tensor, with_values=True)
        memory = tensor.detach()
        key = self._store(memory)

        def undo() -> None:
            if not _has_values(tensor):
                return
            if is_dense(tensor) and not _is_same_memory(tensor, memory):
                tensor.data = memory
            # Write only after a change, as it may be a view of a read-only file.
            if not (is_dense(tensor) and _has_same_bits(tensor, self._cacher.retrieve(key))):
                with torch.inference_mode(tensor.is_inference()):
                    self._cacher.restore(key, tensor)

        return undo

    def _steps_for(self, obj: Any) -> Iterator[_Step]:
        if isinstance(obj, torch.Tensor):
            yield self._step_for_tensor(obj, with_values=True)
            return
        if _loaders.is_stateful_loader(obj):
            yield _loaders.record(obj)
            return
        if isinstance(obj, torch.nn.Module):
            in_state = set(map(id, obj.state_dict(keep_vars=True).values()))
            for tensor in *obj.parameters(), *obj.buffers():
                yield self._step_for_tensor(tensor, with_values=id(tensor) not in in_state)
        elif isinstance(obj, torch.optim.Optimizer):
            yield _schedulers.record_attached(obj)
            yield _record_groups(obj)
        yield functools.partial(self._cacher.restore, self._store(obj.state_dict()), obj)

    def _step_for_tensor(self, tensor: torch.Tensor, *, with_values: bool) -> _Step:
        refuse_lazy(tensor)
        memory = tensor.detach()
        requires_grad = tensor.requires_grad
        values = self._store(memory) if with_values else None
        grad = tensor.grad if tensor.is_leaf else None
        gradient = None if grad is None else self._store(grad)
        was_dense = grad is not None and is_dense(grad)

        def undo() -> None:
            # `.to()` and `.half()` replace a parameter's storage. Reattach the original one.
            if is_dense(tensor) and not _is_same_memory(tensor, memory):
                tensor.grad = None
                tensor.data = memory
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
        objects: Modules (weights, buffers, gradients, modes and plain attributes), optimizers
            (state, groups and schedulers), tensors, and anything with `state_dict` and
            `load_state_dict`. None is ignored.
        rng: Also restore Python's, NumPy's and torch's global generators.
        generators: Other generators to restore, such as a DataLoader's.
        cacher: The cacher for the snapshot, such as one on disk. By default it stays in memory.

    Examples:
        >>> with rollback(weights := torch.zeros(2)):
        ...     weights += 1
        >>> weights
        tensor([0., 0.])
    """
    objects = checked_objects(objects, "rollback")
    snapshot = Rollback(cacher or StateCacher())
    try:
        steps = list(snapshot._steps_for_all(objects))
        snapshot._steps = steps + _rng.capture(generators, with_globals=rng)
        try:
            yield snapshot
        finally:
            if not snapshot._is_kept:
                snapshot.restore()
    finally:
        snapshot._drop()


def checked_objects(objects: Iterable[object], taker: str) -> tuple[Any, ...]:
    """Leave out None, and refuse what has no state."""
    kept = tuple(obj for obj in objects if obj is not None)
    for obj in kept:
        if not isinstance(obj, torch.Tensor) and not hasattr(obj, "load_state_dict"):
            hint = ", and generators as generators=[...]" if taker == "rollback" else ""
            raise TypeError(
                f"{taker} takes tensors and objects with a state_dict, got {type(obj).__name__}. "
                f"Pass each object as a separate argument{hint}."
            )
    return kept


def run_all(steps: Iterable[_Step]) -> None:
    """Run every step, even if some fail. Then raise the first failure."""
    errors = []
    for step in steps:
        try:
            step()
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]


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


def _has_values(tensor: torch.Tensor) -> bool:
    """FSDP leaves views of freed memory on its modules."""
    if is_dense(tensor):
        return tensor.untyped_storage().nbytes() > 0
    return not (tensor.is_meta or torch.nn.parameter.is_lazy(tensor))


def _has_same_bits(left: torch.Tensor, right: torch.Tensor) -> bool:
    # The view needs a last dimension of stride 1.
    as_bytes = (each.detach().unsqueeze(-1).view(torch.uint8) for each in (left, right))
    return torch.equal(*as_bytes)
