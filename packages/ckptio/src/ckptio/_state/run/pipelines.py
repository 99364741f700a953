"""Keep the forward pass by which a pipeline's stage finds its shapes out of a resumed run.

The stage makes that pass before its first step in each process. It draws dropout's random numbers
on torch 2.10, and moves batch norm's statistics before 2.14. The old run has made it already.

A stage is known by its parameters, as it may be built after a restore, and the state may hold its
module inside another object.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from ckptio._base import dist_compat
from ckptio._state import searching
from ckptio._state.rng import RNGState, preserving

# By optimizer, the set of parameters whose stage's next such pass must leave no trace.
_restored = WeakIdKeyDictionary()


def have_shapes(optimizers: Sequence[Optimizer], parameters: Iterable[Tensor]) -> bool:
    """Tell whether the run has made that pass, in this process or before its restore."""
    if stages := _stages_with(parameters):
        return any(dist_compat.has_shapes(each) or _is_restored(each) for each in stages)
    return any(each in _restored for each in optimizers)


def restore(
    optimizers: Sequence[Optimizer], parameters: Collection[Tensor], *, had_shapes: bool
) -> None:
    for optimizer in optimizers:
        if had_shapes:
            _watch_stages()
            _restored[optimizer] = set(parameters)
        else:
            _restored.pop(optimizer, None)


def _stages_with(parameters: Iterable[Tensor]) -> list[Any]:
    if not dist_compat.has_imported_pipelining():
        return []
    own = set(parameters)
    return [each for each in _watch_stages() if not own.isdisjoint(each.submod.parameters())]


def _is_restored(stage: Any) -> bool:
    return any(not each.isdisjoint(stage.submod.parameters()) for each in _restored.values())


@functools.cache
def _watch_stages() -> weakref.WeakSet[Any]:
    """Return the process's stages. A later one joins them when it infers its shapes."""
    dist_compat.wrap_shape_inference(_infer_shapes)
    return weakref.WeakSet(searching.instances_of(dist_compat.stage_class()))


def _infer_shapes(stage: Any, infer: Callable[[], Any]) -> Any:
    _watch_stages().add(stage)
    if not _is_restored(stage):
        return infer()
    for parameters in _restored.values():
        parameters.difference_update(stage.submod.parameters())
    with preserving([RNGState()]), _preserving_buffers(stage.submod):
        return infer()


@contextlib.contextmanager
def _preserving_buffers(module: nn.Module) -> Iterator[None]:
    saved = [
        (part, name, buffer, buffer.detach().clone())
        for part in module.modules()
        for name, buffer in part.named_buffers(recurse=False)
    ]
    try:
        yield
    finally:
        for part, name, buffer, values in saved:
            buffer.data.copy_(values)  # Unseen by autograd, as a backward pass may follow.
            setattr(part, name, buffer)
