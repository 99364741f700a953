"""Give memory to tensors on the meta device."""

from collections.abc import Sequence

import torch


def materialize(tensors: Sequence[torch.Tensor]) -> None:
    """Each stays the same object, so tied weights stay tied and an optimizer keeps its parameters.

    They go to the device of the mesh if any is a DTensor, and else to the default device.
    """
    meshes = (each.device_mesh for each in tensors if hasattr(each, "device_mesh"))
    default = torch.get_default_device()
    device = next(
        (each.device_type for each in meshes), "cpu" if default.type == "meta" else default
    )
    for tensor in tensors:
        new = torch.empty_like(tensor.detach(), device=device)
        if isinstance(tensor, torch.nn.Parameter):
            new = torch.nn.Parameter(new, tensor.requires_grad)
        else:
            new.requires_grad_(tensor.requires_grad)
        for name, value in vars(tensor).items():
            vars(new).setdefault(name, value)
        torch.utils.swap_tensors(tensor, new)
