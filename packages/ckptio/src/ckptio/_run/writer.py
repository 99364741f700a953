"""`RunWriter`: what the one writer of a run does to its folder and its mirror together."""

import contextlib

from ckptio._run.mirror import Mirror
from ckptio._run.owned import OwnedFolder
from ckptio._run.retention import last_good
from ckptio._run.run import Run


class RunWriter:
    """Call `prune` after each commit, and `finish` after the last.

    Attributes:
        owned: The first folder.
        mirror: Copies its steps, if the run has a mirror.
    """

    def __init__(self, run: Run) -> None:
        self.owned = OwnedFolder(run.folder, run.warn, spare=run.mirror)
        self.mirror = Mirror(run, run.mirror) if run.mirror else None
        self._has_pruned = False

    def restart(self) -> None:
        """Go on from a restored step. Nothing is deleted until the next commit."""
        self._has_pruned = False

    def prune(self) -> None:
        """Have the steps that stay mirrored, and delete the others."""
        self._has_pruned = True
        self.owned.prune(self.mirror.request if self.mirror else None)
        # Until the mirror has set its own copies aside, these tell a resume to ignore them.
        if self.mirror is None or self.mirror.has_taken_over:
            self.owned.prune_stale()

    def nan_warning(self, number: int) -> str:
        good = last_good(self.owned.describe())
        way_out = "No good step is left." if good is None else f"The last good step, {good}, stays."
        return f"Step {number} has NaN in its weights. {way_out}"

    def finish(self) -> None:
        """Wait for the mirror, and delete the steps that were in use at the last save."""
        try:
            if self.mirror:
                self._tidy()  # A late score may have made another step the best.
                self.mirror.close()
        finally:
            self._tidy()

    def _tidy(self) -> None:
        with contextlib.suppress(OSError):  # This is only housekeeping.
            if self._has_pruned:
                self.prune()
                self.owned.folder.control.remove_if_empty()
