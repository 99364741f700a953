"""`rollback`, which undoes what a `with` block did to training state.

Pickles from 0.1.0 can name `rollback` and `Rollback` in this module. Keep those names.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import torch

from statecache import _loaders, _rng, _torch_compat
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

    def _steps_for(self, obj: Any) -> Iterator[_Step]:
        """Snapshot `obj`, and yield the functions that restore it, in the order to call them."""
        if isinstance(obj, torch.Tensor):
            yield self._step_for_tensor(obj, with_values=True)
            return
        if _loaders.is_stateful_loader(obj):
            yield _loaders.record(obj)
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
        objects: Modules (weights, all buffers, gradients, modes), optimizers (state and groups),
            tensors, and anything with `state_dict` and `load_state_dict`. None is ignored.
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
        steps = [step for obj in objects for step in snapshot._steps_for(obj)]
        steps += _watch_unlisted_schedules(objects)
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


def unlisted_schedules(objects: tuple[Any, ...]) -> list[Any]:
    """Return the runs of the schedcb schedules that follow these optimizers, and are not listed."""
    optimizers = [each for each in objects if isinstance(each, torch.optim.Optimizer)]
    inner = [
        x
        for each in optimizers
        for x in vars(each).values()
        if isinstance(x, torch.optim.Optimizer)
    ]
    runs = [run for each in optimizers + inner for run in vars(each).get("_schedcb_runs", ())]
    listed = [getattr(getattr(each, "schedule", each), "scheduler", None) for each in objects]
    return [run for run in runs if not any(run.scheduler is each for each in listed)]


def warn_of_schedule(run: Any) -> None:
    warnings.warn(
        f"The optimizer's {type(run.scheduler).__name__} schedule is not among the objects, so it "
        "does not go back, and the next rates will be wrong. List it beside the optimizer.",
        stacklevel=2,
    )


def _watch_unlisted_schedules(objects: tuple[Any, ...]) -> list[_Step]:
    def check(run: Any, place: tuple[int, int]) -> None:
        if (run.steps, run.position) != place:
            warn_of_schedule(run)

    runs = unlisted_schedules(objects)
    return [functools.partial(check, run, (run.steps, run.position)) for run in runs]


def _record_structure(module: torch.nn.Module) -> _Step:
    """Record a module's class, mode, children, tensors and hooks, which `weight_norm` changes."""
    cls = type(module)
    attributes = dict(vars(module))
    own = {name: attributes[name] for name in _torch_compat.STRUCTURE if name in attributes}
    contents = [(each, each.copy()) for each in own.values() if isinstance(each, dict | set)]

    def undo() -> None:
        module.__class__ = cls
        current = vars(module)
        current.update(attributes | current | own)
        for container, entries in contents:
            container.clear()
            container.update(entries)
        # Plain attributes stay, unless a new one hides a method, a tensor or a child.
        for name in current.keys() - attributes.keys():
            if hasattr(cls, name) or any(name in container for container, _ in contents):
                del current[name]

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
