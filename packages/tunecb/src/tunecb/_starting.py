"""Choose the checkpoint that a fit starts from, and read it."""

import os
import pickle
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tunecb import _lightning_compat
from tunecb._hyperparameters import live_hyperparameters
from tunecb._ray import Run
from tunecb._unpickling import allowing_classes_of


def load_start(
    run: Run,
    trainer: Any,
    filenames: Sequence[str],
    load: Callable[..., None],
    given: Any,
    weights_only: bool | None,
) -> bool:
    """Call `load` with the path to start from, or None. Return whether that is the run's own.

    Args:
        run: The trial or worker.
        trainer: A Trainer that is about to restore its checkpoint.
        filenames: The names under which this fit saves. There are none if it must not resume.
        load: Lightning's method that reads a checkpoint.
        given: The path that Lightning has chosen, from the argument `ckpt_path`.
        weights_only: What `fit` was given.
    """
    ahead = run.fits_before_checkpoint() if filenames else None
    # Lightning's "last" may be another trial's, or from before PBT has replaced the weights.
    is_last_replaced = ahead is not None or (filenames and run.is_first_fit)
    if given and is_last_replaced and _lightning_compat.asks_for_last(trainer):
        given = None
    if ahead == 0:
        with run.checkpoint_folder() as folder:
            for name in filenames:
                if (folder / name).exists():
                    _load_own(trainer, load, folder / name, weights_only)
                    return True
            if not given:
                raise FileNotFoundError(
                    f"The run's checkpoint holds {sorted(os.listdir(folder))}, and not "
                    f"{filenames[0]!r}. Set `filename`, give `fit` a `ckpt_path`, or pass "
                    "resume=False to start from scratch."
                )
    load(given, weights_only=weights_only)
    return False


def _load_own(
    trainer: Any, load: Callable[..., None], path: Path, weights_only: bool | None
) -> None:
    if weights_only is not None:
        load(str(path), weights_only=weights_only)
        return
    try:
        with allowing_classes_of(live_hyperparameters(trainer)):
            load(str(path), weights_only=True)
    except pickle.UnpicklingError as error:
        raise pickle.UnpicklingError(
            f"{path} holds more than tensors, plain data and the classes of the module's "
            "hyperparameters. Allow the class that the error above names with "
            "torch.serialization.add_safe_globals, or call fit(..., weights_only=False) if you "
            "trust everyone who can write to the storage."
        ) from error
