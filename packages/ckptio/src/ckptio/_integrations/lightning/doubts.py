"""The reasons why a resume from some moment of a fit may differ from the uninterrupted run."""

from collections.abc import Iterator
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from ckptio._integrations.lightning.loops_compat import (
    ELSEWHERE,
    MID_EPOCH,
    Loops,
    hooks_lost_to_a_resume,
)
from ckptio._integrations.rank_state import RankState
from ckptio._state.flags import Flags
from ckptio._state.foreign.loader import ForeignLoader


def at(trainer: Any, stage: str, changed: Flags, is_after_module: bool) -> list[str]:
    return list(_reasons(trainer, stage, changed, is_after_module))


def _reasons(trainer: Any, stage: str, changed: Flags, is_after_module: bool) -> Iterator[str]:
    loops = Loops(trainer)
    if stage == ELSEWHERE:
        yield "the checkpoint was taken inside a batch or a validation, or before an epoch began"
    others = RankState(loops.loaders).foreign
    if any(getattr(loader, "persistent_workers", False) for loader in others):
        yield "the random state of persistent workers can't be saved"
    if (
        trainer.world_size > 1
        and isinstance(trainer.strategy.model, DistributedDataParallel)
        and any(changed["requires_grad"].values())
    ):
        yield (
            "DDP does not average the gradients of parameters that were frozen when it began, so "
            "each rank has its own values, and only rank 0's are saved"
        )
    for hook in () if is_after_module else hooks_lost_to_a_resume(trainer.lightning_module, stage):
        yield f"the module's {hook} ran after the checkpoint was taken, and is not run again"
    if stage not in MID_EPOCH:
        return
    if loops.has_batches_left:
        if not all(hasattr(loader, "state_dict") for loader in loops.loaders):
            yield (
                "the checkpoint is from the middle of an epoch, and the training loader has no "
                "state_dict. Wrap it in ckptio.ResumableLoader, or save at the ends of epochs"
            )
        elif any(ForeignLoader(loader).forgets_its_order() for loader in others):
            yield (
                "in the middle of an epoch, the loader's sampler draws a new order. Use a stateful "
                "one, or under DDP give the loader a DistributedSampler yourself"
            )
        elif loops.has_fetched_ahead and others:
            yield "the loader has no length, so Lightning had fetched a batch ahead, which is lost"
        elif any(getattr(loader, "num_workers", 0) for loader in others):
            yield "in the middle of an epoch, the random state of loader workers can't be saved"
        if trainer.should_stop:
            yield "the run was stopped in the middle of an epoch, which adds a validation"
    monitors = {config.monitor for config in trainer.lr_scheduler_configs}
    for name in loops.metric_objects:
        if monitors & {name, f"{name}_epoch"}:
            yield f"a scheduler monitors the torchmetrics object {name}, which Lightning restarts"
