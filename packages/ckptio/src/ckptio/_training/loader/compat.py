"""What the loader needs of torch and of Hugging Face's datasets beyond their public API."""

from torch.utils.data import get_worker_info

from ckptio._training.loader.reachable import attributes, reachable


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


def forget_loaded_state(dataset: object) -> None:
    """Stop a Hugging Face dataset from starting every later pass of this epoch at that state."""
    for _, part in reachable(dataset):
        if "_starting_state_dict" in attributes(part):
            part._starting_state_dict = None
