"""The state of every random number generator that a training step draws from."""

import contextlib
import importlib.util
import random
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from ckptio._base.generators import get_state, set_state
from ckptio._state.placement import gpus_in_use
from ckptio._state.run.data import as_numbers

_VERSION = 1


class RNGState:
    """Saves and restores random number generators, through `state_dict` and `load_state_dict`.

    It covers Python's `random`, NumPy's global generator if NumPy is imported, torch's on the CPU,
    and every device's of the current accelerator (CUDA, XPU, MPS) once that is initialised. If
    the run has moved to another GPU, that one goes on with the old one's generator. The state loads
    under `weights_only=True`.

    Args:
        generators: Further ones, such as a DataLoader's: any `torch.Generator`, `random.Random`,
            `numpy.random.Generator` or `numpy.random.RandomState`. Pass them in the same order
            when you restore.

    Examples:
        >>> rng = RNGState()
        >>> state, first = rng.state_dict(), torch.rand(3)
        >>> rng.load_state_dict(state)
        >>> torch.equal(torch.rand(3), first)
        True
    """

    def __init__(self, *generators: object) -> None:
        for generator in generators:
            _kind_of(generator)
        self._generators = generators

    def state_dict(self) -> dict[str, Any]:
        numpy = sys.modules.get("numpy")
        return {
            "version": _VERSION,
            "python": random.getstate(),
            "numpy": _plain(numpy.random.get_state(legacy=False)) if numpy else None,
            "torch": torch.get_rng_state(),
            "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
            "generators": [
                {"kind": _kind_of(generator), "state": _plain(get_state(generator))}
                for generator in self._generators
            ],
            **_gpu_use(),
            **_other_accelerator_states(),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Put every generator back. State for other generators raises before any is changed."""
        check_state(self, state_dict)
        set_state(random, state_dict["python"])
        if state_dict["numpy"] is not None and importlib.util.find_spec("numpy"):
            importlib.import_module("numpy").random.set_state(state_dict["numpy"])
        set_state(torch.default_generator, state_dict["torch"])
        _set_device_states("cuda", state_dict["cuda"], state_dict.get("cuda_use"))
        for kind, states in state_dict.get("devices", {}).items():
            _set_device_states(kind, states, None)
        for generator, saved in zip(self._generators, state_dict["generators"], strict=True):
            set_state(generator, saved["state"])


def check_state(rng: RNGState, state_dict: Mapping[str, Any]) -> None:
    """Raise `ValueError` if the state is not one for the generators of `rng`."""
    version = state_dict.get("version")
    if version != _VERSION or "generators" not in state_dict:
        raise ValueError(
            f"Expected the state_dict() of an RNGState, version {_VERSION}; got version "
            f"{version!r}. If a later ckptio wrote it, upgrade."
        )
    saved = [generator["kind"] for generator in state_dict["generators"]]
    given = [_kind_of(generator) for generator in rng._generators]
    if saved != given:
        raise ValueError(
            f"The state was saved with the generators {saved}, but this RNGState has {given}. "
            "Pass it the same ones, in the same order."
        )


def generators_of(rng: RNGState) -> tuple[object, ...]:
    """Return the generators that it covers beside the global ones."""
    return rng._generators


@contextlib.contextmanager
def preserving(rngs: Sequence[RNGState]) -> Iterator[None]:
    """Undo the block's draws."""
    states = [rng.state_dict() for rng in rngs]
    try:
        yield
    finally:
        for rng, state in zip(rngs, states, strict=True):
            rng.load_state_dict(state)


def is_generator(value: object) -> bool:
    with contextlib.suppress(TypeError):
        return bool(_kind_of(value))
    return False


def _kind_of(generator: object) -> str:
    """Name a generator's kind. Generators of one kind accept each other's state."""
    numpy = sys.modules.get("numpy")
    if isinstance(generator, torch.Generator):
        return f"torch.Generator({generator.device.type})"
    if isinstance(generator, random.Random) and not isinstance(generator, random.SystemRandom):
        return "random.Random"
    if numpy and isinstance(generator, numpy.random.Generator):
        return f"numpy.random.Generator({generator.bit_generator.state['bit_generator']})"
    if numpy and isinstance(generator, numpy.random.RandomState):
        return f"numpy.random.RandomState({generator.get_state(legacy=False)['bit_generator']})"
    raise TypeError(
        "RNGState takes a torch.Generator, random.Random, numpy.random.Generator or "
        f"numpy.random.RandomState, got {type(generator).__name__}."
    )


def _other_accelerator_states() -> dict[str, Any]:
    """Return the "devices" entry for an accelerator other than CUDA, if one is in use."""
    # In a CUDA build, asking for the accelerator could start the driver, which breaks a later fork.
    if torch.backends.cuda.is_built() or not torch.accelerator.is_available():
        return {}
    kind = str(getattr(torch.accelerator.current_accelerator(), "type", ""))
    backend: Any = getattr(torch, kind, None)
    if (
        not hasattr(backend, "get_rng_state")
        or not getattr(backend, "is_initialized", lambda: True)()
    ):
        return {}
    return {"devices": {kind: [backend.get_rng_state(n) for n in range(backend.device_count())]}}


def _gpu_use() -> dict[str, Any]:
    """Return the "cuda_use" entry, by which a restore sees that the run has moved."""
    if not torch.cuda.is_initialized():
        return {}
    return {"cuda_use": {"devices": gpus_in_use(), "current": torch.cuda.current_device()}}


def _set_device_states(kind: str, states: list[torch.Tensor], use: dict[str, Any] | None) -> None:
    if not states:
        return
    backend: Any = getattr(torch, kind, None)
    present = backend.device_count() if backend and backend.is_available() else 0
    if present and hasattr(backend, "init"):
        backend.init()  # Or torch queues the calls below, and lets an earlier seed overwrite them.
    sources = {index: index for index in range(min(present, len(states)))}
    if use and present:
        sources |= _moves(use["devices"], use["current"])
    needed = use["devices"] if use else range(len(states))
    if not set(needed) <= set(sources.values()):
        warnings.warn(
            f"The random state is of {len(needed)} {kind.upper()} devices, and {present} are "
            "visible. The state of the missing devices was not restored, so the run may not "
            "continue bit for bit.",
            stacklevel=3,
        )
    for index, source in sources.items():
        backend.set_rng_state(states[source].cpu(), index)


def _moves(used: list[int], was_current: int) -> dict[int, int]:
    """Return, for each GPU that takes over from one of the `used`, that one's index."""
    now = gpus_in_use()
    if len(now) == len(used):
        return dict(zip(now, used, strict=True))
    current = torch.cuda.current_device()
    if not used or (current == was_current and current in used):
        return {}
    return {current: was_current if was_current in used else used[0]}


def _plain(state: Any) -> Any:
    """Replace NumPy's arrays and scalars, which `weights_only` refuses, by lists and numbers."""
    return as_numbers(state) if isinstance(state, dict) else state  # Only NumPy's is a dict.
