"""The run that this code is in, a Tune trial or a Ray Train worker. Nothing else talks to Ray."""

import contextlib
import shutil
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import ray.train
import ray.tune

# Private, since each public way to ask for a session warns or raises where there is none.
from ray.train._internal import session as sessions

_FIT_NUMBER = "tunecb_fit"
# Ray starts a thread for each run, also in an actor that it reuses.
_this_thread = threading.local()


class Run:
    """One attempt at a trial, or one worker's part in an attempt at a Ray Train run."""

    def __init__(self, api: Any, *, rank: int = 0) -> None:
        self.rank = rank
        self.is_trial = api is ray.tune
        self._api = api
        self._can_upload_later = hasattr(api, "CheckpointUploadMode")
        # Kept, since `get_checkpoint` follows the reports: a second fit would load the first's.
        self._start = api.get_checkpoint()
        self._fit_number = -1
        self._uploads: list[Path] = []

    def begin_fit(self) -> None:
        self._fit_number += 1

    def fits_before_checkpoint(self) -> int | None:
        """Count the fits from this one to that which wrote the checkpoint that the run began with.

        Zero means this fit, and None that there is no checkpoint for it or for a later one.
        """
        if self._start is None:
            return None
        ahead = int(self._start.get_metadata().get(_FIT_NUMBER, 0)) - self._fit_number
        return ahead if ahead >= 0 else None

    @contextlib.contextmanager
    def checkpoint_folder(self) -> Iterator[Path]:
        """Yield the checkpoint that the run began with, downloaded if it is remote."""
        with self._start.as_directory() as folder:
            yield Path(folder)

    def report(self, metrics: Mapping[str, float], folder: Path | None = None) -> None:
        """Report, and return once `folder` is stored. Raises `SystemExit` if Tune ends the run."""
        if folder is None and self._can_upload_later:
            self._report_later(metrics, None)  # Or it would wait for the earlier uploads.
        else:
            self._api.report(dict(metrics), checkpoint=self._checkpoint(folder))

    def hand_over(self, metrics: Mapping[str, float], folder: Path) -> None:
        """Report, and have `folder` removed once it is stored, in the background if Ray can."""
        if self._can_upload_later:
            self._report_later(metrics, folder)
            self._uploads.append(folder)
        else:
            with _removed_once_stored(folder):
                self.report(metrics, folder)

    def wait_for_uploads(self) -> None:
        """Wait until at most one upload is left, so that slow storage can't fill the local disk."""
        while len(self._uploads) > 1:
            oldest, newest = self._uploads.pop(0), str(self._uploads[-1])
            # Train's local mode uploads and deletes nothing: the folder itself is the checkpoint.
            while oldest.exists() and self._latest_path() != newest:
                time.sleep(0.01)

    def _report_later(self, metrics: Mapping[str, float], folder: Path | None) -> None:
        self._api.report(
            dict(metrics),
            checkpoint=self._checkpoint(folder),
            checkpoint_upload_mode=self._api.CheckpointUploadMode.ASYNC,
            delete_local_checkpoint_after_upload=True,
        )

    def _latest_path(self) -> str | None:
        return getattr(self._api.get_checkpoint(), "path", None)

    def _checkpoint(self, folder: Path | None) -> Any:
        if folder is None:
            return None
        checkpoint = self._api.Checkpoint.from_directory(folder)
        if self._fit_number > 0:
            checkpoint.set_metadata({_FIT_NUMBER: self._fit_number})
        return checkpoint


def current_run() -> Run | None:
    """Return the run that this thread belongs to, or None outside Tune and Ray Train."""
    session = sessions.get_session()
    if getattr(_this_thread, "run", None) is None or _this_thread.session is not session:
        _this_thread.run, _this_thread.session = _find_run(session), session
    run: Run | None = _this_thread.run
    return run


def _find_run(session: Any) -> Run | None:
    # In a trial, Train's functions raise; in a worker, Tune's only warn.
    if session is not None:
        rank = session.world_rank
        return Run(ray.tune) if rank is None else Run(ray.train, rank=rank)
    if ray.train.report is not sessions.report:  # The second Ray Train, which has no sessions.
        with contextlib.suppress(RuntimeError):
            return Run(ray.train, rank=ray.train.get_context().get_world_rank())
    return None


@contextlib.contextmanager
def _removed_once_stored(folder: Path) -> Iterator[None]:
    """Remove `folder` before Tune hears of the report, by a private method of the session.

    Afterwards is too late: Tune ends a stopped trial's process without waiting for this thread.
    """
    session: Any = sessions.get_session()

    def remove_and_send(result: object) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        type(session)._report_training_result(session, result)

    with contextlib.ExitStack() as cleanup:
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        if hasattr(session, "_report_training_result"):
            session._report_training_result = remove_and_send
            cleanup.callback(delattr, session, "_report_training_result")
        yield
