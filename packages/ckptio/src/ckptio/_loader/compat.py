"""What the loader needs of torch and of Hugging Face's datasets beyond their public API."""

from typing import Any

from torch.utils.data import get_worker_info

from ckptio._loader.reachable import attributes, reachable


def set_worker_info(**fields: object) -> None:
    """Change what `get_worker_info()` says in this worker. The object is meant to be read-only.

    A dataset must find itself there, not our wrapper, and a seed that does not depend on which
    worker loads the batch.
    """
    if (info := get_worker_info()) is not None:
        for name, value in fields.items():
            object.__setattr__(info, name, value)


def has_unsaved_buffer(dataset: object) -> bool:
    """Tell whether a Hugging Face dataset has a shuffle buffer, which its state leaves out.

    No public attribute says so.
    """
    names = (type(part).__name__ for _, part in reachable(dataset))
    return "BufferShuffledExamplesIterable" in names


def fixed_generator_states(dataset: object) -> dict[str, Any]:
    """Return the states of the NumPy generators inside Hugging Face datasets, by path.

    These must not be seeded. Each pass draws from a copy, and `shuffle(seed).skip(n)` relies on
    that seed to leave out the rows that `shuffle(seed).take(n)` has for validation.
    """
    parts = dict(reachable(dataset))
    return {
        path: part.bit_generator.state
        for path, part in parts.items()
        if hasattr(type(part), "bit_generator")
        and type(parts.get(path.rpartition(".")[0])).__module__.startswith("datasets.")
    }


def forget_loaded_state(dataset: object) -> None:
    """Stop a Hugging Face dataset from starting every later pass of this epoch at that state."""
    for _, part in reachable(dataset):
        if "_starting_state_dict" in attributes(part):
            part._starting_state_dict = None
