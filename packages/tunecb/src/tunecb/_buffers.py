"""Give a buffer that a hyperparameter sets, such as a loss's `pos_weight`, its new value.

A restore overwrites every buffer. That is right for one that training changes, and for a fixed
random one, which the weights depend on. So only a constant buffer that this attempt has built
differently is in question, and the question is whether the config or chance made the difference.
"""

import contextlib
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from tunecb import _random
from tunecb._hyperparameters import changes_since, live_hyperparameters, saved_hyperparameters
from tunecb._rebuilding import Cause, Rebuilds


class Buffers:
    """Records how a fit's buffers were built. Its methods stand in the order of their calls."""

    def __init__(self, run_id: str | None) -> None:
        self._run_id = run_id
        self._seed = 0  # A checksum of the random state that building the module has left.
        self._built: dict[str, torch.Tensor] = {}
        self._built_sums: dict[str, int] = {}
        self._constant: dict[str, int] = {}  # The checksums of those that nothing has changed yet.
        self._saved: dict[str, Any] = {}
        self._saved_hyperparameters: list[Any] = []

    def before_restore(self, module: torch.nn.Module, *, may_restore: bool) -> None:
        state = _random.global_state()
        self._seed = zlib.crc32(repr(state | {"torch": _checksum(state["torch"])}).encode())
        self._built_sums = _checksums(module)
        if may_restore:
            self._built = {name: each.to("cpu", copy=True) for name, each in _buffers(module)}

    def after_restore(self, checkpoint: Mapping[str, Any], state: Mapping[str, Any]) -> None:
        """`state` is tunecb's part of the checkpoint."""
        self._saved_hyperparameters = saved_hyperparameters(checkpoint)
        # Format 1 has at most the names, and nothing that would show another run or seed.
        built = dict.fromkeys(state.get("constant_buffers", []))
        self._saved = state.get("buffers", {"built": built, "run": "unrecorded", "seed": None})

    def begin(self, module: torch.nn.Module) -> None:
        """Call it after any restore, and before the module's own hooks may set a buffer."""
        self._constant = _checksums(module)
        if self._saved:
            known = self._saved["built"]
            self._constant = {k: each for k, each in self._constant.items() if k in known}
        else:
            self._built = {}

    def apply_new_config(self, trainer: Any) -> None:
        """Every rank must call it. Rank 0 decides, as the checkpoint has its record."""
        module = trainer.lightning_module
        causes = trainer.strategy.broadcast(self._causes(trainer) if trainer.is_global_zero else {})
        if unknown := [name for name, cause in causes.items() if cause is None]:
            raise RuntimeError(
                f"The buffer {', '.join(unknown)} was built with another value than in "
                f"{trainer.ckpt_path}, and nothing shows whether the config or chance did that. "
                "Call seed_everything with a fixed seed before you build the module. A buffer "
                "that must always follow the config can be registered with persistent=False."
            )
        for name, cause in causes.items():
            if cause is Cause.CONFIG:
                buffer = module.get_buffer(name).detach().copy_(self._built[name])
                self._constant[name] = _checksum(buffer)
        self._built = {}

    def record(self, module: torch.nn.Module) -> dict[str, Any]:
        """Return the facts that a later attempt needs."""
        self._forget_changed(module)
        built = {name: each for name, each in self._built_sums.items() if name in self._constant}
        return {"built": built, "run": self._run_id, "seed": self._seed}

    def _forget_changed(self, module: torch.nn.Module) -> None:
        watched = ((name, each) for name, each in _buffers(module) if name in self._constant)
        now = {name: _checksum(each) for name, each in watched}
        self._constant = {name: each for name, each in now.items() if each == self._constant[name]}

    def _causes(self, trainer: Any) -> dict[str, Cause | None]:
        """Return why each buffer in question was built differently, or None if nothing shows it."""
        module = trainer.lightning_module
        changed = changes_since(self._saved_hyperparameters, trainer)
        is_same_run = self._saved["run"] in (self._run_id or "", "unrecorded")
        if is_same_run and not changed:  # A retry or the end of a pause, and not an exploit.
            return {}
        rebuilds = Rebuilds(module, self._saved_hyperparameters[0])
        causes: dict[str, Cause | None] = {}
        for name, restored, built in self._in_question(module):
            if any(_holds(restored, old) and _holds(built, new) for old, new in changed):
                causes[name] = Cause.CONFIG
            elif cause := rebuilds.cause(name, built):
                causes[name] = None if cause is Cause.UNSEEDABLE else cause
            elif self._saved["seed"] == self._seed:
                causes[name] = Cause.CONFIG
            elif not changed and any(live_hyperparameters(trainer)):
                causes[name] = Cause.CHANCE
            else:
                causes[name] = None
        return causes

    def _in_question(
        self, module: torch.nn.Module
    ) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
        self._forget_changed(module)  # The module's `on_fit_start` may have set a buffer itself.
        for name, restored in _buffers(module):
            if name not in self._constant or name not in self._built:
                continue
            built = self._built[name]
            is_built_alike = self._saved["built"][name] == self._built_sums[name]
            if is_built_alike or built.shape != restored.shape:
                continue
            if _checksum(built.to(restored.dtype)) != self._constant[name]:
                yield name, restored.cpu(), built


def _holds(buffer: torch.Tensor, hyperparameter: Any) -> bool:
    """Tell whether the buffer is that number throughout, or that list of numbers."""
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        value = torch.as_tensor(hyperparameter, dtype=torch.float64)
        if buffer.is_floating_point():
            value = value.to(buffer.dtype)
        return bool((buffer.flatten() == value.flatten()).all()) and value.numel() > 0
    return False


def _buffers(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the ordinary buffers: not the lazy, sharded, sparse or quantized ones."""
    for name, each in module.named_buffers():
        is_dense = type(each) is torch.Tensor and each.layout is torch.strided
        if is_dense and not (each.is_meta or each.is_quantized):
            yield name, each.detach()


def _checksums(module: torch.nn.Module) -> dict[str, int]:
    return {name: _checksum(each) for name, each in _buffers(module)}


def _checksum(tensor: torch.Tensor) -> int:
    values = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    values.copy_(tensor.flatten())
    return zlib.crc32(values.view(torch.uint8).numpy().data)
