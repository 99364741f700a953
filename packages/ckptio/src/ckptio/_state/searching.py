"""Find the objects that nothing in a state refers to, such as an optimizer's schedulers."""

import contextlib
import gc
import itertools
import types
from collections.abc import Iterator
from typing import Any


def instances_of(*bases: type) -> list[Any]:
    """Return all that are in use. This passes over every object, in some tens of milliseconds."""
    classes = {each for base in bases for each in family_of(base)}
    objects = gc.get_objects()
    # Python 3.12 freezes a few objects by itself. If an instance is frozen, so is its base class.
    if gc.get_freeze_count() and not set(map(id, bases)) <= set(map(id, objects)):
        objects.clear()
        gc.unfreeze()  # The collector does not list what is frozen.
        try:
            gc.collect()  # Or the garbage would be frozen too, and never be freed.
            objects = gc.get_objects()
        finally:
            gc.freeze()
    return list(itertools.compress(objects, map(classes.__contains__, map(type, objects))))


def closure_of(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """Yield the name and the value of each variable that it takes from an outer function."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It has no value yet.
            yield name, cell.cell_contents


def family_of(cls: type) -> Iterator[type]:
    """Yield a class and all that derive from it, the older first. One may come several times."""
    yield cls
    direct: list[type] = type.__subclasses__(cls)
    for each in direct:
        yield from family_of(each)
