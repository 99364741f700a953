"""A Lightning callback that makes a resumed `fit` equal the uninterrupted one."""

from typing import Any

from ckptio._integrations.lightning import compat
from ckptio._integrations.lightning.fit import STATE_KEY, Fit
from ckptio._state.rng import RNGState


class ExactResume(compat.CallbackBase):
    """Makes `fit(ckpt_path=...)` go on bit for bit, from any batch, with a plain DataLoader.

    To each checkpoint it adds every rank's random state, place in the training data, pending
    gradients and metrics, and the settings that hooks have changed. On resuming, it runs what
    Lightning would skip, and lets a changed learning rate take effect. A run that `EarlyStopping`
    has ended stays stopped, and weights that have gone NaN never replace a sound checkpoint.

    Args:
        generators: Further generators to restore, as for `RNGState`. A training loader's own and
            its sampler's are found without help.
    """

    _fit: Fit | None = None  # The latest call of `fit`. A pickle leaves it out.

    def __init__(self, *generators: object) -> None:
        super().__init__()
        RNGState(*generators)  # Checks them now, and not at the first checkpoint.
        self._generators = generators

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_fit"}

    @property
    def state_key(self) -> str:
        return STATE_KEY

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            compat.require_private_names(trainer)
            self._close()
            self._fit = Fit(trainer, self._generators)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._fit_of(trainer).begin()

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":
            self._fit_of(trainer).load(checkpoint)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._fit_of(trainer).start_training()

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *args: Any) -> None:
        self._fit_of(trainer).start_batch()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._fit_of(trainer).end_epoch()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._fit_of(trainer).end_training()

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._fit_of(trainer).save(checkpoint)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._close()

    def _resumes_loops(self, trainer: Any) -> bool:
        """Tell whether it will set the loops' position. tunecb asks, and then leaves that to it."""
        return self._fit_of(trainer).resumes_loops

    def _fit_of(self, trainer: Any) -> Fit:
        """A Trainer may save without having fitted, and a spawned fit leaves its parent none."""
        if self._fit is None or self._fit.trainer is not trainer:
            self._fit = Fit(trainer, self._generators)
        return self._fit

    def _close(self) -> None:
        if self._fit:
            self._fit.close()
