"""The states that the benchmarks measure, and the bare jobs that show a machine's limits."""

import mmap
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch


def gpt2_weights() -> dict[str, torch.Tensor]:
    """Return the real weights of openai-community/gpt2 (498 MB), downloading them once."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    tensors = load_file(hf_hub_download("openai-community/gpt2", "model.safetensors"))
    # The file also has each layer's causal mask, which is no weight.
    return {name: t.clone() for name, t in tensors.items() if not name.endswith(".attn.bias")}


def gpu_weights() -> dict[str, torch.Tensor]:
    return {name: tensor.cuda() for name, tensor in gpt2_weights().items()}


def host_buffer(tensor: torch.Tensor) -> torch.Tensor:
    """Return the host memory that is fastest to copy `tensor` to."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)


def copying(tensors: Iterable[torch.Tensor]) -> Callable[[], None]:
    """Return a job that makes one copy of `tensors`, into host memory that is ready for it."""
    pairs = [(host_buffer(each).zero_(), each.detach()) for each in tensors]

    def copy() -> None:
        for target, tensor in pairs:
            target.copy_(tensor)

    return copy


def bare_writing(path: Path, tensors: Iterable[torch.Tensor], flags: int = 0) -> Callable[[], None]:
    """Return a job that writes and syncs the tensors' bytes, in 4 MiB blocks from three threads."""
    flat = torch.cat([each.cpu().flatten().view(torch.uint8) for each in tensors])
    size = 4 << 20
    memory = mmap.mmap(-1, -(-len(flat) // mmap.PAGESIZE) * mmap.PAGESIZE, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    torch.frombuffer(data := memoryview(memory), dtype=torch.uint8)[: len(flat)] = flat

    def write() -> None:
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | flags)
        starts = range(0, len(data), size)
        os.posix_fallocate(fd, 0, len(data))
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda at: os.pwrite(fd, data[at : at + size], at), starts))
        os.fsync(fd)
        os.close(fd)

    return write


def holding(tensors: dict[str, torch.Tensor]) -> torch.nn.Module:
    """Return a module with these tensors as its parameters."""
    module = torch.nn.Module()
    for number, tensor in enumerate(tensors.values()):
        module.register_parameter(f"p{number}", torch.nn.Parameter(tensor))
    return module


def with_adamw(model: torch.nn.Module) -> dict[str, Any]:
    """Return a manager's state: `model`, and an AdamW after one step on random gradients."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


def transformer() -> torch.nn.Module:
    """Return 24 layers, which with AdamW have 1,152 tensors and 227 MB."""
    return torch.nn.Sequential(*(torch.nn.TransformerEncoderLayer(256, 4, 1024) for _ in range(24)))


def with_adamw_state(weights: dict[str, torch.Tensor]) -> dict[str, Any]:
    """Return `weights` with the state of an AdamW that has taken one step, on random gradients."""
    return {
        "state_dict": weights,
        "optimizer": with_adamw(holding(weights))["optimizer"].state_dict(),
    }


def many_tensors(count: int = 20_000, nbytes: int = 4096) -> dict[str, torch.Tensor]:
    return {f"layers.{index}.weight": torch.randn(nbytes // 4) for index in range(count)}
