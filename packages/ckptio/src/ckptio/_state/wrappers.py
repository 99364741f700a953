"""Match a state dict's keys across `torch.compile`, DDP and activation checkpointing."""

import functools
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from ckptio._base.torch_compat import WRAPPER_ATTRIBUTES


@functools.lru_cache(maxsize=4096, typed=True)  # Each save asks for the same names.
def unwrapped(key: Any) -> Any:
    """Return the key that a tensor would have if no module around it were wrapped."""
    if not isinstance(key, str):
        return key
    *modules, name = key.split(".")
    return ".".join([*(each for each in modules if each not in WRAPPER_ATTRIBUTES), name])


def with_keys_of(live: Mapping[Any, Any], saved: Any) -> Any:
    """Return `saved` with the live key wherever two keys differ only by wrappers."""
    if not isinstance(saved, Mapping) or saved.keys() == live.keys():
        return saved
    live_keys = {unwrapped(key): key for key in live}
    new_keys = [key if key in live else live_keys.get(unwrapped(key), key) for key in saved]
    is_ambiguous = len(live_keys) < len(live) or len(set(new_keys)) < len(saved)
    if is_ambiguous or new_keys == list(saved):
        return saved
    renamed = OrderedDict(zip(new_keys, saved.values(), strict=True))
    if hasattr(saved, "_metadata"):  # Each module's version, by its path.
        versions = {unwrapped(f"{path}.".lstrip(".")): v for path, v in saved._metadata.items()}
        vars(renamed)["_metadata"] = {
            path: versions.get(unwrapped(f"{path}.".lstrip(".")), {})
            for path in getattr(live, "_metadata", ())
        }
    return renamed
