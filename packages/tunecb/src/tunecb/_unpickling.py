"""Let `weights_only=True` read a trial's checkpoint, whatever its hyperparameters are made of."""

import collections
import contextlib
import enum
import inspect
import io
import pickle
import pickletools
from collections.abc import Callable, Iterator
from typing import Any

import torch

_PROTOCOL = 2  # As in `torch.save`.
_FILLABLE = dict, collections.OrderedDict, collections.Counter  # By torch's restricted unpickler.


@contextlib.contextmanager
def allowing_classes_of(hyperparameters: object) -> Iterator[None]:
    """Allow the classes and functions that a pickle of the live `hyperparameters` names."""
    # On exit, `safe_globals` would also remove what the user has allowed.
    users = torch.serialization.get_safe_globals()
    allowed = [each for each in _safe_globals(hyperparameters) if each not in users]
    with torch.serialization.safe_globals(allowed):
        yield


def _safe_globals(value: object) -> list[Any]:
    file = io.BytesIO()
    pickler = _Recorder(file)
    pickler.dump(value)
    finder = pickle.Unpickler(io.BytesIO())
    operations = pickletools.genops(file.getvalue())
    names = [str(argument) for code, argument, _ in operations if code.name == "GLOBAL"]
    named = [finder.find_class(*name.split()) for name in names]
    allowed = []
    for each in [*named, *pickler.classes]:
        stand_in = _getattr_among(pickler.definitions) if each is getattr else each
        if isinstance(each, type) and each in pickler.filled_mappings:
            stand_in = _PlainMapping
        allowed.append((stand_in, _full_name(each)))
    return allowed


def _full_name(value: Any) -> str:
    # A NumPy function may have only a `__name__`, and a torch dtype has neither.
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", None)
    name = name or value.__reduce__()
    module = pickle.whichmodule(value, name)  # type: ignore[attr-defined]
    return f"{module}.{name}"


class _Recorder(pickle.Pickler):
    """Notes the class of each object. A pickle may not name it, as with a NumPy dtype."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, _PROTOCOL)
        self.classes: set[type] = set()
        self.filled_mappings: set[type] = set()
        self.definitions: list[object] = []  # The classes and functions that are values themselves.

    def persistent_id(self, value: object) -> str | None:
        return "tensor" if type(value) in (torch.Tensor, torch.nn.Parameter) else None

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, type) or inspect.isroutine(value):
            self.definitions.append(value)
        else:
            self.classes.add(type(value))
        if isinstance(value, dict) and value and type(value) not in _FILLABLE:
            self.filled_mappings.add(type(value))
        return NotImplemented


class _PlainMapping:
    """Stands in for a subclass of dict, such as `AttributeDict`, which torch refuses to fill."""

    def __new__(cls, *args: object) -> Any:
        return collections.OrderedDict()


def _getattr_among(definitions: list[object]) -> Callable[[object, str], object]:
    """Pickles use `getattr` for nested classes and enums. The real one would reach any code."""

    def narrow(owner: object, name: str) -> object:
        if isinstance(owner, type):
            value = getattr(owner, name)
            if isinstance(value, enum.Enum) or (value in definitions and value is not getattr):
                return value
        raise pickle.UnpicklingError(f"The attribute {name!r} of {owner!r} is not allowed.")

    return narrow
