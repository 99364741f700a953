"""Notice when a restore undoes a hyperparameter that the module keeps in a buffer."""

import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from tunecb._settings import changes

_HPARAMS = "hyper_parameters", "datamodule_hyper_parameters"


class BufferWatch:
    """Tracks which buffers training leaves constant, such as a loss's `pos_weight`."""

    def __init__(self) -> None:
        self._built: dict[str, torch.Tensor] = {}  # What this attempt's config has made of them.
        self._sums: dict[str, list[float]] = {}
        self._constant: set[str] | None = None  # In the earlier attempts.
        self._new_numbers: set[float] = set()

    def before_restore(self, module: torch.nn.Module) -> None:
        self._built = {name: each.to("cpu", copy=True) for name, each in _buffers(module)}

    def after_restore(
        self, trainer: Any, checkpoint: Mapping[str, Any], constant: list[str] | None
    ) -> None:
        """`constant` is what the checkpoint lists, if it does."""
        self._constant = None if constant is None else set(constant)
        owners = trainer.lightning_module, trainer.datamodule
        old = [dict(checkpoint.get(key, {})) for key in _HPARAMS]
        new = [dict(getattr(owner, "hparams", {})) for owner in owners]
        changed = [changes(was, now) for was, now in zip(old, new, strict=True)]
        self._new_numbers = set(_numbers_in(changed))
        # A module that saves no hyperparameters may have been given others all the same.
        is_same = any(new) and not any(changed)
        self._built = (
            {} if is_same else {k: v for k, v in self._built.items() if k in (constant or ())}
        )

    def begin(self, module: torch.nn.Module) -> None:
        self._sums = {name: _sums(each) for name, each in _buffers(module)}

    def constant(self, module: torch.nn.Module) -> list[str]:
        names = (name for name, each in _buffers(module) if self._sums.get(name) == _sums(each))
        return [name for name in names if self._constant is None or name in self._constant]

    def warn_of_undone(self, module: torch.nn.Module) -> None:
        """Call it when training begins, as the module's own hooks may set a buffer until then."""
        built = self._built
        self._built = {}
        live = dict(_buffers(module)) if built else {}
        if undone := [k for k, new in built.items() if k in live and self._is_undone(live[k], new)]:
            warnings.warn(
                f"The checkpoint has replaced the new value of the buffer {', '.join(undone)}, so "
                "the run uses the old config's. If a hyperparameter sets it, register it with "
                "persistent=False, or set it again in the module's on_fit_start.",
                stacklevel=2,
            )

    def _is_undone(self, restored: torch.Tensor, built: torch.Tensor) -> bool:
        old, new = (_flat(each).cpu() for each in (restored, built))
        if old.shape != new.shape or torch.equal(old, new):
            return False
        if any(((new == number) & (old != number)).any() for number in self._new_numbers):
            return True
        if torch.equal(old.argsort(stable=True), new.argsort(stable=True)):
            return True
        # What is left may be two independent draws of a fixed random buffer, which is no mistake.
        correlation = float(torch.corrcoef(torch.stack([old, new]))[0, 1]) if len(old) > 2 else 1
        return not abs(correlation) < min(0.99, 5 / math.sqrt(len(old)))


def _buffers(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the ordinary buffers: not the lazy, sharded, sparse or quantized ones."""
    for name, each in module.named_buffers():
        is_dense = type(each) is torch.Tensor and each.layout is torch.strided
        if is_dense and not (each.is_meta or each.is_quantized or each.is_complex()):
            yield name, each.detach()


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten().float().nan_to_num(0, 1e9, -1e9)  # A mask may hold infinities.


def _sums(tensor: torch.Tensor) -> list[float]:
    values = _flat(tensor)
    return [float(values.sum()), float(values.square().sum())]


def _numbers_in(value: Any) -> Iterator[float]:
    if isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _numbers_in(each)
    elif isinstance(value, int | float):
        yield value
