"""A Lightning callback that makes a resumed `fit` equal the uninterrupted one."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ckptio._integrations.lightning import compat
from ckptio._integrations.lightning.compat import ELSEWHERE, MID_EPOCH, Loops
from ckptio._integrations.rank_state import RankState, capture_ddp, restore_ddp, warn_inexact
from ckptio._loader import ResumableLoader, control
from ckptio._state import flags
from ckptio._state.foreign.loader import ForeignLoader
from ckptio._state.handlers import resolve
from ckptio._state.optimizer_loading import loading_as_saved
from ckptio._state.rng import RNGState

_VERSION = 1


class ExactResume(compat.CallbackBase):
    """Makes `fit(ckpt_path=...)` go on bit for bit, or warns with the reason why it can't.

    To each checkpoint it adds every rank's random state, training loaders and `callback_metrics`,
    and the `requires_grad` flags and modes that the fit has changed. On resuming, it runs what
    Lightning would skip: a due validation, the end of the epoch, and plateau steps. A checkpoint
    from the middle of an epoch needs a `ResumableLoader`, or another loader with a state.

    Args:
        generators: Further generators to restore, as for `RNGState`. A training loader's own and
            its sampler's are found without help.
    """

    # These belong to one call of `fit`. Pickles from 0.1.0 lack them.
    _first_flags: flags.Flags | None = None
    _saved_dtypes: dict[str, torch.dtype | None] | None = None
    _optimizer_hooks: contextlib.ExitStack | None = None

    def __init__(self, *generators: object) -> None:
        super().__init__()
        RNGState(*generators)  # Checks them now, and not at the first checkpoint.
        self._generators = generators
        self._saved: dict[str, Any] | None = None
        # The state when training ended. After `fit` the loaders are shut down, and other work may
        # have drawn random numbers.
        self._final: dict[str, Any] | None = None

    @property
    def state_key(self) -> str:
        return "ckptio.ExactResume"

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._saved = None  # Left over if an earlier `fit` loaded it and had nothing to train.
        if stage == "fit":
            compat.require_private_names(trainer)
            self._first_flags = None
            self._saved_dtypes = None

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        saved = self._saved_dtypes
        parameters = pl_module.named_parameters()
        # If the parameters have a new dtype, their optimizer's state needs torch's cast to it.
        if saved and all(saved.get(name, each.dtype) == each.dtype for name, each in parameters):
            hooks = contextlib.ExitStack()
            self._optimizer_hooks = hooks
            optimizers = {str(n): each for n, each in enumerate(trainer.optimizers)}
            hooks.enter_context(loading_as_saved(resolve(optimizers).optimizers()))

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._remove_optimizer_hooks()

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        state = self._final or self._collect(trainer, pl_module)
        checkpoint.setdefault("callbacks", {})[self.state_key] = state

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":
            return
        self._saved = checkpoint["callbacks"].get(self.state_key)
        if self._saved is None:
            warn_inexact("the checkpoint was saved without this callback")
        elif self._saved["version"] > _VERSION:
            raise ValueError("A later ckptio wrote the checkpoint's ExactResume state. Upgrade.")
        elif len(self._saved["ranks"]) == trainer.world_size > 1:
            own = self._saved["ranks"][trainer.global_rank]
            compat.give_own_loader_states(checkpoint, own["loaders"])
        weights = checkpoint.get("state_dict", {}).items()
        self._saved_dtypes = {name: getattr(each, "dtype", None) for name, each in weights}

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        saved = self._saved
        self._saved = None
        self._final = None
        self._remove_optimizer_hooks()
        loops = Loops(trainer)
        # Whatever has set a flag until now does so in every run, so it is the user's choice.
        self._first_flags = flags.read(pl_module) | {"training": loops.training_modes}
        if compat.shards_loaders(trainer) and any(map(_is_unsharded, loops.loaders)):
            warnings.warn(
                "Lightning can't divide a ResumableLoader between the ranks, so each gets all the "
                "samples. Give the DataLoader inside it a DistributedSampler, or pass "
                "use_distributed_sampler=False.",
                stacklevel=2,
            )
        for loader in loops.loaders:
            if isinstance(loader, ResumableLoader) and loops.has_fetched_ahead:
                control.keep_previous_state(loader)
        if saved is None:
            return
        flags.write(pl_module, saved.get("flags", {}))
        if len(saved["ranks"]) != trainer.world_size:
            warn_inexact(
                f"it was saved by {len(saved['ranks'])} ranks, and there are {trainer.world_size}"
            )
            return
        own = saved["ranks"][trainer.global_rank]
        for reason in own["doubts"]:
            warn_inexact(reason)
        restore_ddp(pl_module, own.get("ddp"))

        def restore() -> None:
            RankState(loops.loaders, self._generators).restore_random_state(own)
            metrics = {name: value.to(pl_module.device) for name, value in own["metrics"].items()}
            trainer.callback_metrics.update(metrics)
            for name, gradient in own["gradients"].items():
                parameter = pl_module.get_parameter(name)
                parameter.grad = gradient.to(parameter.device)

        stage = saved["position"]["stage"]
        if stage == ELSEWHERE:
            restore()
        else:
            loops.rewind(saved["position"])
            loops.continue_at(stage, own["loaders"], restore)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if Loops(trainer).is_cut_short:  # A longer run would not call the hooks that follow.
            self._final = self._collect(trainer, pl_module)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        Loops(trainer).release()
        self._final = self._final or self._collect(trainer, pl_module)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        Loops(trainer).release()
        self._remove_optimizer_hooks()

    def _resumes_loops(self, trainer: Any) -> bool:
        """Tell whether it will set the loops' position. tunecb asks, and then leaves that to it."""
        saved = self._saved
        if saved is None or len(saved["ranks"]) != trainer.world_size:
            return False
        return bool(saved["position"]["stage"] != ELSEWHERE)

    def _remove_optimizer_hooks(self) -> None:
        if hooks := vars(self).pop("_optimizer_hooks", None):
            hooks.close()

    def _collect(self, trainer: Any, module: Any) -> dict[str, Any]:
        loops = Loops(trainer)
        position = loops.position()
        is_mid_step = position["stage"] in MID_EPOCH and loops.is_accumulating
        # Gathering each rank's gradients would take a copy of the model per rank.
        parameters = module.named_parameters() if is_mid_step and trainer.world_size == 1 else ()
        metrics = trainer.callback_metrics.items()
        now = flags.read(module) | {"training": loops.training_modes}
        changed = flags.changed(self._first_flags or now, now)
        is_ahead = position["stage"] in MID_EPOCH and loops.has_fetched_ahead
        own = RankState(loops.loaders, self._generators).capture(is_ahead=is_ahead) | {
            "metrics": {k: v.detach().cpu() for k, v in metrics if isinstance(v, torch.Tensor)},
            "gradients": {name: p.grad for name, p in parameters if p.grad is not None},
            "ddp": capture_ddp(module),
            "doubts": list(_inexact_reasons(trainer, module, loops, position["stage"], changed)),
        }
        ranks = [own] * trainer.world_size
        if trainer.world_size > 1 and torch.distributed.is_initialized():
            torch.distributed.all_gather_object(ranks, own)
        return {"version": _VERSION, "position": position, "ranks": ranks, "flags": changed}


def _is_unsharded(loader: object) -> bool:
    return isinstance(loader, ResumableLoader) and control.is_same_on_all_ranks(loader)


def _inexact_reasons(
    trainer: Any, module: Any, loops: Loops, stage: str, changed: flags.Flags
) -> Iterator[str]:
    """Yield each reason why a resume from this moment may differ from the uninterrupted run."""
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
    for hook in compat.hooks_lost_to_a_resume(module, stage):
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
    if loops.is_accumulating and trainer.world_size > 1:
        yield "the checkpoint is from between two optimizer steps, and the gradients are lost"
    monitors = {config.monitor for config in trainer.lr_scheduler_configs}
    for name in loops.epoch_averages:
        if monitors & {name, f"{name}_epoch"}:
            yield f"a scheduler monitors the epoch's average of {name}, which Lightning restarts"
