"""Find the objects that nothing in a state refers to, such as an optimizer's schedulers."""

import gc
import itertools
from collections.abc import Iterator
from typing import Any


def instances_of(*bases: type) -> list[Any]:
    """Return all that are in use. This passes over every object, in some tens of milliseconds."""
    classes = {each for base in bases for each in _family(base)}
    objects = gc.get_objects()
    # Python 3.12 freezes a few objects by itself. If an instance is frozen, so is its base class.
    if gc.get_freeze_count() and not set(map(id, bases)) <= set(map(id, objects)):
        gc.unfreeze()  # The collector does not list what is frozen.
        try:
            objects = gc.get_objects()
        finally:
            gc.freeze()
    return list(itertools.compress(objects, map(classes.__contains__, map(type, objects))))


def _family(cls: Any) -> Iterator[type]:
    yield cls
    for each in cls.__subclasses__():
        yield from _family(each)
