"""Replace torch's CUDA kernels by the CPU's, which work on a host view of the device's memory.

Allocation, views and the copies between host and device stay torch's own.
"""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from testkit.simulated_cuda import runtime

# These operators have code for CUDA, and launch no kernel.
_UNCHANGED = {
    "_fused_sdp_choice",
    "_local_scalar_dense",
    "_nested_from_padded",
    "_nested_view_from_buffer",
    "_reshape_alias",
    "as_strided",
    "empty",
    "empty_strided",
    "is_set_to",
    "record_stream",
    "resize_",
    "set_",
    "unfold",
    "view",
    "view_as_complex",
    "view_as_real",
}
# These have one body for all devices, which launches a kernel itself.
_WITH_HIDDEN_KERNELS = ["aten::_validate_sparse_coo_tensor_args"]
_WAITS_FOR_RESULT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_CPU = torch.device("cpu")

_library = torch.library.Library("aten", "IMPL")


def install() -> None:
    # These would choose operators that the CPU does not have.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.cuda._lazy_call(_replace_kernels)


def _replace_kernels() -> None:
    own_copy = torch.library.get_kernel("aten::copy_", "CUDA")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        _library.impl("copy_", functools.partial(_copy, own_copy), "CUDA", with_keyset=True)
        with_kernels = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
        for qualified in *with_kernels, *_WITH_HIDDEN_KERNELS:
            namespace, _, name = qualified.partition("::")
            if namespace == "aten" and name.partition(".")[0] not in {*_UNCHANGED, "copy_"}:
                _library.impl(name, functools.partial(_run, name), "CUDA", allow_override=True)


def _copy(
    own_copy: Any, keys: Any, target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False
) -> Any:
    if not (target.is_cuda and source.is_cuda):
        return own_copy.call_boxed(keys, target, source, non_blocking)
    _host_view(target).copy_(_host_view(source))
    return target


def _run(name: str, /, *args: Any, **kwargs: Any) -> Any:
    operator = _operator(name)
    device = _device_of(name, args, kwargs)
    originals: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def to_host(tensor: torch.Tensor) -> torch.Tensor:
        view = _host_view(tensor)
        originals[id(view)] = view, tensor
        return view

    def to_device(result: torch.Tensor) -> torch.Tensor:
        if id(result) in originals:
            return originals[id(result)][1]
        if result.layout is not torch.strided:
            return result.to(device)
        tensor = torch.empty_strided(
            result.shape, result.stride(), dtype=result.dtype, device=device
        )
        _host_view(tensor).copy_(result)
        return tensor

    outputs = {each.name: kwargs[each.name] for each in operator._schema.arguments if each.is_out}
    args, kwargs = tree_map_only(torch.Tensor, to_host, (args, kwargs))
    for key, output in outputs.items():
        if isinstance(output, torch.Tensor):
            kwargs[key] = kwargs[key].clone()  # The operator may resize it.
            originals[id(kwargs[key])] = kwargs[key], output
    if "device" in kwargs:
        kwargs["device"] = _CPU
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    generator = kwargs.get("generator") or torch.cuda.default_generators[device.index]
    if "generator" in kwargs:
        kwargs["generator"] = None
    with _drawing_from(generator) if is_random else contextlib.nullcontext():
        result = _taking_numbers(operator, args)(*args, **kwargs)
    for key, output in outputs.items():
        if isinstance(output, torch.Tensor):
            _host_view(output.resize_(kwargs[key].shape)).copy_(kwargs[key])
    if _WAITS_FOR_RESULT.intersection(operator.tags) and not name.startswith("index"):
        torch.cuda.current_stream(device).synchronize()
    if error := runtime().cudaGetLastError():  # torch checks this after each launch.
        raise torch.cuda.CudaError(error)
    return tree_map_only(torch.Tensor, to_device, result)


@functools.cache
def _operator(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def _taking_numbers(operator: Any, args: Any) -> Any:
    """Choose another overload if a number was given for a tensor, as in `x ^ 1`."""
    given = zip(operator._schema.arguments, args, strict=False)
    has_number = any(str(each.type) == "Tensor" and not torch.is_tensor(arg) for each, arg in given)
    return operator.overloadpacket if has_number else operator


def _device_of(name: str, args: Any, kwargs: dict[str, Any]) -> torch.device:
    """Return the device that an operator runs on. Raise, as torch does, if it is given several."""
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    takes_host_tensors = "index" in name
    devices = {
        each.device for each in tensors if each.is_cuda or (each.ndim and not takes_host_tensors)
    }
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but got {devices}.")
    device: torch.device = devices.pop() if devices else kwargs["device"]
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def _host_view(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_cuda:
        return tensor
    storage = tensor.untyped_storage()
    address = runtime().simulated_host_view(storage.data_ptr()) or 0
    memory = torch._C._construct_storage_from_data_pointer(address, _CPU, storage.nbytes())
    view = torch.empty(0, dtype=tensor.dtype, device=_CPU)
    view.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(view, tensor.is_conj())
    torch._C._set_neg(view, tensor.is_neg())
    return view


@contextlib.contextmanager
def _drawing_from(generator: torch.Generator) -> Iterator[None]:
    """Make the CPU's draws depend only on a CUDA generator's state, and advance that."""
    offset = generator.get_offset()
    generator.set_offset(offset + 4)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(hash((generator.initial_seed(), offset)) % 2**32)
        yield
