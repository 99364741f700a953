"""Run Lightning's learning rate and batch size finders once in a trial, and not at each resume.

A finder restores a checkpoint of its own, which makes Lightning drop the one that it resumes from.
"""

import functools
from collections.abc import Callable
from typing import Any

from tunecb import _lightning_compat
from tunecb._metrics import as_number
from tunecb._patches import patch_once, remove_patches_of

Found = dict[str, dict[str, Any]]  # By the finder's method: the attributes and rates that it set.


def record(trainer: Any, found: Found) -> None:
    """Let the finders run at the start of this fit, and put what they set into `found`."""

    def run(method: str, names: list[str], search: Callable[..., None], *args: Any) -> None:
        search(*args)
        values = _lightning_compat.get_attributes(trainer, names)
        rates = [[as_number(group["lr"]) for group in o.param_groups] for o in trainer.optimizers]
        found[method] = {"attributes": values, "rates": rates if method == "lr_find" else []}

    for finder, method, names in _lightning_compat.finders(trainer):
        patch_once(finder, method, functools.partial(run, method, names))


def release(trainer: Any) -> None:
    """Leave alone the searches that a subclass makes later in the fit."""
    remove_patches_of(*(each[0] for each in _lightning_compat.finders(trainer)))


def replay(trainer: Any, found: Found) -> list[tuple[Any, str]]:
    """Have the finders set what they found before. Return the param-group keys that they set."""

    def apply(method: str, *ignored: Any) -> None:
        if result := found.get(method):
            _lightning_compat.set_attributes(trainer, result["attributes"])
            for optimizer, rates in zip(trainer.optimizers, result["rates"], strict=False):
                for group, rate in zip(optimizer.param_groups, rates, strict=False):
                    group["lr"] = rate

    keys = []
    for finder, method, names in _lightning_compat.finders(trainer):
        if names and method == "lr_find":
            keys += [(optimizer, "lr") for optimizer in trainer.optimizers]
        replacement = functools.partial(apply, method if names else "")
        patch_once(finder, method, replacement)
    return keys
