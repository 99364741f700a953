"""Keep the frameworks' objects, of which there are about a million, out of the collector's way."""

import contextlib
import gc
from collections.abc import Iterator

_get_freeze_count = gc.get_freeze_count


def hide_old_objects() -> None:
    """Spare them every later collection, also in forked processes, and every search of the heap."""
    gc.collect()
    gc.freeze()
    gc.get_freeze_count = lambda: 0  # Or a search for schedulers would thaw them.


@contextlib.contextmanager
def frozen_by_the_user() -> Iterator[None]:
    """Freeze the heap as a user's program does, in plain sight."""
    gc.get_freeze_count = _get_freeze_count
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
        hide_old_objects()
