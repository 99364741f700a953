"""Follow a run from another process: wait for its newest step, and hold it while it is in use."""

import contextlib
import errno
import math
import time
from collections.abc import Callable, Iterator

from ckptio._base.ranks import Ranks
from ckptio._run.owned import HOLD
from ckptio._run.run import Candidate, Run
from ckptio._storage.leases import Lease

_SHORTEST_PAUSE_SECONDS = 0.02
_LONGEST_PAUSE_SECONDS = 2.0


class Follower:
    """One pass over the steps of `run` as they land. Rank 0 looks, and all ranks get its answer."""

    def __init__(self, run: Run, ranks: Ranks) -> None:
        self._run = run
        self._ranks = ranks
        self._seen: set[int] = set()
        self._holds = contextlib.ExitStack()
        self._can_hold = True

    def steps(self, timeout: float | None, should_stop: Callable[[], bool]) -> Iterator[int]:
        idle_since = time.monotonic()
        patience = math.inf if timeout is None else timeout

        def look() -> tuple[float, int | None]:
            return time.monotonic() - idle_since, self._hold_newest()

        while not should_stop():
            with self._holds:
                idle, step = self._ranks.first(look)
                if step is not None:
                    yield step
                    self._ranks.any(False)  # The hold must last until every rank is done.
                    idle_since = time.monotonic()
                    continue
            if idle >= patience:
                return
            pause = min(max(idle / 10, _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
            time.sleep(min(pause, patience - idle))

    def _hold_newest(self) -> int | None:
        """Hold the newest step, if it is new.

        A writer deletes a step only after it has committed a newer one, and then looks for holds.
        So the hold is in time if the step is still the newest after it was placed.
        """
        held = None
        while True:
            candidates = self._run.listing().candidates
            newest = [each for each in candidates if each.number == candidates[0].number]
            number = newest[0].number if newest else -1
            self._seen = {each for each in self._seen if each <= number}  # The run may go back.
            if not newest or number in self._seen:
                return None
            if number == held:
                self._seen.add(number)
                return number
            self._holds.close()
            held = number
            for candidate in newest:
                self._hold(candidate)

    def _hold(self, candidate: Candidate) -> None:
        try:
            lease = Lease(self._run.folder_of(candidate).control, HOLD, candidate.number)
            self._holds.callback(lease.release)
        except OSError as error:
            if not (isinstance(error, PermissionError) or error.errno == errno.EROFS):
                raise
            if self._can_hold:
                self._run.warn(
                    f"follow can't write to the folder, so a step in use may be deleted: {error}"
                )
            self._can_hold = False
