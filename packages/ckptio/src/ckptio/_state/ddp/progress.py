"""Save and restore the order of DDP's buckets, and the state of its communication hook.

DDP rebuilds its buckets after its first backward pass. A gradient's place in a bucket sets the
order in which the ranks' values are added, and from three ranks on that changes the sum.

A record takes effect at the wrapper's next forward pass. So the wrapper may be built after the
restore, and its hook may be registered after it.
"""

import weakref
from collections.abc import Container
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ckptio._base import dist_compat, meetings, torch_compat
from ckptio._base.meetings import Turnout, meetings_of
from ckptio._state.ddp import hook_states, wrappers
from ckptio._state.wrappers import unwrapped


class _Pending(NamedTuple):
    record: dict[str, Any]
    is_on_all_ranks: bool


_pending = WeakIdKeyDictionary()  # By the module's first parameter.
_orders = weakref.WeakKeyDictionary[Any, list[str]]()  # By the wrapper, once they are final.


def capture(
    parameter: torch.Tensor, listed: Container[int] = (), *, is_on_all_ranks: bool
) -> dict[str, Any] | None:
    """Return the record of the wrapper whose first parameter this is, if there is one.

    A hook's state is left out if its `id` is `listed`.
    """
    if parameter in _pending:
        return dict(_pending[parameter].record)
    ddp = wrappers.by_first_parameter().get(parameter)
    if ddp is None:
        return None
    if ddp not in _orders and dist_compat.has_final_buckets(ddp, may_communicate=is_on_all_ranks):
        _orders[ddp] = _order_of(ddp)
    states = [each for each in _hook_states_of(ddp) if id(each) not in listed]
    return {
        "order": _orders.get(ddp),
        "hooks": list(map(hook_states.progress_of, states)),
        "syncs_buffers": ddp.require_forward_param_sync,
    }


def first_parameters() -> list[torch.Tensor]:
    """Return the parameters for which `capture` has a record."""
    return [*wrappers.by_first_parameter(), *_pending.keys()]


def restore(parameter: torch.Tensor, record: dict[str, Any], *, is_on_all_ranks: bool) -> None:
    is_waiting = parameter in _pending
    _pending[parameter] = _Pending(record, is_on_all_ranks)
    ddp = wrappers.by_first_parameter().get(parameter)
    if ddp is not None and not is_waiting:
        _wait_for_forward(ddp, ddp.module)


def _wait_for_forward(ddp: Any, module: torch.nn.Module) -> None:
    first = wrappers.first_parameter(module)
    if first is None or first not in _pending:
        return

    @torch_compat.never_compiled
    def before_forward(wrapper: Any, arguments: Any) -> None:
        if torch.is_grad_enabled():  # One rank alone may evaluate first.
            handle.remove()
            if pending := _pending.pop(first, None):
                _apply(wrapper, pending)

    handle = ddp.register_forward_pre_hook(before_forward)


def _apply(ddp: Any, pending: _Pending) -> None:
    record = pending.record
    ddp.require_forward_param_sync = record.get("syncs_buffers", True)
    device = wrappers.first_parameter(ddp).device
    for state, saved in zip(_hook_states_of(ddp), record.get("hooks", ()), strict=False):
        if saved.keys() == hook_states.progress_of(state).keys():
            hook_states.set_progress(state, saved, device)
    order = record["order"]
    has_effect = ddp.process_group.size() > 2 or dist_compat.hook_states(ddp)
    has_fixed_buckets = ddp.find_unused_parameters and not ddp.static_graph
    if not (order and has_effect) or has_fixed_buckets or order == _orders.get(ddp):
        return
    if sorted(order) == sorted(_order_of(ddp)) and (pending.is_on_all_ranks or _all_have_one(ddp)):
        by_name = {unwrapped(name): each for name, each in ddp.module.named_parameters()}
        dist_compat.set_bucket_order(ddp, [by_name[name] for name in order])
        _orders[ddp] = order


def _all_have_one(ddp: Any) -> bool:
    """Tell whether all its ranks have restored a record, though each did so by itself."""
    found = meetings_of(ddp.process_group)
    patience = meetings.PATIENCE_SECONDS
    return found is not None and found.meet("ddp", "buckets", None, patience) is Turnout.ALL


def _order_of(ddp: Any) -> list[str]:
    names = {each: unwrapped(name) for name, each in ddp.module.named_parameters()}
    return [names.get(each, "") for each in dist_compat.bucket_order(ddp)]


def _hook_states_of(ddp: Any) -> list[Any]:
    return list(filter(hook_states.is_one, dist_compat.hook_states(ddp)))


wrappers.on_construction.append(_wait_for_forward)
