"""Immutable values that `weights_only` refuses, each stored as a number, a string or a list."""

import datetime
import decimal
import enum
import fractions
import pathlib
import re
import sys
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch

from ckptio._state.values import arrays
from ckptio._state.values.classes import Names, is_transparent, name_of

Note: TypeAlias = dict[str, Any]

# These are stored as they are.
ATOMS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size}
)


class _Form(NamedTuple):
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


def _by_fields(cls: Callable[..., Any], *fields: str) -> _Form:
    return _Form(lambda value: [getattr(value, each) for each in fields], lambda data: cls(*data))


def _by_isoformat(cls: Any) -> _Form:
    return _Form(cls.isoformat, cls.fromisoformat)


_FORMS: dict[type, tuple[str, _Form]] = {
    datetime.date: ("date", _by_isoformat(datetime.date)),
    datetime.datetime: ("datetime", _by_isoformat(datetime.datetime)),
    datetime.time: ("time", _by_isoformat(datetime.time)),
    datetime.timedelta: (
        "timedelta",
        _by_fields(datetime.timedelta, "days", "seconds", "microseconds"),
    ),
    decimal.Decimal: ("decimal", _Form(str, decimal.Decimal)),
    fractions.Fraction: ("fraction", _by_fields(fractions.Fraction, "numerator", "denominator")),
    range: ("range", _by_fields(range, "start", "stop", "step")),
    re.Pattern: ("pattern", _by_fields(re.compile, "pattern", "flags")),
    slice: ("slice", _by_fields(slice, "start", "stop", "step")),
    type(pathlib.Path()): ("path", _Form(str, pathlib.Path)),
    type(pathlib.PurePath()): ("pure path", _Form(str, pathlib.PurePath)),
    uuid.UUID: ("uuid", _Form(str, uuid.UUID)),
}
_BY_NAME = dict(_FORMS.values())
_BASES: dict[str, Any] = {"int": int, "float": float, "str": str}
KINDS = {*_BY_NAME, *_BASES, "enum", "dtype", "scalar"}


def is_leaf(cls: type) -> bool:
    numpy = sys.modules.get("numpy")
    if numpy and issubclass(cls, (numpy.generic, numpy.dtype)):
        return True
    return cls in _FORMS or issubclass(cls, enum.Enum) or _base_of(cls) is not None


def encode(value: Any) -> tuple[Any, Note]:
    cls = type(value)
    if cls in _FORMS:
        kind, form = _FORMS[cls]
        return form.encode(value), {"kind": kind}
    if isinstance(value, enum.Enum):
        data = value.value if isinstance(value, enum.Flag) else value.name
        return data, {"kind": "enum", "class": name_of(cls)}
    if base := _base_of(cls):
        return base.__getnewargs__(value)[0], {"kind": base.__name__, "class": name_of(cls)}
    if isinstance(value, sys.modules["numpy"].dtype):
        return arrays.describe(value), {"kind": "dtype"}
    return arrays.encode_scalar(value), {"kind": "scalar", "dtype": arrays.describe(value.dtype)}


def decode(data: Any, note: Note, live: Any, names: Names) -> Any:
    """Return the value, which is `live` itself if that is the same."""
    if is_leaf(type(live)) and repr(encode(live)) == repr((data, note)):
        return live
    kind = note["kind"]
    if kind in _BY_NAME:
        return _BY_NAME[kind].decode(data)
    if kind == "dtype":
        return arrays.dtype_from(data)
    if kind == "scalar":
        return arrays.decode_scalar(data, note["dtype"])
    base = _BASES.get(kind, enum.Enum)
    cls = type(live)
    if cls.__name__ != note["class"].rpartition(".")[2]:
        cls = names.find_class(note["class"], base)
    if kind == "enum":
        return cls[data] if isinstance(data, str) else cls(data)
    return base.__new__(cls, data)


def _base_of(cls: type) -> Any:
    bases = (base for base in _BASES.values() if issubclass(cls, base))
    return next((base for base in bases if is_transparent(cls, base)), None)
