"""Find the objects that nothing in a state refers to, such as an optimizer's schedulers."""

import gc
import itertools
from collections.abc import Iterator
from typing import Any


def instances_of(*bases: type) -> list[Any]:
    """Return all that are in use. This passes over every object, in some tens of milliseconds."""
    classes = {each for base in bases for each in _family(base)}
    was_frozen = gc.get_freeze_count()
    if was_frozen:  # The collector does not list what is frozen.
        gc.unfreeze()
    try:
        objects = gc.get_objects()
        return list(itertools.compress(objects, map(classes.__contains__, map(type, objects))))
    finally:
        if was_frozen:
            gc.freeze()


def _family(cls: Any) -> Iterator[type]:
    yield cls
    for each in cls.__subclasses__():
        yield from _family(each)
