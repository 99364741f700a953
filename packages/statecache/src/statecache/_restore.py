"""Write a snapshot into a live module, optimizer or tensor, after checking that it fits."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from statecache import _memory, _torch_compat
from statecache._blobs import Blobs
from statecache._pickling import Path, TensorItem, is_dense, is_optimizer_state, tensor_places
from statecache._snapshot import Rebuilder, Snapshot, host_bytes, view_in

_PROBLEMS_SHOWN = 5


def restore(snapshot: Snapshot, store: Blobs, target: Any) -> None:
    if isinstance(target, torch.Tensor):
        _restore_tensor(snapshot, store, target)
    elif isinstance(target, torch.nn.Module):
        _restore_module(snapshot, store, target)
    elif isinstance(target, torch.optim.Optimizer):
        _restore_optimizer(snapshot, store, target)
    elif hasattr(target, "load_state_dict"):
        target.load_state_dict(Rebuilder(snapshot, store).state({}))
    else:
        raise TypeError(
            f"Can't restore into a {type(target).__name__}: it is no tensor, and has no "
            "load_state_dict. Use retrieve."
        )


class _Plan:
    """The saved state with live tensors standing in it, and the writes that make that true.

    Attributes:
        state: The saved state. A tensor that can't be written in place is a private copy.
        in_place: The live tensors that `write` fills, by their keys.
    """

    def __init__(self, snapshot: Snapshot, store: Blobs, live: Mapping[Path, torch.Tensor]) -> None:
        self._snapshot, self._store = snapshot, store
        self._writes: list[tuple[torch.Tensor, TensorItem]] = []
        self.in_place: dict[Path, torch.Tensor] = {}
        given = {}
        for path, number in snapshot.slots.items():
            item, tensor = snapshot.items[number], live.get(path)
            if (
                isinstance(item, TensorItem)
                and tensor is not None
                and is_dense(tensor)
                and (tensor.dtype, tensor.shape) == (item.dtype, item.shape)
            ):
                self._writes.append((tensor, item))
                self.in_place[path] = given[number] = tensor
        self.state = Rebuilder(snapshot, store).state(given)

    def write(self) -> None:
        devices = {tensor.device for tensor, _ in self._writes if not tensor.is_cpu}
        _memory.synchronize(devices)
        for tensor, item in self._writes:
            blob, nbytes = self._snapshot.blobs[item.storage], tensor.nbytes
            if not nbytes:
                continue
            if tensor.is_cpu and tensor.is_contiguous() and tensor.stride() == item.stride:
                start = item.offset * item.dtype.itemsize
                self._store.read_into(blob, _memory.view_at(tensor.data_ptr(), nbytes), start)
            else:
                _copy(tensor, view_in(host_bytes(self._store, blob).untyped_storage(), item))
        # So that autograd refuses a graph that was built on the values which are now gone.
        torch.autograd.graph.increment_version([tensor for tensor, _ in self._writes])


def _restore_tensor(snapshot: Snapshot, store: Blobs, target: torch.Tensor) -> None:
    plan = _Plan(snapshot, store, {(): target})
    _refuse(target, list(_mismatch("the tensor", plan.state, target)))
    plan.write()
    if plan.state is not target:
        _copy(target, plan.state)


def _restore_module(snapshot: Snapshot, store: Blobs, module: torch.nn.Module) -> None:
    current = module.state_dict(keep_vars=True)
    # A hook may have put a tensor there that is not the module's own, where a write would be lost.
    tables = (table for part in module.modules() for table in _torch_compat.tensor_tables(part))
    own = {id(tensor) for table in tables for tensor in table.values()}
    live: dict[Path, torch.Tensor] = {
        (k,): v for k, v in current.items() if id(v) in own and v is not None
    }
    plan = _Plan(snapshot, store, live)
    _refuse(module, list(_module_problems(plan.state, current, own)))
    plan.write()
    if len(plan.in_place) < len(current) or not _torch_compat.loads_by_copying(module):
        module.load_state_dict(plan.state)  # Copying a tensor onto itself costs nothing.


def _restore_optimizer(snapshot: Snapshot, store: Blobs, optimizer: torch.optim.Optimizer) -> None:
    groups = list(optimizer.param_groups)
    parameters = [parameter for group in groups for parameter in group["params"]]
    current = {index: optimizer.state.get(p, {}) for index, p in enumerate(parameters)}
    live = dict(tensor_places({"state": current, "param_groups": groups}))
    plan = _Plan(snapshot, store, live)
    _refuse(optimizer, list(_optimizer_problems(plan.state, optimizer, parameters, live)))
    plan.write()
    optimizer.load_state_dict(plan.state)
    # torch has cast the state to each parameter's dtype, which loses bits in mixed precision.
    for (_, index, name), saved in tensor_places(plan.state):
        entries: Any = optimizer.state.get(parameters[index], {})  # type: ignore[call-overload]
        if name in entries and entries[name].dtype != saved.dtype:
            entries[name] = saved.to(entries[name].device)
    # And it has made new groups, though others may hold the old ones, or a rate that is a tensor.
    for group, loaded in zip(groups, optimizer.param_groups, strict=True):
        settings = {key: _into(group.get(key), value) for key, value in loaded.items()}
        group.clear()
        group.update(settings)
    optimizer.param_groups[:] = groups


def _module_problems(saved: Any, current: Mapping[str, Any], own: set[int]) -> Iterator[str]:
    if not isinstance(saved, Mapping):
        yield f"a {type(saved).__name__} was stored, which is no state dict"
        return
    yield from (f"{key!r} was not stored" for key in current if key not in saved)
    for key, value in saved.items():
        if key not in current:
            yield f"{key!r} was stored, but is not there"
        elif value is not current[key] and current[key] is not None and id(current[key]) in own:
            yield from _mismatch(repr(key), value, current[key])


def _optimizer_problems(
    saved: Any,
    optimizer: torch.optim.Optimizer,
    parameters: list[torch.Tensor],
    live: Mapping[Path, torch.Tensor],
) -> Iterator[str]:
    if not is_optimizer_state(saved):
        yield "what was stored is no optimizer's state"
        return
    sizes = [
        [len(g["params"]) for g in groups]
        for groups in (saved["param_groups"], optimizer.param_groups)
    ]
    if sizes[0] != sizes[1]:
        yield f"its groups have {sizes[1]} parameters, but {sizes[0]} were stored"
        return
    # Schedulers add settings to a group, and torch's own loading adds "differentiable".
    wanted = set(optimizer.defaults) - {"differentiable"}
    if missing := {key for group in saved["param_groups"] for key in wanted - set(group)}:
        yield f"the stored groups lack {sorted(missing)}, as those of another class would"
    # The state of torch's own optimizers has its parameter's shape, or a 1 in place of a size.
    is_elementwise = type(optimizer).__module__.startswith("torch.optim.") and not isinstance(
        optimizer, torch.optim.LBFGS
    )
    for path, value in tensor_places(saved):
        index: Any = path[1]
        name, shape = f"{path[2]!r} of parameter {index}", parameters[index].shape
        if path in live:
            if value.shape != live[path].shape:
                yield from _mismatch(name, value, live[path])
        elif is_elementwise and value.ndim and not _spreads_over(value.shape, shape):
            yield f"{name} was stored with shape {tuple(value.shape)}, for {tuple(shape)}"


def _spreads_over(shape: torch.Size, whole: torch.Size) -> bool:
    return len(shape) == len(whole) and all(a in (1, b) for a, b in zip(shape, whole, strict=True))


def _mismatch(name: str, saved: object, live: torch.Tensor) -> Iterator[str]:
    if not torch.nn.parameter.is_lazy(live) and _describe(saved) != _describe(live):
        yield f"{name} is {_describe(live)}, but {_describe(saved)} was stored"


def _describe(value: object) -> str:
    if not isinstance(value, torch.Tensor):
        return f"a {type(value).__name__}"
    layout = "" if value.layout is torch.strided else f" {value.layout}"
    return f"{value.dtype}{layout} {'nested' if value.is_nested else tuple(value.shape)}"


def _refuse(target: object, problems: list[str]) -> None:
    if problems:
        more = f"; and {len(problems) - _PROBLEMS_SHOWN} more" * (len(problems) > _PROBLEMS_SHOWN)
        raise ValueError(
            f"The snapshot does not fit this {type(target).__name__}, which is unchanged: "
            f"{'; '.join(problems[:_PROBLEMS_SHOWN])}{more}."
        )


def _into(old: object, new: object) -> object:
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
        if is_dense(target):  # An expanded dimension has one element, and can't be written twice.
            once = tuple(slice(None if step else 1) for step in target.stride())
            target, source = target[once], source[once]
        target.copy_(source)
