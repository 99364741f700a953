"""Every private name of `torch.distributed` and DDP that ckptio uses, each with its reason."""

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

_torch: Any = torch  # Private names are untyped, and differ between versions.


def store_of(group: Any) -> Any:
    """Return a process group's key-value store. One rank can use it without the others."""
    return _torch.distributed.distributed_c10d._get_process_group_store(group)


def shard_place(file: str, offset: int, length: int) -> object:
    """Describe an item's location, as torch's own reader of sharded folders expects it."""
    module = importlib.import_module("torch.distributed.checkpoint.filesystem")
    return module._StorageInfo(file, offset, length)


def local_corner(tensor: Any) -> tuple[int, ...]:
    """Return where this rank's part of a DTensor starts."""
    module = importlib.import_module("torch.distributed.tensor._utils")
    where = tensor.shape, tensor.device_mesh, tensor.placements
    return tuple(module.compute_local_shape_and_global_offset(*where)[1])


def local_part(tensor: Any) -> torch.Tensor:
    """As a DTensor's `to_local`, which takes many times as long."""
    local: torch.Tensor = tensor._local_tensor
    return local


def is_sharded_tensor(value: object) -> bool:
    """Tell whether it is the `ShardedTensor` that FSDP1's sharded state dicts have."""
    module = sys.modules.get("torch.distributed._shard.sharded_tensor.api")
    return module is not None and isinstance(value, module.ShardedTensor)


def group_of(tensor: Any) -> Any:
    """Return a `ShardedTensor`'s process group."""
    return tensor._process_group


def empty_sharded_like(tensor: Any) -> Any:
    """Return a new `ShardedTensor`. The public ways all send messages."""
    shards = [
        type(each)(torch.empty_like(each.tensor), each.metadata) for each in tensor.local_shards()
    ]
    return tensor._init_from_local_shards_and_global_metadata(
        shards, tensor.metadata(), process_group=tensor._process_group
    )


def is_built(ddp: object) -> bool:
    """Tell whether DDP's constructor has got to its end."""
    return hasattr(ddp, "_has_rebuilt_buckets")


def has_final_buckets(ddp: Any, *, may_communicate: bool) -> bool:
    """Tell whether DDP has rebuilt its buckets. It can be made to do so now, if that is due."""
    if may_communicate and not ddp._has_rebuilt_buckets and hasattr(ddp, "reducer"):
        ddp._has_rebuilt_buckets = ddp.reducer._rebuild_buckets()
    return bool(ddp._has_rebuilt_buckets)


def bucket_order(ddp: Any) -> list[torch.Tensor]:
    """Return the parameters in DDP's buckets. For a moment this takes as much memory as they do."""
    buckets = ddp.reducer._get_zeros_like_grad_buckets() if hasattr(ddp, "reducer") else []
    return [parameter for each in buckets for parameter in each.parameters()]


def set_bucket_order(ddp: Any, order: list[torch.Tensor]) -> None:
    """Give DDP a new reducer, as unpickling does, with its final buckets. All its ranks call it."""
    hook_name = ddp.logger._get_ddp_logging_data().strs_map.get("comm_hook", "")
    ddp.reducer._remove_autograd_hooks()
    with _requiring_grad(ddp.module.parameters(), set(order)):
        is_sparse = dict(zip(*ddp._build_params_for_reducer(), strict=True))
        names = ddp._build_debug_param_to_name_mapping(order)
        ddp._ddp_init_helper(order, [is_sparse[each] for each in order], names, ddp.static_graph)
        if ddp.static_graph:
            ddp._static_graph_delay_allreduce_enqueued = False
            ddp.reducer._set_static_graph()
            ddp.logger._set_static_graph()
        ddp.reducer._push_all_rebuilt_params()  # As if their gradients had come in that order.
        ddp._has_rebuilt_buckets = ddp.reducer._rebuild_buckets()
    for hook, state in ddp._comm_hooks:
        _torch.distributed._register_comm_hook(ddp.reducer, state, hook)
    for builtin in _torch.distributed.BuiltinCommHookType.__members__.values():
        if hook_name == str(builtin):
            ddp._register_builtin_comm_hook(builtin)


def hook_states(ddp: Any) -> list[object]:
    return [state for _, state in ddp._comm_hooks]


def broadcasts_buffers(ddp: Any) -> bool:
    """The attribute has a new name in later versions, which warn about the old one."""
    return bool(vars(ddp).get("forward_sync_buffers", vars(ddp).get("broadcast_buffers")))


def is_plain_zero(value: object) -> bool:
    """Tell a `ZeroRedundancyOptimizer` that has its local optimizer from the start."""
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    is_zero = module is not None and isinstance(value, module.ZeroRedundancyOptimizer)
    return is_zero and not vars(value)["_overlap_with_ddp"]


@contextlib.contextmanager
def _requiring_grad(parameters: Iterator[torch.Tensor], wanted: set[Any]) -> Iterator[None]:
    """DDP reduces the parameters that required a gradient when it was built."""
    changed = [each for each in parameters if each.requires_grad != (each in wanted)]
    for each in changed:
        each.requires_grad_(not each.requires_grad)
    try:
        yield
    finally:
        for each in changed:
            each.requires_grad_(not each.requires_grad)


def has_imported_pipelining() -> bool:
    return "torch.distributed.pipelining" in sys.modules


def stage_class() -> Any:
    return importlib.import_module("torch.distributed.pipelining").PipelineStage


def has_shapes(stage: Any) -> bool:
    """Tell whether a stage's next step of training will begin without inferring its shapes."""
    infers_only_once = hasattr(stage, "_shape_inference")  # Later torches do again after `eval`.
    return bool(stage.args_recv_info) and (infers_only_once or stage.has_backward)


def wrap_shape_inference(wrapper: Callable[[Any, Callable[[], Any]], Any]) -> None:
    """Have each stage call `wrapper(stage, infer)` to infer its shapes. torch has no hook there."""
    # A torch without this method must not fail the save of a program that only imports the class.
    prepare: Any = getattr(stage_class(), "_prepare_forward_infra", None)

    def wrapped(stage: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(stage, lambda: prepare(stage, *args, **kwargs))

    stage_class()._prepare_forward_infra = wrapped
