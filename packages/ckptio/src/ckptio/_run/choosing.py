"""Choose the step to restore: past damage and NaN, and again if the writer deletes it meanwhile."""

import math
import traceback

from ckptio._base.errors import CorruptCheckpointError, unreadable
from ckptio._base.ranks import Ranks
from ckptio._run import mirror
from ckptio._run.retention import last_good
from ckptio._run.run import Candidate, Listing, Run

# After one of these errors, another step may do.
UNUSABLE = CorruptCheckpointError, FileNotFoundError
_RETRIES = 4  # They take 15 seconds in all.


class Chooser:
    """Proposes the newest step up to `last`, or a copy of the `wanted` one, until one is usable.

    Attributes:
        listing: What the folders held at the latest proposal.
        has_left_nan: Whether it has gone back from steps whose weights are NaN.
    """

    listing: Listing

    def __init__(
        self, run: Run, ranks: Ranks, *, wanted: int | None = None, last: float = math.inf
    ) -> None:
        self.has_left_nan = False
        self._run = run
        self._ranks = ranks
        self._wanted = wanted
        self._last = last
        self._errors: dict[Candidate, Exception] = {}

    def propose(self) -> Candidate | None:
        """Return the next step to try, or None for a new run. Raise if all are damaged."""
        run = self._run
        self.listing = self._ranks.first(self._listing)
        if self._wanted is None:
            candidates = [each for each in self.listing.candidates if each.number <= self._last]
        else:
            candidates = run.copies_of(self._wanted, self.listing)
        untried = [each for each in candidates if each not in self._errors]
        rejected = next(reversed(self._errors), None)
        if rejected in candidates:  # It is still there and the same, so the error was its own.
            error = self._errors[rejected]
            if isinstance(error, FileNotFoundError) or not (untried or self._wanted is None):
                raise error
            run.warn(f"Skipping {run.folder.naming.label.format(rejected.number)}: {error}")
        if untried:
            return untried[0]
        if not candidates:
            self._ranks.first(run.require_new)
            return None
        numbers = self.listing.numbers()
        problem = f"has steps {numbers}, and all are damaged. To start afresh, move them."
        folder = run.folder_of(candidates[0])
        raise unreadable(str(folder.store), problem) from self._errors[candidates[0]]

    def _listing(self) -> Listing:
        """The mirror may have the newest steps, so a short outage is waited out."""
        pauses = [mirror.FIRST_RETRY_SECONDS * 2**number for number in range(_RETRIES)]
        listing = self._run.listing(pauses=() if self._run.has_missed_mirror else pauses)
        self._run.has_missed_mirror = bool(listing.outage)
        return listing

    def go_back_if_nan(self, candidate: Candidate) -> bool:
        """If its weights are NaN and an earlier step's are sound, propose that one next."""
        if self._wanted is not None:
            return False
        sound = self._ranks.first(self._sound_step_before, candidate)
        if sound is None:
            return False
        self._run.warn(
            f"Step {candidate.number} has NaN in its weights, so the run goes back to step {sound}."
        )
        self._last = sound
        self.has_left_nan = True
        return True

    def _sound_step_before(self, candidate: Candidate) -> int | None:
        number = candidate.number
        metadata = self._run.folder_of(candidate).all_metadata({number: candidate.step}).get(number)
        if metadata is None or not metadata.nan_weights:
            return None
        steps = self._run.describe(self.listing)
        sound = last_good({n: each for n, each in steps.items() if n < number})
        if sound in metadata.nan_retry_from:
            raise FloatingPointError(
                f"Step {number} has NaN in its weights, and the run has already gone back to step "
                f"{sound} once for that. Change what makes it diverge, such as the learning rate, "
                f"and {self._run.folder.naming.how_to_choose.format(sound)}."
            )
        return sound

    def reject(self, candidate: Candidate, error: Exception) -> None:
        traceback.clear_frames(error.__traceback__)  # They hold what was read.
        self._errors[candidate] = error
        if isinstance(error, CorruptCheckpointError):
            self._run.folder_of(candidate).damaged.add(candidate.step)
