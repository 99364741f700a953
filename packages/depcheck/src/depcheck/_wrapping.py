"""Wrap a function, coroutine or generator in a context manager, and keep its kind."""

from __future__ import annotations

import functools
from types import FunctionType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import AsyncGenerator, Callable, Generator
    from contextlib import AbstractContextManager
    from typing import Any

    Context = Callable[[], AbstractContextManager[object]]

_SUSPENDS = 0x20 | 0x80 | 0x200  # inspect's CO_GENERATOR, CO_COROUTINE and CO_ASYNC_GENERATOR.


def wrap(function: Any, start: Context, resume: Context) -> Any:
    """Return a wrapper that runs `function` inside the context `start()`.

    A generator exits the context at each `yield`, and enters `resume()` when it continues.
    """
    if isinstance(function, staticmethod | classmethod):
        return type(function)(wrap(function.__func__, start, resume))
    if not callable(function):
        raise TypeError(f"{function!r} is not a function. Put this decorator below the others.")

    def call(*args: Any, **kwargs: Any) -> Any:
        with start():
            return function(*args, **kwargs)

    async def await_call(*args: Any, **kwargs: Any) -> Any:
        with start():
            return await function(*args, **kwargs)

    def iterate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        inner = function(*args, **kwargs)
        context = start
        step = inner.send
        given = None
        while True:
            with context():
                try:
                    item = step(given)
                except StopIteration as end:
                    return end.value
            try:
                context = resume
                step = inner.send
                given = yield item
            except BaseException as error:  # Also GeneratorExit, which closes the inner one.
                context = resume
                step = inner.throw
                given = error

    async def iterate_async(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        inner = function(*args, **kwargs)
        context = start
        step = inner.asend
        given = None
        while True:
            with context():
                try:
                    item = await step(given)
                except StopAsyncIteration:
                    return
            try:
                context = resume
                step = inner.asend
                given = yield item
            except BaseException as error:
                context = resume
                step = inner.athrow
                given = error

    is_plain = type(function) is FunctionType and not vars(function)
    if is_plain and not function.__code__.co_flags & _SUSPENDS:
        return functools.wraps(function)(call)
    import inspect  # This takes as long as all of depcheck.

    kinds: list[tuple[Callable[[Any], bool], Callable[..., Any]]] = [
        (inspect.iscoroutinefunction, await_call),
        (inspect.isgeneratorfunction, iterate),
        (inspect.isasyncgenfunction, iterate_async),
    ]
    wrapper = next((wrapper for is_kind, wrapper in kinds if is_kind(function)), call)
    return functools.wraps(function)(wrapper)
