"""Find DDP modules whose first step after a restore rounds differently from the saved run's.

DDP rebuilds its gradient buckets after its first backward pass. A gradient's place in a bucket sets
the order in which the ranks' values are added, and from three ranks on that changes the sum.
"""

import gc

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

REASON = "on more than two ranks, DDP adds the gradients of its first step in another order"


def has_first_step_order(module: object) -> bool:
    if not issubclass(type(module), DistributedDataParallel):
        return False
    settings = vars(module)  # One that failed to build lacks them.
    rebuilds = not settings.get("find_unused_parameters", True) or settings.get("static_graph")
    return bool(rebuilds) and settings["process_group"].size() > 2


def affected_modules() -> list[DistributedDataParallel]:
    """Search the whole process, since a state often holds only the module inside the wrapper."""
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 2):
        return []
    return list(filter(has_first_step_order, gc.get_objects()))
