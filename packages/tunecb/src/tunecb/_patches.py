"""Replace a method of one object for one call."""

from collections.abc import Callable
from typing import Any


class _OneShotPatch:
    """Replaces a method for one call. `replacement` gets the original as its first argument.

    It keeps any patch that was there before it, and any that comes on top of it.
    """

    def __init__(self, owner: object, name: str, replacement: Callable[..., None]) -> None:
        self._owner = owner
        self._name = name
        self._replacement = replacement
        self._below = vars(owner).get(name)
        self._method = getattr(owner, name)
        self._is_spent = False

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        if self._is_spent:
            self._method(*args, **kwargs)
        else:
            self.remove()
            self._replacement(self._method, *args, **kwargs)

    def remove(self) -> None:
        self._is_spent = True
        if vars(self._owner).get(self._name) is self:
            delattr(self._owner, self._name)
            if self._below is not None:
                setattr(self._owner, self._name, self._below)


def patch_once(owner: object, name: str, replacement: Callable[..., None]) -> None:
    setattr(owner, name, _OneShotPatch(owner, name, replacement))


def remove_patches_of(*owners: object) -> None:
    for owner in owners:
        for value in list(vars(owner).values()):
            if isinstance(value, _OneShotPatch):
                value.remove()
