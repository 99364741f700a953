"""`Mirror`: copy a Trainer's newest and best checkpoints to a second folder."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ckptio._base.errors import CorruptCheckpointError
from ckptio._integrations.trainer.folders import OutputFolder
from ckptio._io.manifest import Manifest
from ckptio._manager.copying import BackgroundCopy
from ckptio._manager.folder import Folder


class Kept(NamedTuple):
    """What `save_total_limit` never deletes, and that limit."""

    newest: int
    best: int | None
    limit: int | None


class Mirror(BackgroundCopy):
    """Brings the second folder up to the latest offer. If it falls behind, it skips steps.

    Args:
        source: The Trainer's folder.
        target: The second folder.
        start: The step that the run has resumed from, or None for a new run.
        warn: Is told about an outage.
    """

    def __init__(
        self,
        source: OutputFolder,
        target: OutputFolder,
        start: int | None,
        warn: Callable[[str], None],
    ) -> None:
        super().__init__(Folder(target.store), warn)
        self._source, self._target, self._start = source, target, start
        self._offer: Kept | None = None
        self._lock, self._copying = threading.Lock(), list[int]()
        self._is_open = self._has_taken_over = False
        if start is None:
            try:
                _require_empty(target)
            except FileExistsError:
                raise
            except OSError:
                pass  # It is asked again before anything is copied.

    def offer(self, kept: Kept) -> None:
        self._offer = kept
        self._schedule()

    @contextlib.contextmanager
    def busy(self) -> Iterator[list[int]]:
        """Yield the steps that the first folder may not delete during the block."""
        with self._lock:
            # Until the mirror has set its own copies aside, these tell a resume to ignore them.
            yield self._copying + ([] if self._has_taken_over else self._source.stale_steps())

    def close(self) -> None:
        """Copy what is missing now, and raise if that fails."""
        try:
            self._sync_a_last_time()
        except FileExistsError:
            raise
        except Exception as error:
            raise OSError(
                f"The newest checkpoint is in {self._source.store}, but could not be copied to the "
                f"mirror: {error}"
            ) from error
        finally:
            self._target.close()

    def _sync(self) -> bool:
        copied = None
        while (offer := self._offer) is not copied and offer is not None:
            self._claim(offer)
            for step in offer.newest, offer.best:
                if step is not None:
                    self._copy(step)
            if self._has_taken_over and self._target.steps()[-1:] == [offer.newest]:
                self._target.prune(offer.limit, (offer.newest, offer.best), ())
            copied = offer
        return True

    def _claim(self, offer: Kept) -> None:
        if not self._is_open:
            if self._start is None:
                _require_empty(self._target)
            self._target.open()
            self._is_open = True
        if not self._has_taken_over and offer.newest != self._start:
            self._target.set_aside((self._start or 0) + 1)
            self._has_taken_over = True

    def _copy(self, step: int) -> None:
        with self._lock:
            self._copying = [step]
        try:
            source = self._source.checkpoint(step)
            if (own := Manifest.read(source)) and own != self._manifest_there(step):
                self._target.receive(source, step)
        finally:
            self._copying = []

    def _manifest_there(self, step: int) -> Manifest | None:
        with contextlib.suppress(CorruptCheckpointError):
            return Manifest.read(self._target.checkpoint(step))
        return None


def _require_empty(target: OutputFolder) -> None:
    """Refuse a new run, which would replace what may be the only copy of another."""
    if steps := target.steps():
        raise FileExistsError(
            f"The mirror already holds {target.checkpoint(steps[-1])}. Pass "
            "resume_from_checkpoint=True to go on from it, or give a new run a new mirror."
        )
