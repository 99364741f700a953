"""Keep the forward pass by which a pipeline's stage finds its shapes out of a resumed run.

The stage makes that pass before its first step in each process. It draws dropout's random numbers
on torch 2.10, and moves batch norm's statistics before 2.14. The old run has made it already.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

from ckptio._base import dist_compat
from ckptio._state.rng import RNGState, preserving

_restored = weakref.WeakSet[nn.Module]()  # The modules whose next such pass must leave no trace.


def have_shapes(stages: Iterable[Any], modules: Iterable[nn.Module]) -> bool:
    """Tell whether the run has made that pass, in this process or before its restore."""
    if live := list(stages):
        return any(dist_compat.has_shapes(each) or _is_restored(each.submod) for each in live)
    return bool(_restored) and any(map(_is_restored, modules))


def restore(modules: Iterable[nn.Module], *, had_shapes: bool) -> None:
    """The stage may be built after the restore, so it is known by the modules that it holds."""
    parts = [part for module in modules for part in module.modules()]
    if had_shapes:
        _hook_stages()
        _restored.update(parts)
    else:
        _restored.difference_update(parts)


def _is_restored(module: nn.Module) -> bool:
    return any(part in _restored for part in module.modules())


@functools.cache
def _hook_stages() -> None:
    dist_compat.wrap_shape_inference(_infer_shapes)


def _infer_shapes(stage: Any, infer: Callable[[], Any]) -> Any:
    if not _is_restored(stage.submod):
        return infer()
    _restored.difference_update(stage.submod.modules())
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
