"""Record what `configure_optimizers` has built, so that a later attempt can see what changed."""

import copy
import functools
import math
import types
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from tunecb._values import without_numpy

Record = dict[str, Any]
_UNBOUND = types.CellType()


def record(trainer: Any) -> Record:
    """Describe the optimizers and schedulers, which must not have been restored or stepped."""
    return {
        "accumulate": trainer.accumulate_grad_batches,
        "optimizers": [
            {
                "groups": copy.deepcopy(groups_of(optimizer)),
                "code": [_describe_code(c.scheduler) for c in configs_of(optimizer, trainer)],
                "schedulers": [
                    copy_state(config.scheduler.state_dict(), trainer)
                    for config in configs_of(optimizer, trainer)
                ],
            }
            for optimizer in trainer.optimizers
        ],
    }


def convert_numpy(trainer: Any) -> None:
    """Give the optimizers plain numbers, as a checkpoint does. A NumPy float32 rounds otherwise."""
    for optimizer in trainer.optimizers:
        for group, values in zip(optimizer.param_groups, groups_of(optimizer), strict=True):
            group.update(without_numpy(values))
    for config in trainer.lr_scheduler_configs:
        state = config.scheduler.state_dict()
        plain = without_numpy(state)
        if plain is not state:
            config.scheduler.load_state_dict(plain)


def changes(old: Record, new: Record) -> Record:
    """Return the items of `new` that `old` lacks, or has with another value."""
    return {
        k: value
        for k, value in new.items()
        if k not in old or _comparable(old[k]) != _comparable(value)
    }


def configs_of(optimizer: Any, trainer: Any) -> list[Any]:
    return [c for c in trainer.lr_scheduler_configs if c.scheduler.optimizer is optimizer]


def groups_of(optimizer: Any) -> list[Record]:
    return [
        {key: value for key, value in group.items() if key not in ("params", "param_names")}
        for group in optimizer.param_groups
    ]


def copy_state(state: Record, trainer: Any) -> Record:
    """Deep-copy a scheduler's state, but not the Trainer, module or optimizers it may refer to."""
    large = trainer, trainer.lightning_module, *trainer.optimizers
    return copy.deepcopy(state, {id(each): each for each in large})


def _describe_code(scheduler: Any) -> list[Any]:
    """Describe what `state_dict` omits: the class, and the values that its functions capture."""
    found: list[Any] = [type(scheduler).__name__]
    for value in getattr(scheduler, "__dict__", {}).values():
        for item in value if isinstance(value, (list, tuple)) else [value]:
            if isinstance(item, LRScheduler):
                found.append(_describe_code(item))
            elif isinstance(item, functools.partial):
                found.append(_comparable([item.args, item.keywords]))
            elif isinstance(item, types.MethodType):
                found.append(_comparable(item.__self__))
            elif isinstance(item, types.FunctionType):
                cells = [cell for cell in item.__closure__ or () if cell != _UNBOUND]
                found.append(
                    _comparable([item.__defaults__, *(cell.cell_contents for cell in cells)])
                )
    return found


def _comparable(value: Any, depth: int = 12) -> Any:
    """Convert a value to built-in types that `==` can compare, or to None if that is impossible."""
    if depth == 0 or value is None or type(value) in (bool, int, str):
        return value if depth else None
    if isinstance(value, float):
        return None if math.isnan(value) else float(value)
    if isinstance(value, Mapping):
        return {str(key): _comparable(item, depth - 1) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str):  # OmegaConf's lists too.
        return [_comparable(item, depth - 1) for item in value]
    if isinstance(value, torch.nn.Module):  # As in `lambda step: step / self.hparams.warmup`.
        numbers = {key: item for key, item in vars(value).items() if type(item) in (int, float)}
        return _comparable([getattr(value, "hparams", None), numbers], depth - 1)
    return _comparable(value.tolist(), depth - 1) if hasattr(type(value), "tolist") else None
