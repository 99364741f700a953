"""The gradients that no optimizer step has used yet, as between two micro-batches."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ckptio._base.staging import as_lists
from ckptio._base.trees import KeyPath
from ckptio._state.entries import HIDDEN, Context, Handler, Role
from ckptio._state.plan import Plan
from ckptio._state.run.tracking import Tracker
from ckptio._state.tensors import is_sharded

NAME = f"{HIDDEN}gradients"


class Gradients:
    """Sorts the gradients of a run's parameters by what a step has to hold of them.

    Attributes:
        own: This rank's record: the names of the gradients that are zero, and its summands.
        values: The others. They are an entry of their own, so that ranks store equal ones once.
    """

    def __init__(self, parameters: Mapping[str, torch.Tensor], trackers: Sequence[Tracker]) -> None:
        used = {key: each for tracker in trackers for key, each in tracker.used.items()}
        zeros = []
        pending = {}
        for name, parameter in parameters.items():
            gradient = parameter.grad
            step = used.get(id(parameter))
            if gradient is not None and not (step and step.is_still(gradient)):
                pending[name] = gradient.detach()
            elif gradient is not None and step and step.is_kept:
                # An optimizer skips a parameter without one, but not with zeros.
                zeros.append(name)
        for name in _all_zero(pending):
            zeros.append(name)
            del pending[name]
        self.values: dict[str, torch.Tensor] = {}
        self.own: dict[str, Any] = {"zeros": zeros, "values": {}, "partial": {}}
        for name, gradient in pending.items():
            self._add(name, gradient)

    def _add(self, name: str, gradient: Any) -> None:
        placements = getattr(gradient, "placements", ())
        partial = [each.is_partial() for each in placements]
        if any(partial):  # Each rank has a summand.
            self.own["partial"][name] = partial
            self.own["values"][name] = gradient.to_local()
        else:
            self.values[name] = gradient


class GradientsHandler(Handler):
    """Its value is the run's parameters, by name. It has its turn after the run's."""

    is_random_state = True

    def __init__(
        self, parameters: Mapping[str, torch.Tensor], gradients: Callable[[], Gradients]
    ) -> None:
        super().__init__((NAME,), parameters)
        self._gradients = gradients

    def capture(self) -> Any:
        return self._gradients().values

    def peek(self) -> Any:
        return {name: each for name, each in self.value.items() if is_sharded(each)}

    def role_of(self, keys: KeyPath, tensor: torch.Tensor) -> Role:
        return Role.STATISTIC

    def is_divisible(self, node: Any) -> bool:
        return True

    def plan(self, saved: Any, context: Context) -> Plan:
        return Plan(lambda: _set(self.value, saved or {}))

    def parts_kept_as_loaded(self, saved: Any) -> list[KeyPath]:
        return []


def restore(parameters: Mapping[str, torch.Tensor], own: Mapping[str, Any]) -> None:
    """Give the parameters the gradients of the record, and clear all others."""
    for parameter in parameters.values():
        parameter.grad = None
    for name in parameters.keys() & own.get("zeros", ()):
        parameters[name].grad = torch.zeros_like(parameters[name])
    values = dict(own.get("values", {}))
    for name in parameters.keys() & own.get("partial", ()):
        values[name] = _as_summand(values[name], parameters[name], own["partial"][name])
    _set(parameters, values)


@torch.inference_mode(False)
def _set(parameters: Mapping[str, torch.Tensor], gradients: Mapping[str, Any]) -> None:
    for name, gradient in gradients.items():
        parameter = parameters.get(name)
        if parameter is None or torch.nn.parameter.is_lazy(parameter):
            continue
        if type(gradient) is type(parameter.detach()) and gradient.shape == parameter.shape:
            dtype = getattr(parameter, "grad_dtype", parameter.dtype) or gradient.dtype
            parameter.grad = gradient.to(parameter.device, dtype)


def _all_zero(gradients: dict[str, Any]) -> list[str]:
    """Name those that `zero_grad(set_to_none=False)` has left.

    Shards don't count, since the ranks would have to agree on them.
    """
    dense = {
        name: each
        for name, each in gradients.items()
        if type(each) is torch.Tensor and each.layout is torch.strided
    }
    counts = as_lists([each.count_nonzero().view(1) for each in dense.values()])
    return [name for name, (count,) in zip(dense, counts, strict=True) if not count]


def _as_summand(local: torch.Tensor, parameter: Any, partial: list[bool]) -> torch.Tensor:
    from torch.distributed.tensor import DTensor, Partial

    pairs = zip(parameter.placements, partial, strict=True)
    placements = [Partial() if is_partial else each for each, is_partial in pairs]
    form = {"shape": parameter.shape, "stride": parameter.stride()}
    return DTensor.from_local(local.to(parameter.device), parameter.device_mesh, placements, **form)
