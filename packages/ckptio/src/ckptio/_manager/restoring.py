"""Choose the step to restore: past damage, and again if the writer deletes it meanwhile."""

import traceback
from collections.abc import Callable

from ckptio._base.errors import CorruptCheckpointError, unreadable
from ckptio._manager.run import Copy, Listing, Run
from ckptio._training.ranks import Ranks


def restore_newest(
    run: Run,
    ranks: Ranks,
    wanted: int | None,
    restore: Callable[[Copy], None],
    warn: Callable[[str], None],
) -> tuple[Listing, Copy] | None:
    """Call `restore` on the newest step, or the `wanted` one, and on the next after damage."""
    errors: dict[Copy, Exception] = {}
    failed: Copy | None = None
    while True:
        listing = ranks.first(run.listing)
        copies = listing.copies if wanted is None else run.copies_of(wanted, listing)
        copy = next((each for each in copies if each not in errors), None)
        if failed in copies:  # It is still there and the same, so the error was its own.
            error = errors[failed]
            if isinstance(error, FileNotFoundError) or (wanted is not None and copy is None):
                raise error
            warn(f"Skipping step {failed.number}: {error}")
        if copy is None and not copies:
            ranks.first(run.require_new)
            return None
        if copy is None:
            problem = (
                f"has steps {listing.numbers()}, and all are damaged. To start afresh, move them."
            )
            folder = run.folders[copies[0].place].store
            raise unreadable(str(folder), problem) from errors[copies[0]]
        try:
            restore(copy)
            return listing, copy
        except (CorruptCheckpointError, FileNotFoundError) as error:
            traceback.clear_frames(error.__traceback__)  # They hold what was read.
            errors[failed := copy] = error
