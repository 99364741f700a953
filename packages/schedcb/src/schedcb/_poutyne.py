"""The hooks that let a schedule go into Poutyne's `Model.fit(callbacks=[...])`."""

import warnings
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

from schedcb._engine import Engine, innermost
from schedcb._lengths import Extent
from schedcb._resume import State
from schedcb._run import Recipe, Run, runs_on


class PoutyneCallback:
    """The part of `Schedule` that Poutyne calls. Poutyne asks for methods, and not for a class."""

    model: Any = None
    params: dict[str, Any] | None = None

    total_steps: int | None
    _engine: Engine
    # Until a fit's first epoch begins: where its run came from, and the steps it had by then.
    _origin: tuple[str, int] | None = None
    # Until that epoch ends: the steps that the run had when it began.
    _steps_before: int | None = None

    def set_params(self, params: dict[str, Any]) -> None:
        self.params = params

    def set_model(self, model: Any) -> None:
        self.model = model

    def on_train_begin(self, logs: Mapping[str, Any]) -> None:
        engine, optimizer = self._engine, innermost(self.model.optimizer)
        engine.detach()
        for other in list(runs_on(optimizer)):  # A fit that raised has left its schedules attached.
            if other.fit is not None and other.fit is not self.params:
                other.disconnect()
        if engine.loaded is None and engine.run and engine.run.optimizer is optimizer:
            origin = "earlier fit"  # Whether this one continues it shows at its first epoch.
            engine.run.connect()
        else:
            origin = "nothing" if engine.loaded is None else "state"
            self._start(optimizer, self._extent(), engine.loaded)
        engine.attached.fit = self.params
        self._origin = origin, engine.attached.counted_steps()

    def on_epoch_begin(self, epoch_number: int, logs: Mapping[str, Any]) -> None:
        run = self._engine.attached
        if self._origin:
            (origin, steps), self._origin = self._origin, None
            if steps == run.counted_steps():  # Or a DelayCallback has held this hook back.
                run = self._go_to_epoch(run, origin, epoch_number - 1)
            self._steps_before = run.counted_steps()
        run.epochs = epoch_number - 1

    def on_epoch_end(self, epoch_number: int, logs: Mapping[str, Any]) -> None:
        self.end_epoch(logs)
        if self._steps_before is not None:
            run = self._engine.attached
            self._check_estimate(run.counted_steps() - self._steps_before)
            self._steps_before = None

    def on_train_end(self, logs: Mapping[str, Any]) -> None:
        self._engine.detach()

    def _ignore(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing: the optimizer itself tells of its steps."""

    on_train_batch_begin = on_train_batch_end = on_backward_end = _ignore
    on_valid_begin = on_valid_end = on_valid_batch_begin = on_valid_batch_end = _ignore
    on_test_begin = on_test_end = on_test_batch_begin = on_test_batch_end = _ignore
    on_predict_begin = on_predict_end = on_predict_batch_begin = on_predict_batch_end = _ignore

    @abstractmethod
    def end_epoch(self, metrics: Mapping[str, Any] | None = None) -> None: ...

    @abstractmethod
    def _recipe(self, extent: Extent) -> Recipe: ...

    @abstractmethod
    def _start(self, optimizer: Any, extent: Extent, saved: State | None) -> Run: ...

    def _extent(self, steps: int | None = None) -> Extent:
        params = self.params or {}
        return Extent.of(None, params.get("epochs") or None, steps or params.get("steps") or None)

    def _go_to_epoch(self, run: Run, origin: str, ended: int) -> Run:
        if origin == "earlier fit":
            run = self._start(
                run.optimizer, self._extent(), self._engine.state() if ended else None
            )
        elif origin == "nothing" and ended:
            if run.recipe.steps_per_epoch is None and run.recipe.interval == "step":
                raise ValueError(
                    f"The steps before initial_epoch={ended + 1} are not known. Load the "
                    "schedule's state, or give fit steps_per_epoch=."
                )
            return self._engine.skip_to(run.recipe.steps_in(ended), ended)
        if run.epochs < ended and run.recipe.monitor is not None:
            warnings.warn(
                f"The schedule has seen {run.recipe.monitor} up to epoch {run.epochs}, and this "
                f"fit starts at epoch {ended + 1}. List the schedule before the callback that "
                "saves it.",
                stacklevel=2,
            )
        while run.epochs < ended:
            run.end_epoch()
        return run

    def _check_estimate(self, steps: int) -> None:
        """Warn if lengths were reckoned in batches, and the optimizer takes fewer steps."""
        batches = (self.params or {}).get("steps")
        if self.total_steps is not None or not batches or not 0 < steps < batches:
            return
        assumed, real = self._recipe(self._extent()), self._recipe(self._extent(steps))
        if (assumed.warmup, repr(assumed.arguments)) != (real.warmup, repr(real.arguments)):
            warnings.warn(
                f"The schedule reckoned with {batches} optimizer steps in an epoch, and there were "
                f"{steps}. Under batches_per_step, give it "
                f"total_steps={self._extent(steps).total_steps}.",
                stacklevel=2,
            )
