"""Whole checkpoints and exact resumes for the Trainer of Hugging Face's transformers."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from ckptio import _exports  # noqa: F401 (it gives the public classes their public names)
from ckptio._base.signals import catchable
from ckptio._integrations.transformers import compat  # noqa: F401 (it names the extra, so it is first)
from ckptio._integrations.transformers.mixin import prepare
from ckptio._integrations.transformers.training import Options
from ckptio._storage.locate import locate
from ckptio._storage.store import PathLike

__all__ = ["prepare_trainer"]

_T = TypeVar("_T")


def prepare_trainer(
    trainer: _T,
    *,
    background: bool = True,
    mirror: PathLike | None = None,
    stop_signals: int | Iterable[int] = (),
    storage_options: Mapping[str, Any] | None = None,
) -> _T:
    """Make a Trainer's checkpoints whole, checked and fast, and its resumes bit-identical.

    The folders stay ordinary `checkpoint-N` folders. `train(resume_from_checkpoint=True)` then
    takes the newest whole one, or starts afresh if there is none.

    Args:
        trainer: A `transformers.Trainer` or an instance of a subclass. It is changed in place.
        background: Whether a save returns as soon as the weights and the optimizer are copied.
        mirror: A second folder or URL. Checkpoints are copied there while training goes on, and a
            resume takes the newest from either place.
        stop_signals: Signals after which `train` saves and returns, rather than end the process.
        storage_options: Arguments for the fsspec file system of the mirror's URL.

    Returns:
        The same Trainer.

    Raises:
        NotImplementedError: The Trainer uses DeepSpeed, or shards its model other than by FSDP2.
    """
    store = None if mirror is None else locate(mirror, storage_options)
    prepare(trainer, Options(background, store, catchable(stop_signals)))
    return trainer
