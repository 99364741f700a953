"""Write a snapshot into a live module, optimizer or tensor, after checking that they match."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from statecache import _memory, _torch_compat
from statecache._blobs import Blob, BlobStore
from statecache._pickling import Path, TensorItem, is_dense, is_optimizer_state, tensor_paths
from statecache._ranks import is_sharded, sharded_like
from statecache._snapshot import Rebuilder, Snapshot, host_bytes, view_in

_PROBLEMS_SHOWN = 5


def restore(snapshot: Snapshot, store: BlobStore, target: Any) -> None:
    if isinstance(target, torch.Tensor):
        _restore_tensor(snapshot, store, target)
    elif isinstance(target, torch.nn.Module):
        _restore_module(snapshot, store, target)
    elif isinstance(target, torch.optim.Optimizer):
        _restore_optimizer(snapshot, store, target)
    elif hasattr(target, "load_state_dict"):
        target.load_state_dict(Rebuilder(snapshot, store).load_state({}))
    else:
        raise TypeError(
            f"Can't restore into a {type(target).__name__}: it is not a tensor, and has no "
            "load_state_dict. Use retrieve instead."
        )


class _RestorePlan:
    """Prepares an in-place restore. The target does not change until `write` is called.

    Attributes:
        in_place: The target's tensors that `write` fills, by key path.
    """

    def __init__(
        self, snapshot: Snapshot, store: BlobStore, live: Mapping[Path, torch.Tensor]
    ) -> None:
        self._snapshot = snapshot
        self._store = store
        self._writes: list[tuple[torch.Tensor, TensorItem]] = []
        self.in_place: dict[Path, torch.Tensor] = {}
        given = {}
        for path, number in snapshot.slots.items():
            item = snapshot.items[number]
            tensor = live.get(path)
            if (
                isinstance(item, TensorItem)
                and tensor is not None
                and is_dense(tensor)
                and (tensor.dtype, tensor.shape) == (item.dtype, item.shape)
            ):
                self._writes.append((tensor, item))
                self.in_place[path] = given[number] = tensor
        self._given = given

    @functools.cached_property
    def state(self) -> Any:
        """The saved state dict. It has the target's own tensor where `write` fills that."""
        return Rebuilder(self._snapshot, self._store).load_state(self._given)

    def write(self) -> None:
        tensors = [tensor for tensor, _ in self._writes]
        blobs = self._snapshot.blobs
        _memory.synchronize({tensor.device for tensor in tensors if not tensor.is_cpu})
        elsewhere = []

        def reads() -> Iterator[tuple[Blob, memoryview, int]]:
            for tensor, item in self._writes:
                nbytes = tensor.nbytes
                if not nbytes:
                    continue
                if tensor.is_cpu and tensor.is_contiguous() and tensor.stride() == item.stride:
                    start = item.offset and item.offset * item.dtype.itemsize
                    yield blobs[item.storage], _memory.view_at(tensor.data_ptr(), nbytes), start
                else:
                    elsewhere.append((tensor, item))

        self._store.read_many(reads())
        # Many tensors may be views of one flat buffer, which is read only once.
        elsewhere.sort(key=lambda write: write[1].storage)
        for number, writes in itertools.groupby(elsewhere, key=lambda write: write[1].storage):
            storage = host_bytes(self._store, blobs[number]).untyped_storage()
            for tensor, item in writes:
                _copy(tensor, view_in(storage, item))
        # Mark the tensors as modified, so that backward raises for a graph built on the old values.
        torch.autograd.graph.increment_version(tensors)


def _restore_tensor(snapshot: Snapshot, store: BlobStore, target: torch.Tensor) -> None:
    plan = _RestorePlan(snapshot, store, {(): target})
    _raise_if_any(target, list(_mismatch("the tensor", plan.state, target)))
    plan.write()
    if plan.state is not target:
        _copy(target, sharded_like(plan.state, target))


def _restore_module(snapshot: Snapshot, store: BlobStore, module: torch.nn.Module) -> None:
    current = module.state_dict(keep_vars=True)
    # A state dict hook may return a copy of a tensor. Writing into it would not change the module,
    # so only the module's own parameters and buffers are restored in place.
    dicts = (tensors for part in module.modules() for tensors in _torch_compat.tensor_dicts(part))
    own = {id(tensor) for tensors in dicts for tensor in tensors.values()}
    live: dict[Path, torch.Tensor] = {
        (k,): v for k, v in current.items() if id(v) in own and v is not None
    }
    plan = _RestorePlan(snapshot, store, live)
    is_all_in_place = len(plan.in_place) == len(current) and _torch_compat.loads_by_copying(module)
    if not (is_all_in_place and snapshot.is_flat and len(snapshot.slots) == len(current)):
        _raise_if_any(module, list(_module_problems(plan.state, current, own)))
    plan.write()
    if not is_all_in_place:
        for key in filter(lambda key: is_sharded(current[key]), current):
            plan.state[key] = sharded_like(plan.state[key], current[key])
        module.load_state_dict(plan.state)  # Copying a tensor onto itself costs nothing.


def _restore_optimizer(
    snapshot: Snapshot, store: BlobStore, optimizer: torch.optim.Optimizer
) -> None:
    has_own_layout = type(optimizer).state_dict is not torch.optim.Optimizer.state_dict
    if has_own_layout and not is_optimizer_state(optimizer.state_dict()):
        optimizer.load_state_dict(Rebuilder(snapshot, store).load_state({}))
        return
    groups = list(optimizer.param_groups)
    parameters = [parameter for group in groups for parameter in group["params"]]
    current = {index: optimizer.state.get(p, {}) for index, p in enumerate(parameters)}
    live = dict(tensor_paths({"state": current, "param_groups": groups}))
    plan = _RestorePlan(snapshot, store, live)
    _raise_if_any(optimizer, list(_optimizer_problems(plan.state, optimizer, parameters, live)))
    plan.write()
    for path, saved in list(tensor_paths(plan.state)):
        number: Any = path[1]
        plan.state["state"][number][path[2]] = sharded_like(saved, parameters[number])
    optimizer.load_state_dict(plan.state)
    # `load_state_dict` casts the state to each parameter's dtype, which loses bits in mixed
    # precision. Undo that.
    for (_, index, name), saved in tensor_paths(plan.state):
        entries: Any = optimizer.state.get(parameters[index], {})  # type: ignore[call-overload]
        if name in entries and entries[name].dtype != saved.dtype:
            entries[name] = saved.to(entries[name].device)
    # It also creates new param groups. Other code may hold references to the old dicts, or to a
    # tensor learning rate in them, so copy the loaded values into the old objects.
    for group, loaded in zip(groups, optimizer.param_groups, strict=True):
        settings = {key: _update_in_place(group.get(key), value) for key, value in loaded.items()}
        group.clear()
        group.update(settings)
    optimizer.param_groups[:] = groups


def _module_problems(saved: Any, current: Mapping[str, Any], own: set[int]) -> Iterator[str]:
    if not isinstance(saved, Mapping):
        yield f"a {type(saved).__name__} was stored, which is not a state dict"
        return
    yield from (f"{key!r} was not stored" for key in current if key not in saved)
    for key, value in saved.items():
        if key not in current:
            yield f"{key!r} was stored, but the module does not have it"
        elif value is not current[key] and current[key] is not None and id(current[key]) in own:
            yield from _mismatch(repr(key), value, current[key])


def _optimizer_problems(
    saved: Any,
    optimizer: torch.optim.Optimizer,
    parameters: list[torch.Tensor],
    live: Mapping[Path, torch.Tensor],
) -> Iterator[str]:
    if not is_optimizer_state(saved):
        yield "the stored object is not an optimizer's state dict"
        return
    sizes = [
        [len(g["params"]) for g in groups]
        for groups in (saved["param_groups"], optimizer.param_groups)
    ]
    if sizes[0] != sizes[1]:
        yield f"its groups have {sizes[1]} parameters, but {sizes[0]} were stored"
        return
    # Compare with the defaults, because schedulers add more keys to a group. Ignore
    # "differentiable", which torch's `load_state_dict` adds to the defaults.
    wanted = set(optimizer.defaults) - {"differentiable"}
    if missing := {key for group in saved["param_groups"] for key in wanted - set(group)}:
        yield f"the stored groups lack {sorted(missing)}, so they may be from another class"
    # In torch's own optimizers, a state tensor has its parameter's shape or broadcasts to it.
    is_elementwise = type(optimizer).__module__.startswith("torch.optim.") and not isinstance(
        optimizer, torch.optim.LBFGS
    )
    for path, value in tensor_paths(saved):
        index: Any = path[1]
        name = f"{path[2]!r} of parameter {index}"
        shape = parameters[index].shape
        if path in live:
            if value.shape != live[path].shape:
                yield from _mismatch(name, value, live[path])
        elif is_elementwise and value.ndim and not _broadcasts_to(value.shape, shape):
            yield (
                f"{name} was stored with shape {tuple(value.shape)}, "
                f"but the parameter has shape {tuple(shape)}"
            )


def _broadcasts_to(shape: torch.Size, full: torch.Size) -> bool:
    return len(shape) == len(full) and all(a in (1, b) for a, b in zip(shape, full, strict=True))


def _mismatch(name: str, saved: object, live: torch.Tensor) -> Iterator[str]:
    if not torch.nn.parameter.is_lazy(live) and _describe(saved) != _describe(live):
        yield f"{name} is {_describe(live)}, but {_describe(saved)} was stored"


def _describe(value: object) -> str:
    if not isinstance(value, torch.Tensor):
        return f"a {type(value).__name__}"
    layout = "" if value.layout is torch.strided else f" {value.layout}"
    return f"{value.dtype}{layout} {'nested' if value.is_nested else tuple(value.shape)}"


def _raise_if_any(target: object, problems: list[str]) -> None:
    if problems:
        more = f"; and {len(problems) - _PROBLEMS_SHOWN} more" * (len(problems) > _PROBLEMS_SHOWN)
        raise ValueError(
            f"The snapshot does not match this {type(target).__name__}, which is unchanged: "
            f"{'; '.join(problems[:_PROBLEMS_SHOWN])}{more}."
        )


def _update_in_place(old: object, new: object) -> object:
    if (
        isinstance(old, torch.Tensor)
        and isinstance(new, torch.Tensor)
        and _describe(old) == _describe(new)
    ):
        _copy(old, new)
        return old
    return new


def _copy(target: torch.Tensor, source: torch.Tensor) -> None:
    with torch.no_grad():
        if is_dense(target):
            # `copy_` rejects an expanded dimension (stride 0), so write only its first element.
            index = tuple(slice(None if step else 1) for step in target.stride())
            target = target[index]
            source = source[index]
        target.copy_(source)
