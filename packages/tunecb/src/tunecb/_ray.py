"""Access to the current Tune trial or Ray Train worker. No other module calls Ray."""

import contextlib
import shutil
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import ray.train
import ray.tune

# A private import, because every public way to get the session warns or raises if there is none.
from ray.train._internal import session as sessions

_FIT_NUMBER = "tunecb_fit"
# Thread-local, because Ray starts a new thread for each run, even in an actor that it reuses.
_this_thread = threading.local()


class Run:
    """One attempt at a trial, or one worker's part in an attempt at a Ray Train run.

    Attributes:
        id: What all attempts have in common, and no other trial has. None if Ray does not say.
        is_clone: Whether it starts from another trial's checkpoint, as after an exploit.
    """

    def __init__(self, api: Any, run_id: str | None, *, rank: int = 0, storage: Any = None) -> None:
        self.id = run_id
        self.rank = rank
        self.is_trial = api is ray.tune
        self._api = api
        self._has_async_upload = hasattr(api, "CheckpointUploadMode")
        # Read it once. `get_checkpoint` returns the latest reported checkpoint, so a second fit
        # would otherwise resume from the first fit's.
        self._starting_checkpoint = api.get_checkpoint()
        self.is_clone = _is_from_another_trial(self._starting_checkpoint, storage)
        self._fit_number = -1
        self._uploads: list[Path] = []

    def begin_fit(self) -> None:
        self._fit_number += 1

    def fits_before_checkpoint(self) -> int | None:
        """Return how many fits must run before the one that wrote the run's starting checkpoint.

        A trial may call `fit` several times, as in cross-validation. 0 means that the checkpoint
        belongs to this fit. None means that there is none, or that it belongs to an earlier fit.
        """
        if self._starting_checkpoint is None:
            return None
        ahead = int(self._starting_checkpoint.get_metadata().get(_FIT_NUMBER, 0)) - self._fit_number
        return ahead if ahead >= 0 else None

    @contextlib.contextmanager
    def checkpoint_folder(self) -> Iterator[Path]:
        """Yield the checkpoint that the run began with, downloaded if it is remote."""
        with self._starting_checkpoint.as_directory() as folder:
            yield Path(folder)

    @property
    def is_first_fit(self) -> bool:
        return self._fit_number == 0

    def report(self, metrics: Mapping[str, float], folder: Path | None = None) -> None:
        """Report, and return once `folder` is stored. Raises `SystemExit` if Tune ends the run."""
        if folder is None and self._has_async_upload:
            self._report_async(metrics, None)  # A synchronous report waits for earlier uploads.
        else:
            self._api.report(dict(metrics), checkpoint=self._checkpoint(folder))

    def report_and_delete(self, metrics: Mapping[str, float], folder: Path) -> None:
        """Report, and delete `folder` once it is stored. Upload in the background if Ray can."""
        if self._has_async_upload:
            self._report_async(metrics, folder)
            self._uploads.append(folder)
        else:
            with _removed_once_stored(folder):
                self.report(metrics, folder)

    def wait_for_uploads(self) -> None:
        """Wait until at most one upload is left, so that slow storage can't fill the local disk."""
        while len(self._uploads) > 1:
            oldest = self._uploads.pop(0)
            newest = str(self._uploads[-1])
            # Train's local mode uploads and deletes nothing: the folder itself is the checkpoint.
            while oldest.exists() and self._latest_path() != newest:
                time.sleep(0.01)

    def _report_async(self, metrics: Mapping[str, float], folder: Path | None) -> None:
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
        _this_thread.run = _find_run(session)
        _this_thread.session = session
    run: Run | None = _this_thread.run
    return run


def _find_run(session: Any) -> Run | None:
    # In a trial, Train's functions raise; in a worker, Tune's only warn.
    if session is not None:
        rank = session.world_rank
        trial = getattr(session, "trial_id", None)
        if rank is None:
            return Run(ray.tune, trial, storage=getattr(session, "storage", None))
        return Run(ray.train, trial, rank=rank)
    if ray.train.report is not sessions.report:  # Ray Train V2, which has no sessions.
        with contextlib.suppress(RuntimeError):
            context = ray.train.get_context()
            return Run(ray.train, context.get_experiment_name(), rank=context.get_world_rank())
    return None


def _is_from_another_trial(checkpoint: Any, storage: Any) -> bool:
    if checkpoint is None or storage is None:
        return False
    return bool(Path(checkpoint.path).parent.name != storage.trial_dir_name)


@contextlib.contextmanager
def _removed_once_stored(folder: Path) -> Iterator[None]:
    """Remove `folder` before Tune receives the report, by patching a private session method.

    Removing it afterwards is too late: when Tune stops a trial, it ends the process without waiting
    for this thread.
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
