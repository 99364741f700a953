"""The flags that a run's loop has changed in its modules, such as `requires_grad`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from ckptio._state import flags
from ckptio._state.flags import Flags
from ckptio._state.wrappers import unwrapped

# Each module's flags when a restore first saw it. Those of one that a save saw first may already
# be the loop's, so it has only the flags that are known to be as built.
_built = WeakIdKeyDictionary()


def note_as_built(module: torch.nn.Module) -> None:
    if module not in _built:
        _built[module] = flags.read(module)


def changed(module: torch.nn.Module, optimizers: Sequence[Optimizer]) -> Flags:
    now = flags.read(module)
    if module not in _built:
        _built[module] = _earlier_flags(module, now, optimizers)
    return {
        attribute: {_key(name): value for name, value in values.items()}
        for attribute, values in flags.changed(_built[module], now).items()
    }


def restore(module: torch.nn.Module, saved: Mapping[str, Mapping[str, bool]]) -> None:
    """Set the flags that the saved run had changed, and put back any that this one has."""
    wanted = {}
    for attribute, built in _built[module].items():
        loops = saved.get(attribute, {})
        wanted[attribute] = {name: loops.get(_key(name), value) for name, value in built.items()}
    flags.write(module, flags.changed(flags.read(module), wanted))


def _key(name: str) -> str:
    return str(unwrapped(f"{name}.")).strip(".")


def _earlier_flags(module: torch.nn.Module, now: Flags, optimizers: Sequence[Optimizer]) -> Flags:
    """Work out the flags at the start from the optimizers' state. Modules are built to train."""
    steps: dict[torch.Tensor, Any] = {
        parameter: state.get("step")
        for optimizer in optimizers
        for parameter, state in optimizer.state.items()
        if isinstance(state, dict) and state
    }
    counts = {p: float(n) for p, n in steps.items() if isinstance(n, torch.Tensor) and n.is_cpu}
    most = max(counts.values(), default=0)
    requires_grad = {
        name: counts.get(each, most) == most if each.requires_grad else each in steps
        for name, each in module.named_parameters()
    }
    return now | {"requires_grad": requires_grad, "training": dict.fromkeys(now["training"], True)}
