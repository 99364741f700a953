"""Every private torch name that schedcb uses. Checked against torch 2.6 to 2.14."""

import contextlib
import copy
import functools
import types
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

# The members of a SequentialLR or a ChainedScheduler, as an attribute and as a key of its state.
MEMBERS = "_schedulers"
# The key of the latest rates in a scheduler's state. `get_last_lr` would need a built scheduler.
LAST_LRS = "_last_lr"
# The attribute in which a CyclicLR keeps the user's `scale_fn`.
SCALE_FUNCTION = "_scale_fn_custom"
# State keys that identify neither the class nor its arguments, and vary between torch releases.
BOOKKEEPING = frozenset(
    {
        LAST_LRS,
        "_anneal_func_type",
        "_get_lr_called_within_step",
        "_is_initial",
        "_step_count",
        "default_min_lr",
        "use_beta1",
        "verbose",
    }
)


def members(scheduler: object) -> list[Any]:
    return list(getattr(scheduler, MEMBERS, ()))


def walk(scheduler: Any) -> Iterator[Any]:
    """Yield a scheduler and, recursively, its members."""
    yield scheduler
    for member in members(scheduler):
        yield from walk(member)


def walk_state(state: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    yield state
    for member in state.get(MEMBERS, ()):
        yield from walk_state(member)


@contextlib.contextmanager
def unaliased_initial_rates(optimizer: Optimizer, schedulers: list[Any]) -> Iterator[None]:
    """Keep the SequentialLR of torch 2.6 from overwriting the tensors that hold initial rates."""
    for each in (each for scheduler in schedulers for each in walk(scheduler)):
        if hasattr(each, "base_lrs"):
            each.base_lrs = copy.deepcopy(each.base_lrs)
    groups = [group for group in optimizer.param_groups if "initial_lr" in group]
    rates = [copy.deepcopy(group["initial_lr"]) for group in groups]
    yield
    for group, rate in zip(groups, rates, strict=True):
        group["initial_lr"] = rate


def follow(
    optimizer: Optimizer,
    before: Callable[..., None],
    after: Callable[..., None],
    loaded: Callable[..., None],
) -> list[RemovableHandle]:
    """Hook into an optimizer's steps and loads, even if it never ran `Optimizer.__init__`."""
    if hasattr(optimizer, "_optimizer_load_state_dict_post_hooks"):
        return [
            optimizer.register_step_pre_hook(before),
            optimizer.register_step_post_hook(after),
            optimizer.register_load_state_dict_post_hook(loaded),
        ]
    if "_schedcb_hooks" not in vars(optimizer):
        _wrap_step(optimizer)
    hooks = vars(optimizer)["_schedcb_hooks"]
    handle = RemovableHandle(hooks)
    hooks[handle.id] = before, after
    return [handle]


def _wrap_step(optimizer: Optimizer) -> None:
    step = optimizer.step
    hooks = OrderedDict[int, Any]()

    @functools.wraps(step)
    def step_with_hooks(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        for before, _ in hooks.values():
            before(self, args, kwargs)
        result = step(*args, **kwargs)
        for _, after in hooks.values():
            after(self, args, kwargs)
        return result

    vars(optimizer).update(step=types.MethodType(step_with_hooks, optimizer), _schedcb_hooks=hooks)


def allow_stepping(optimizer: Optimizer) -> None:
    """Silence torch's warning that the scheduler stepped before the optimizer, as in a replay."""
    vars(optimizer)["_opt_called"] = True
