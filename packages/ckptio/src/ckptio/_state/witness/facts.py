"""The discrete facts in a witness. Each is plain data, under a name that messages show."""

import random
import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from ckptio._base import memory
from ckptio._base.crc import crc32
from ckptio._base.ranks import is_distributed
from ckptio._state.run.schedulers import schedules_of

TORCH = "torch's generator"
CUDA = "CUDA's generator"
PYTHON = "Python's generator"
NUMPY = "NumPy's generator"
_MOST_GROUPS = 32
_SCHEDULE_SETTINGS = "arguments", "options", "fresh", "epoch_lengths"


def random_state() -> dict[str, int]:
    """Return a digest of each global generator. It draws nothing, and waits for no device."""
    _, words, gauss = random.getstate()
    digests = {
        TORCH: digest_of_tensor(torch.get_rng_state()),
        PYTHON: hash((words, gauss or 0.0)),  # That of numbers is the same in every process.
    }
    if torch.cuda.is_initialized():
        digests[CUDA] = digest_of_tensor(torch.cuda.get_rng_state())
    if numpy := sys.modules.get("numpy"):
        state = numpy.random.get_state(legacy=False)
        parts = *state["state"].values(), state.get("gauss")
        data = (
            each.tobytes() if hasattr(each, "tobytes") else repr(each).encode() for each in parts
        )
        digests[NUMPY] = crc32(b"".join(data))
    return digests


def digest_of_tensor(tensor: torch.Tensor) -> int:
    """Take a new, contiguous tensor on the CPU."""
    return crc32(memory.view_of(tensor.untyped_storage(), tensor.nbytes))


def digest_of_text(value: object) -> int:
    return crc32(ascii(value).encode())


def rates(optimizer: Optimizer) -> list[float | None]:
    """A rate on a GPU is left out, as reading it would wait for the GPU."""
    values = (group.get("lr") for group in optimizer.param_groups[:_MOST_GROUPS])
    return [
        None if each is None or not getattr(each, "is_cpu", True) else float(each)
        for each in values
    ]


def environment(parameter: torch.Tensor | None) -> dict[str, Any]:
    """Return what may change the rounding."""
    gpu = (
        torch.cuda.get_device_name(parameter.device)
        if parameter is not None and parameter.is_cuda
        else ""
    )
    return {
        "torch": str(torch.__version__),
        "the number of threads": torch.get_num_threads(),
        "the CPU": torch.backends.cpu.get_cpu_capability(),
        "the GPU": gpu,
        "is_deterministic": not gpu or torch.are_deterministic_algorithms_enabled(),
    }


def choices(loaders: Sequence[Any]) -> dict[str, Any]:
    """Return the settings with which a user asks for another run."""
    return {
        "the number of ranks": dist.get_world_size() if is_distributed() else 1,
        "the number of workers": [_number(each, "num_workers") for each in loaders],
        "the batch size": [_number(each, "batch_size") for each in loaders],
    }


def schedules(optimizers: Sequence[Optimizer]) -> int:
    """Digest the settings of schedcb's schedules, which follow a change by themselves."""
    states = [schedule.state_dict() for each in optimizers for schedule in schedules_of(each)]
    return digest_of_text([[each.get(key) for key in _SCHEDULE_SETTINGS] for each in states])


def _number(loader: Any, name: str) -> int | None:
    value = getattr(loader, name, None)
    return value if type(value) is int else None
