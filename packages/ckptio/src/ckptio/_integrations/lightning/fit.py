"""`Fit`: what `ExactResume` records and restores during one call of `fit`."""

import contextlib
import logging
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from ckptio._integrations.lightning import compat
from ckptio._integrations.lightning.checking import Checking
from ckptio._integrations.lightning.checkpointing import Checkpointing
from ckptio._integrations.lightning.epoch_settings import EpochSettings
from ckptio._integrations.lightning.loaders import Loaders
from ckptio._integrations.lightning.loops_compat import (
    BATCH_END,
    ELSEWHERE,
    MID_EPOCH,
    VALIDATION_END,
    Loops,
)
from ckptio._integrations.lightning.stopping import Stopping
from ckptio._integrations.optimizer_settings import OptimizerSettings
from ckptio._integrations.rank_state import (
    RankState,
    capture_ddp,
    restore_ddp,
    set_local,
    statistics_of,
    warn_of_other_ranks,
)
from ckptio._state import flags
from ckptio._state.handlers import resolve
from ckptio._state.optimizer_loading import loading_as_saved
from ckptio._state.tensors import innermost, is_sharded

STATE_KEY = "ckptio.ExactResume"
_VERSION = 2

_logger = logging.getLogger("ckptio")


class Fit:
    """Its methods are called in the order in which they stand here, but for `save` and `close`."""

    def __init__(self, trainer: Any, generators: Sequence[object]) -> None:
        self.trainer = trainer
        self._generators = generators
        self._loops = Loops(trainer)
        self._loaders = Loaders(self._loops)
        self._epoch_settings = EpochSettings(trainer)
        self._stopping = Stopping(trainer)
        self._checking = Checking(trainer)
        self._patches = contextlib.ExitStack()
        self._optimizer_hooks = contextlib.ExitStack()
        self._optimizers: OptimizerSettings | None = None
        self._has_patched = False
        self._first_flags: flags.Flags | None = None
        self._saved: dict[str, Any] | None = None
        self._saved_dtypes: dict[str, torch.dtype | None] = {}
        # The state when training ended. After `fit` the loaders are shut down, and other work may
        # have drawn random numbers.
        self._final: dict[str, Any] | None = None

    @property
    def resumes_loops(self) -> bool:
        saved = self._saved
        if saved is None or len(saved["ranks"]) != self.trainer.world_size:
            return False
        return bool(saved["position"]["stage"] != ELSEWHERE)

    def load(self, checkpoint: dict[str, Any]) -> None:
        """Under a sharded strategy, this comes after `begin`."""
        saved = checkpoint["callbacks"].get(STATE_KEY)
        if saved is None:
            _logger.info("The checkpoint was saved without ExactResume, so Lightning resumes it.")
        elif saved["version"] > _VERSION:
            raise ValueError("A later ckptio wrote the checkpoint's ExactResume state. Upgrade.")
        elif len(saved["ranks"]) == self.trainer.world_size > 1:
            self._loaders.give_own_states(checkpoint, saved["ranks"][self.trainer.global_rank])
        self._saved = saved
        weights = checkpoint.get("state_dict", {}).items()
        self._saved_dtypes = {name: getattr(each, "dtype", None) for name, each in weights}

    def begin(self) -> None:
        """The optimizers have been built, and are not restored yet."""
        trainer = self.trainer
        schedulers = [each.scheduler for each in trainer.lr_scheduler_configs]
        self._optimizers = OptimizerSettings(trainer.optimizers, schedulers)
        self._patches.enter_context(self._loaders.wrapping())
        saved = self._saved_dtypes
        parameters = trainer.lightning_module.named_parameters()
        # If the parameters have a new dtype, their optimizer's state needs torch's cast to it.
        if saved and all(saved.get(name, each.dtype) == each.dtype for name, each in parameters):
            optimizers = resolve({str(n): each for n, each in enumerate(trainer.optimizers)})
            self._optimizer_hooks.enter_context(loading_as_saved(optimizers.optimizers()))

    def start_training(self) -> None:
        trainer = self.trainer
        module = trainer.lightning_module
        saved = self._saved
        self._saved = None
        self._final = None
        self._optimizer_hooks.close()
        if not self._has_patched:
            self._has_patched = True
            Checkpointing(trainer, self._patches)
            self._checking.witness_saves(self._patches)
        # Whatever has set a flag until now does so in every run, so it is the user's choice.
        self._first_flags = flags.read(module) | {"training": self._loops.training_modes}
        self._epoch_settings.before_epoch(self._loops.loaders)
        self._loaders.check(trainer)
        if saved is not None:
            flags.write(module, saved.get("flags", {}))
            self._resume(saved)
            excuse = "the loader has changed" if self._loaders.have_changed else ""
            if len(saved["ranks"]) != trainer.world_size:
                excuse = "the ranks are others"
            self._checking.after_restore(trainer.global_step, saved.get("witness", ""), excuse)

    def start_batch(self) -> None:
        self._epoch_settings.in_epoch(self._loops.loaders)

    def end_epoch(self) -> None:
        if self._loops.is_cut_short:  # A longer run would not call the hooks that follow.
            self._final = self._collect()
        self._epoch_settings.before_epoch(self._loops.loaders)

    def end_training(self) -> None:
        self._loops.release()
        self._final = self._final or self._collect()

    def save(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.setdefault("callbacks", {})[STATE_KEY] = self._final or self._collect()
        self._loaders.leave_out_of(checkpoint)

    def close(self) -> None:
        self._saved = None  # It is left over if there was nothing to train.
        self._loops.release()
        self._optimizer_hooks.close()
        self._patches.close()
        self._checking.close()

    def _resume(self, saved: dict[str, Any]) -> None:
        trainer = self.trainer
        stage = saved["position"]["stage"]
        count = len(saved["ranks"])
        stays_stopped = self._stopping.stays_stopped(saved.get("stopping"))
        # The unbroken run has gone on from there to the end of its epoch.
        has_work_left = stage in (BATCH_END, VALIDATION_END) and count == trainer.world_size
        if stays_stopped and not has_work_left and self._loops.stop_at(saved["position"]):
            self._final = saved
            return
        if count != trainer.world_size:
            warn_of_other_ranks(count, trainer.world_size)
            self._apply_settings(saved, saved["ranks"][0])
            return
        own = saved["ranks"][trainer.global_rank]
        loader_states = self._loaders.fitting(own["loaders"], stage)
        restore_ddp(trainer.lightning_module, own.get("ddp"))

        def restore() -> None:
            self._restore_rank(own, saved.get("gradients"))
            trainer.should_stop |= stays_stopped

        if stage == ELSEWHERE:
            self._apply_settings(saved, own)
            restore()
        else:
            self._loops.rewind(saved["position"])
            self._loops.continue_at(
                stage, loader_states, lambda: self._apply_settings(saved, own), restore
            )

    def _apply_settings(self, saved: dict[str, Any], own: dict[str, Any]) -> None:
        self._epoch_settings.restore(own.get("settings", {}), self._loops.loaders)
        if self._optimizers and not compat.is_tuned(self.trainer):
            self._optimizers.apply(saved.get("optimizers", []))

    def _restore_rank(self, own: dict[str, Any], gradients: list[Any] | None) -> None:
        trainer = self.trainer
        module = trainer.lightning_module
        loaders = self._loaders.as_saved(own["loaders"])
        RankState(loaders, self._generators).restore_random_state(own)
        self._loops.restore_averages(own.get("averages", []))
        metrics = {name: value.to(module.device) for name, value in own["metrics"].items()}
        trainer.callback_metrics.update(metrics)
        for name, value in own.get("statistics", {}).items():
            set_local(module.get_buffer(name), value)
        pending = gradients[trainer.global_rank] if gradients else own.get("gradients", {})
        for name, gradient in pending.items():
            parameter = module.get_parameter(name)
            if is_sharded(parameter):
                parameter.grad = torch.empty_like(parameter)
                set_local(parameter.grad, gradient)
            else:
                parameter.grad = gradient.to(parameter.device)

    def _collect(self) -> dict[str, Any]:
        trainer = self.trainer
        module = trainer.lightning_module
        loops = self._loops
        position = loops.position()
        is_mid_epoch = position["stage"] in MID_EPOCH
        now = flags.read(module) | {"training": loops.training_modes}
        changed = flags.changed(self._first_flags or now, now)
        is_ahead = is_mid_epoch and loops.has_fetched_ahead
        metrics = trainer.callback_metrics.items()
        own = RankState(loops.loaders, self._generators).capture(is_ahead=is_ahead) | {
            "is_wrapped": self._loaders.are_ours(),
            "metrics": {k: v.detach().cpu() for k, v in metrics if isinstance(v, torch.Tensor)},
            "averages": loops.averages() if is_mid_epoch else [],
            "settings": self._epoch_settings.capture(loops.loaders),
            "statistics": statistics_of(module) if trainer.world_size > 1 else {},
            "ddp": capture_ddp(module),
        }
        ranks = [own] * trainer.world_size
        if trainer.world_size > 1 and dist.is_initialized():
            dist.all_gather_object(ranks, own)
        return {
            "version": _VERSION,
            "position": position,
            "ranks": ranks,
            "flags": changed,
            "gradients": self._gradients() if is_mid_epoch and loops.is_accumulating else None,
            "optimizers": self._optimizers.capture() if self._optimizers else [],
            "stopping": self._stopping.terms,
            "witness": self._checking.token() if self._has_patched else "",
        }

    def _gradients(self) -> list[Any] | None:
        """Return each rank's on rank 0, which writes the checkpoint."""
        trainer = self.trainer
        parameters = trainer.lightning_module.named_parameters()
        own = {name: each.grad for name, each in parameters if each.grad is not None}
        if trainer.world_size == 1 and not any(map(is_sharded, own.values())):
            return [own]
        own = {name: innermost(each).to("cpu", copy=True) for name, each in own.items()}
        gathered = [own] * trainer.world_size if trainer.is_global_zero else None
        dist.gather_object(own, gathered)
        return gathered
