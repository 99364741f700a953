"""Find the process's DDP modules, since a state often holds only the module inside one."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ckptio._base import dist_compat
from ckptio._base.ranks import is_distributed
from ckptio._state import searching

_found: list[weakref.ref[Any]] = []  # The newest comes last.
# These are called with each one that is built from now on. It has yet to get its module.
on_construction: list[Callable[[Any, torch.nn.Module], None]] = []


def by_first_parameter() -> dict[torch.Tensor, Any]:
    """Return the newest wrapper around each module. The process is searched only once."""
    if not is_distributed() or torch.distributed.get_world_size() == 1:
        return {}
    _begin_watching()
    _found[:] = [each for each in _found if each() is not None]
    built = (each() for each in _found)
    return {first_parameter(each): each for each in built if dist_compat.is_built(each)}


def first_parameter(module: Any) -> Any:
    return next(module.parameters(), None)


@functools.cache
def _begin_watching() -> None:
    _found.extend(map(weakref.ref, searching.instances_of(DistributedDataParallel)))
    torch.nn.modules.module.register_module_module_registration_hook(_note)


def _note(parent: torch.nn.Module, name: str, child: torch.nn.Module) -> None:
    if isinstance(parent, DistributedDataParallel) and name == "module":
        _found.append(weakref.ref(parent))
        for callback in on_construction:
            callback(parent, child)
