"""The flags that training may change in a module, and that its `state_dict` leaves out."""

from collections.abc import Mapping

import torch

# By attribute, and then by the name of the parameter or submodule. Checkpoints store these.
Flags = dict[str, dict[str, bool]]


def read(module: torch.nn.Module) -> Flags:
    """Return the flags. Lightning's finetuning callbacks also switch `track_running_stats`."""
    modules = dict(module.named_modules())
    return {
        "requires_grad": {name: each.requires_grad for name, each in module.named_parameters()},
        "training": {name: each.training for name, each in modules.items()},
        "track_running_stats": {
            name: each.track_running_stats
            for name, each in modules.items()
            if isinstance(each, torch.nn.modules.batchnorm._BatchNorm)
        },
    }


def changed(first: Flags, now: Flags) -> Flags:
    return {
        attribute: {
            n: value for n, value in flags.items() if first[attribute].get(n, value) != value
        }
        for attribute, flags in now.items()
    }


def write(module: torch.nn.Module, flags: Mapping[str, Mapping[str, bool]]) -> None:
    owners = dict(module.named_modules()) | dict(module.named_parameters())
    for attribute, values in flags.items():
        for name in values.keys() & owners.keys():
            setattr(owners[name], attribute, values[name])
