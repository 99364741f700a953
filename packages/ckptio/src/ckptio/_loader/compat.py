"""What the loader needs of torch, Lightning and Hugging Face's datasets beyond their API."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

from torch._utils import ExceptionWrapper
from torch.utils.data import DataLoader, IterDataPipe, get_worker_info
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ckptio._loader.reachable import attributes

TorchIterator = _BaseDataLoaderIter


def set_worker_info(**fields: object) -> None:
    """Change what `get_worker_info()` says in this worker. The object is meant to be read-only.

    A dataset must find itself there, not our wrapper, and a seed that does not depend on which
    worker loads the batch.
    """
    info = get_worker_info()
    if info is not None:
        for name, value in fields.items():
            object.__setattr__(info, name, value)


def portable_error(worker: int) -> Any:
    """Return the exception that is being handled, with a `reraise` for another process."""
    wrapper: Any = ExceptionWrapper
    return wrapper(where=f"in DataLoader worker process {worker}")


@contextlib.contextmanager
def no_timeout(iterator: Any) -> Iterator[None]:
    timeout = iterator._timeout
    iterator._timeout = 0
    try:
        yield
    finally:
        iterator._timeout = timeout


def loads_as_torch_does(loader: Any) -> bool:
    """Tell whether this is a DataLoader whose `DataLoader.__iter__` ckptio can stand in for."""
    if getattr(type(loader), "_get_iterator", None) is not DataLoader._get_iterator:
        return False
    worker = getattr(loader.multiprocessing_context, "Process", object)
    has_threads = issubclass(worker, threading.Thread)  # MONAI's `use_thread_workers`.
    return not (has_threads or isinstance(loader.dataset, IterDataPipe))


def divert(loader: DataLoader[Any], make_iterator: Callable[[], Any]) -> None:
    """Have `DataLoader.__iter__` return another iterator. It calls `_reset` on a persistent one."""
    vars(loader).update(_get_iterator=make_iterator, _iterator=None)


def undivert(loader: DataLoader[Any]) -> None:
    if vars(loader).pop("_get_iterator", None):
        forget_iterator(loader)


def forget_iterator(loader: DataLoader[Any]) -> None:
    loader._iterator = None


def only_tests_iterability(caller: FrameType) -> bool:
    """Tell whether `iter` was called by Lightning's check, which it spares a bare DataLoader."""
    return caller.f_code.co_name == "_check_dataloader_iterable"


def has_unsaved_buffer(objects: Mapping[str, Any]) -> bool:
    """Tell whether a Hugging Face dataset has a shuffle buffer, which its state leaves out.

    No public attribute says so.
    """
    return any(type(each).__name__ == "BufferShuffledExamplesIterable" for each in objects.values())


def fixed_generators(objects: Mapping[str, Any]) -> dict[str, Any]:
    """Return the NumPy generators inside Hugging Face datasets, by path.

    These must not be seeded. Each pass draws from a copy, and `shuffle(seed).skip(n)` relies on
    that seed to leave out the rows that `shuffle(seed).take(n)` has for validation.
    """
    return {
        path: part
        for path, part in objects.items()
        if hasattr(type(part), "bit_generator")
        and type(objects.get(path.rpartition(".")[0])).__module__.startswith("datasets.")
    }


def forget_loaded_state(objects: Mapping[str, Any]) -> None:
    """Stop a Hugging Face dataset from starting every later pass of this epoch at that state."""
    for part in objects.values():
        if "_starting_state_dict" in attributes(part):
            part._starting_state_dict = None
