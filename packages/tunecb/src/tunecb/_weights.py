"""Notice weights that have gone NaN, so that their checkpoints don't push out the good ones."""

from typing import Any

import torch

_DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64


def non_finite_parameters(module: torch.nn.Module) -> set[str]:
    """Return the names of the parameters whose part on this rank has a NaN or an infinity."""
    return {name for name, each in module.named_parameters() if _is_non_finite(each)}


def _is_non_finite(parameter: Any) -> bool:
    if torch.nn.parameter.is_lazy(parameter) or parameter.dtype not in _DTYPES:
        return False
    values = parameter.detach()
    if hasattr(values, "to_local"):
        values = values.to_local()
    if type(values) is not torch.Tensor or values.is_meta or values.layout is not torch.strided:
        return False
    # The sum is quick and allocates nothing, but it can overflow by itself.
    return not values.sum().isfinite() and not values.isfinite().all()
