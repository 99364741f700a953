"""Reading and writing the hyperparameters in param groups, whether numbers or tensors."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from numbers import Real
from typing import Any, NamedTuple, TypeGuard, TypeVar

from torch import Tensor
from torch.optim import Optimizer

from schedcb._plain import equal, is_numpy, to_plain

T = TypeVar("T")
Group = dict[str, Any]
Param = str | tuple[str, int]


def is_tensor(value: object) -> TypeGuard[Tensor]:
    # Rule out floats first, because `isinstance(value, Tensor)` is slow when it is false.
    return type(value) is not float and isinstance(value, Tensor)


class Slot(NamedTuple):
    """Locates one number in a param group: a key, plus an index for a tuple such as "betas"."""

    key: str
    element: int | None = None

    @classmethod
    def of(cls, param: object) -> "Slot":
        match param:
            case str(key):
                return cls(key)
            case (str(key), int(element)) if element >= 0:
                return cls(key, element)
        raise TypeError(
            "param must be a key of the param groups, such as 'weight_decay', or a key and an "
            f"index, such as ('betas', 0). It is {param!r}."
        )

    def __str__(self) -> str:
        return self.key if self.element is None else f"{self.key}[{self.element}]"

    @property
    def initial(self) -> str:
        """The key under which a group keeps the value from before the schedule."""
        return f"initial_{self.key}" + ("" if self.element is None else f"_{self.element}")

    def get(self, group: Group) -> Any:
        return group[self.key] if self.element is None else group[self.key][self.element]

    def put(self, group: Group, value: Any) -> None:
        """Set the value. A tensor is filled in place, since a CUDA graph may read it."""
        old = group.get(self.key) if self.element is None else group[self.key][self.element]
        if is_tensor(old):
            if isinstance(value, Tensor):
                old.copy_(value.reshape(old.shape))
            else:
                old.fill_(value)
            return
        if is_tensor(value):
            value = value.clone()
        if self.element is None:
            group[self.key] = value
        else:
            values = group[self.key]
            group[self.key] = (*values[: self.element], value, *values[self.element + 1 :])


LR = Slot("lr")


class DummyOptimizer(Optimizer):
    """An optimizer without parameters, for a scheduler that must not touch the real one."""

    def __init__(self, groups: Iterable[Group], defaults: Group | None = None) -> None:
        # `Optimizer.__init__` would import the compiler, which takes a second.
        self.__setstate__(
            {
                "defaults": dict(defaults or {"momentum": 0.0}),
                "state": defaultdict(dict),
                "param_groups": [{"params": [], **to_plain(group)} for group in groups],
            }
        )

    def step(self, closure: Any = None) -> Any:
        return None


def slots(group: Group) -> Iterator[Slot]:
    """Yield the slot of each number in a group."""
    for key, value in group.items():
        if _is_number(value):
            yield Slot(key)
        elif key != "params" and isinstance(value, tuple | list) and all(map(_is_number, value)):
            yield from (Slot(key, element) for element in range(len(value)))


def hyperparameters(groups: Iterable[Group]) -> list[Group]:
    return [{slot.key: to_plain(group[slot.key]) for slot in slots(group)} for group in groups]


def changed_slots(old: Group, new: Group) -> list[Slot]:
    known = set(slots(old))
    return [s for s in slots(new) if s not in known or not equal(s.get(old), s.get(new))]


def write(groups: Iterable[Group], sources: Iterable[Group], slots_to_set: Iterable[Slot]) -> None:
    """Copy the given slots from each source to its group. Remove keys that the source lacks."""
    slots_to_set = list(slots_to_set)
    for group, source in zip(groups, sources, strict=True):
        for slot in slots_to_set:
            if slot.key not in source:
                group.pop(slot.key, None)
            elif slot.key not in group:
                group[slot.key] = to_plain(source[slot.key])
            else:
                slot.put(group, slot.get(source))


def call_keeping_types(groups: list[Group], function: Callable[..., T], arguments: Any) -> T:
    """Call `function`, which sets the rates. Keep each a Python number or its original tensor.

    Some schedulers of torch 2.6 replace a tensor rate. A NumPy rate would end up in the
    optimizer's state, which would then fail to load with `weights_only=True`.
    """
    tensors = []
    for group in groups:  # This runs at each step, where a comprehension costs too much.
        if type(group["lr"]) is not float and is_tensor(group["lr"]):
            tensors.append((group, group["lr"]))
    result = function(*arguments)
    for group in groups:
        if type(group["lr"]) is not float and is_numpy(group["lr"]):
            group["lr"] = float(group["lr"])
    for group, tensor in tensors:
        value = group["lr"]
        if value is not tensor:
            group["lr"] = tensor
            LR.put(group, value)
    return result


@contextlib.contextmanager
def restore_on_error(groups: list[Group]) -> Iterator[None]:
    """Restore the groups if the block raises. Either way, their keys keep their order."""
    objects = [dict(group) for group in groups]
    values = hyperparameters(groups)
    try:
        yield
    except BaseException:
        for group, old, old_values in zip(groups, objects, values, strict=True):
            group.clear()
            group.update(old)
            write([group], [old_values], changed_slots(group, old_values))
        raise
    for group, old in zip(groups, objects, strict=True):
        ordered = {key: group[key] for key in [*old, *group] if key in group}
        group.clear()
        group.update(ordered)


def _is_number(value: object) -> bool:
    if type(value) is float:
        return True
    if isinstance(value, Tensor):
        return value.numel() == 1
    return isinstance(value, Real) and not isinstance(value, bool)
