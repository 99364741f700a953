"""Modules."""

import copy
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ckptio._base import torch_compat
from ckptio._base.errors import CorruptCheckpointError
from ckptio._base.trees import KeyPath, children, updated
from ckptio._state.deferred import can_stream, class_of
from ckptio._state.entries import Context, Role
from ckptio._state.handlers.stateful import StatefulHandler
from ckptio._state.plan import Plan, describe, refused
from ckptio._state.tensors import has_tensors, innermost
from ckptio._state.wrappers import unwrapped, with_keys_of


class ModuleHandler(StatefulHandler):
    noun = "module"
    fills_in_place = True

    @staticmethod
    def matches(value: object) -> bool:
        return isinstance(value, nn.Module)

    def plan(self, saved: Any, context: Context) -> Plan:
        module = self.value
        live = module.state_dict()
        if not isinstance(live, Mapping):  # The module has a format of its own.
            return super().plan(saved, context)
        if not isinstance(saved, Mapping):
            return refused(f"{describe(saved)} was saved in place of a state dict")
        saved = with_keys_of(live, saved)
        mismatches = dict(_mismatches(live, saved))
        hooked = tuple(self._loading_code)
        has_meta = any(map(_is_meta, live.values()))
        # Loading may resolve them, as a hook for old keys does.
        may_convert = all(
            _is_below(key, hooked) or _is_copyable(live.get(key), saved.get(key))
            for key in mismatches
        )
        if mismatches and may_convert and not has_meta and _accepts(module, live, saved):
            mismatches = {}
        fitting = [key for key in live if key in saved and key not in mismatches]
        casts = [key for key in fitting if _dtype(live[key]) != _dtype(saved[key])]
        hollow, unsaved = _on_meta(module, saved, fitting) if has_meta else ([], [])
        if mismatches:
            saved = updated(live, {key: saved[key] for key in fitting})
        # A hook may want the old values, or may not load the new ones, so its tensors are its own.
        pairs = {
            key: (live[key], saved[key])
            for key in fitting
            if not _is_below(key, hooked) and can_stream(live[key], saved[key]) and not has_meta
        }

        def apply() -> None:
            sources = context.saved.read_into(list(pairs.values()))
            module.load_state_dict(updated(saved, dict(zip(pairs, sources, strict=True))))

        return Plan(
            apply,
            [*mismatches.values(), *unsaved],
            casts,
            hollow=hollow,
            is_empty=bool(mismatches) and not fitting,
        )

    def can_defer(self, keys: KeyPath) -> bool:
        if len(keys) != 1 or torch_compat.is_extra_state(keys[0]):
            return False
        return not _is_below(keys[0], self._with_foreign_code)

    @functools.cached_property
    def _loading_code(self) -> dict[str, set[str]]:
        """For each prefix below which other keys or shapes may be accepted, whose code decides."""
        found: dict[str, set[str]] = {}
        for path, module in self.value.named_modules(remove_duplicate=False):
            if owners := torch_compat.loading_code(module):
                found.setdefault(unwrapped(f"{path}.".lstrip(".")), set()).update(owners)
        return found

    @functools.cached_property
    def _with_foreign_code(self) -> tuple[str, ...]:
        """Such code may take a tensor's memory, as `weight.data = saved` does."""
        return tuple(
            prefix
            for prefix, owners in self._loading_code.items()
            if not all(each.startswith("torch.") for each in owners)
        )

    def is_divisible(self, node: Any) -> bool:
        return isinstance(node, dict)

    def role_of(self, keys: KeyPath, tensor: torch.Tensor) -> Role:
        key = unwrapped(keys[0]) if keys else None
        if self._buffers.get(key):
            return Role.STATISTIC
        if key in self._buffers or torch_compat.is_extra_state(key):
            return super().role_of(keys, tensor)
        return Role.WEIGHT

    @functools.cached_property
    def _buffers(self) -> dict[object, bool]:
        """Whether each buffer is a normalization's running statistic."""
        return {
            unwrapped(name): hasattr(module, "track_running_stats")
            for path, module in self.value.named_modules(remove_duplicate=False)
            for name, _ in module.named_buffers(path, recurse=False, remove_duplicate=False)
        }

    def parts_kept_as_loaded(self, saved: Any) -> list[KeyPath]:
        return [
            (key,)
            for key, value in children(saved).items()
            if torch_compat.is_extra_state(key) and has_tensors(value)
        ]

    def parameters(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, parameter in self.value.named_parameters(remove_duplicate=False):
            yield f"{self.name}.{unwrapped(name)}", parameter

    def weights(self) -> Iterator[torch.Tensor]:
        yield from self.value.parameters()


def _mismatches(live: Mapping[str, Any], saved: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for key, tensor in live.items():
        if key not in saved:
            yield key, f"{key} was not saved"
        elif not isinstance(tensor, torch.Tensor) or nn.parameter.is_lazy(tensor):
            continue
        elif class_of(saved[key]) is not class_of(tensor):
            was = class_of(saved[key]).__name__
            yield key, f"{key} is of class {class_of(tensor).__name__}, and was saved as {was}"
        elif tensor.shape != saved[key].shape:
            sizes = f"is {tuple(tensor.shape)} and was saved as {tuple(saved[key].shape)}"
            yield key, f"size mismatch for {key}, which {sizes}"
    yield from ((key, f"{key} is not in the module") for key in saved if key not in live)


def _is_meta(value: object) -> bool:
    return isinstance(value, torch.Tensor) and innermost(value).is_meta


def _on_meta(
    module: nn.Module, saved: Mapping[str, Any], fitting: list[str]
) -> tuple[list[torch.Tensor], list[str]]:
    """Return the meta tensors that will get values, and a complaint for each buffer that can't."""
    live = module.state_dict(keep_vars=True)
    hollow = [live[key] for key in fitting if _is_meta(live[key]) and not _is_meta(saved[key])]
    listed = set(map(id, live.values()))
    return hollow, [
        f"the buffer {name} is on the meta device and in no checkpoint, so build it on a real one"
        for name, buffer in module.named_buffers()
        if hollow and buffer.is_meta and id(buffer) not in listed
    ]


def _is_below(key: Any, prefixes: tuple[str, ...]) -> bool:
    return bool(prefixes) and str(unwrapped(key)).startswith(prefixes)


def _is_copyable(a: object, b: object) -> bool:
    """`copy_` converts between some tensor classes, and torch squeezes a scalar's shape."""
    return isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor) and a.numel() == b.numel()


def _accepts(module: nn.Module, live: Mapping[str, Any], saved: Mapping[str, Any]) -> bool:
    """Try to load `saved`, and then put the module's `live` state back."""
    backup = updated(live, {key: _host_copy(value) for key, value in live.items()})
    try:
        module.load_state_dict(copy.copy(saved))
    except CorruptCheckpointError:
        raise
    except Exception:
        return False
    finally:
        module.load_state_dict(backup)
    return True


def _host_copy(value: Any) -> Any:
    return value.to("cpu", copy=True) if type(value) is torch.Tensor else copy.deepcopy(value)


def _dtype(value: object) -> object:
    return getattr(value, "dtype", None)
