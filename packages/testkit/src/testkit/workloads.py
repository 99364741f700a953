"""The states that the benchmarks measure."""

from typing import Any

import torch


def gpt2_weights() -> dict[str, torch.Tensor]:
    """Return the real weights of openai-community/gpt2 (498 MB), downloading them once."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    tensors = load_file(hf_hub_download("openai-community/gpt2", "model.safetensors"))
    # The file also has each layer's causal mask, which is no weight.
    return {name: t.clone() for name, t in tensors.items() if not name.endswith(".attn.bias")}


def gpu_weights() -> dict[str, torch.Tensor] | None:
    """Return GPT-2's weights on the GPU, if there is one."""
    if not torch.cuda.is_available():
        return None
    return {name: tensor.cuda() for name, tensor in gpt2_weights().items()}


def host_buffer(tensor: torch.Tensor) -> torch.Tensor:
    """Return the host memory that is fastest to copy `tensor` to."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)


def with_adamw_state(weights: dict[str, torch.Tensor]) -> dict[str, Any]:
    """Return `weights` with the state of an AdamW that has taken one step, on random gradients."""
    parameters = [torch.nn.Parameter(weight) for weight in weights.values()]
    optimizer = torch.optim.AdamW(parameters, lr=0.0)
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    return {"state_dict": weights, "optimizer": optimizer.state_dict()}


def many_tensors(count: int = 20_000, nbytes: int = 4096) -> dict[str, torch.Tensor]:
    return {f"layers.{index}.weight": torch.randn(nbytes // 4) for index in range(count)}
