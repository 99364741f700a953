"""Helper threads that last for one call, so that none is left to go stale in a fork."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class Helpers:
    """Up to `count` threads, started on first need and gone when the block ends."""

    def __init__(self, count: int) -> None:
        self._pool = ThreadPoolExecutor(max(count, 1), thread_name_prefix="ckptio")

    def __enter__(self) -> "Helpers":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def start(self, job: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> Callable[[], _T]:
        """Start `job`, and return a function that waits for its result."""
        try:
            return self._pool.submit(job, *args, **kwargs).result
        except RuntimeError:
            # Python refuses new work once it is exiting, and a last save often runs just then.
            return functools.cache(lambda: job(*args, **kwargs))
