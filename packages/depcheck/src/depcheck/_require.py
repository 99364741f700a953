"""Raise a helpful error when a feature's requirement is not satisfied."""

from __future__ import annotations

from depcheck._check import check
from depcheck._names import public
from depcheck._requirement import Requirement
from depcheck._status import Status, error_for

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeVar

    from depcheck._wrapping import Context

    Target = TypeVar("Target")


@public
def require(
    requirement: str,
    *,
    module: str | None = None,
    feature: str | None = None,
    install_hint: str | None = None,
) -> Status:
    """Return the status of a satisfied requirement, or raise `MissingDependencyError`.

    Args:
        requirement: As for `check`.
        module: As for `check`.
        feature: The name of the feature that needs it, for the error message.
        install_hint: What to tell the user to install instead, such as `"mylib[plots]"`.
    """
    status = check(requirement, module=module)
    if not status:
        raise error_for(status, feature, install_hint)
    return status


@public
def requires(
    *requirements: str, feature: str | None = None, install_hint: str | None = None
) -> Callable[[Target], Target]:
    """Make a function or class check its requirements when it is called, not when it is defined.

    A coroutine or generator raises when it starts to run, and a class when it is instantiated.
    `feature` defaults to the name of the function or class.
    """
    from contextlib import nullcontext

    from depcheck._wrapping import wrap

    if not requirements or not all(isinstance(each, str) for each in requirements):
        raise TypeError("@requires takes one or more requirements, as in @requires('numpy>=2').")
    for each in requirements:
        Requirement(each)  # Parse it now, so that a typo fails when the function is defined.

    def decorate(target: Any) -> Any:
        name = feature or getattr(target, "__qualname__", None)

        def guard() -> nullcontext[None]:
            for each in requirements:
                require(each, feature=name, install_hint=install_hint)
            return nullcontext()

        if not isinstance(target, type):
            return wrap(target, guard, nullcontext)
        # Change the class in place, so that isinstance, subclasses and pickles keep working.
        for method in "__init__", "__new__":
            if method in vars(target):
                setattr(target, method, wrap(vars(target)[method], guard, nullcontext))
                return target
        return _guard_inherited_constructor(target, guard)

    return decorate


def _guard_inherited_constructor(owner: Any, guard: Context) -> Any:
    """Check in a new `__new__`. Adding `__init__` would stop `@dataclass` from generating one."""

    def __new__(cls: Any, /, *args: Any, **kwargs: Any) -> Any:  # noqa: N807
        with guard():
            create = super(owner, cls).__new__
        if create is not object.__new__:
            return create(cls, *args, **kwargs)
        if (args or kwargs) and cls.__init__ is object.__init__:
            raise TypeError(f"{cls.__name__}() takes no arguments")
        return create(cls)

    if owner.__init__ is not object.__init__:
        vars(__new__)["__wrapped__"] = owner.__init__  # For `inspect.signature`.
    owner.__new__ = staticmethod(__new__)
    return owner
