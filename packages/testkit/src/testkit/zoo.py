"""Awkward tensors: each kind that has broken a serializer or a copier somewhere."""

import functools
from collections.abc import Callable
from typing import Any

import torch

_DTYPE_NAMES = (
    "float64",
    "float32",
    "float16",
    "bfloat16",
    "complex128",
    "complex64",
    "complex32",
    "int64",
    "int32",
    "int16",
    "int8",
    "uint64",
    "uint32",
    "uint16",
    "uint8",
    "bool",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
    "float4_e2m1fn_x2",
    "bits8",
    "bits16",
    "bits1x8",
    "bits2x4",
    "bits4x2",
)
DTYPES: list[torch.dtype] = [getattr(torch, name) for name in _DTYPE_NAMES if hasattr(torch, name)]
"""Every dtype of the installed torch that `torch.save` takes, but for the quantized ones."""


def random_bits(dtype: torch.dtype, numel: int, device: str = "cpu", seed: int = 0) -> torch.Tensor:
    """Return a flat tensor of seeded random bits, so NaNs and subnormals among them."""
    generator = torch.Generator().manual_seed(seed)
    high = 2 if dtype is torch.bool else 256
    size = (max(numel, 1) * dtype.itemsize,)
    bits = torch.randint(high, size, dtype=torch.uint8, generator=generator)
    return bits.to(device).view(dtype)[:numel]


def _grid(device: str) -> torch.Tensor:
    return torch.arange(24.0, device=device).reshape(4, 6) - 5


def _views(device: str) -> list[torch.Tensor]:
    base = _grid(device)
    return [base[1:3, ::2], base, base.t(), base[2], base.diagonal()]


def _tied(device: str) -> object:
    model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5, bias=False))
    model.to(device)[1].weight = model[0].weight
    return model.state_dict()


def _annotated(tensor: Any) -> object:
    tensor.note = "kept"
    return tensor


def _per_channel(device: str) -> torch.Tensor:
    scales = torch.tensor([0.1, 0.2, 0.3, 0.4])
    zeros = torch.tensor([0, 1, 2, 3])
    return torch.quantize_per_channel(_grid("cpu"), scales, zeros, 0, torch.quint8)


def _quantized(dtype: torch.dtype, device: str) -> torch.Tensor:
    return torch.quantize_per_tensor(_grid("cpu"), 0.5, 2, dtype)


def _nested(layout: torch.layout, device: str) -> torch.Tensor:
    return torch.nested.nested_tensor([_grid(device)[:1], _grid(device)[1:]], layout=layout)


ZOO: dict[str, Callable[[str], object]] = {
    **{str(dtype): functools.partial(random_bits, dtype, 33) for dtype in DTYPES},
    "scalar": lambda device: torch.tensor(3.5, device=device),
    "empty": lambda device: [torch.empty(0, device=device), torch.empty(2, 0, 3, device=device)],
    "empty view": lambda device: _grid(device)[2:2],
    "signed zero": lambda device: torch.tensor([0.0, -0.0, float("nan")], device=device),
    "transposed": lambda device: _grid(device).t(),
    "slice of more": lambda device: _grid(device)[1:, 2::3],
    "expanded": lambda device: _grid(device)[0].expand(1000, 6),
    "overlapping": lambda device: _grid(device).flatten().unfold(0, 4, 1),
    "channels last": lambda device: (
        _grid(device).view(1, 2, 3, 4).contiguous(memory_format=torch.channels_last)
    ),
    "views": _views,
    "same tensor twice": lambda device: [_grid(device)] * 2,
    "tied weights": _tied,
    "conjugate": lambda device: (_grid(device) * 1j).conj(),
    "negative": lambda device: (_grid(device) * 1j).conj().imag,
    "requires grad": lambda device: _grid(device).requires_grad_(),
    "non-leaf": lambda device: _grid(device).requires_grad_() * 2,
    "attribute": lambda device: _annotated(_grid(device)),
    "parameter": lambda device: torch.nn.Parameter(_grid(device)),
    "frozen parameter": lambda device: torch.nn.Parameter(_grid(device), requires_grad=False),
    "parameter attribute": lambda device: _annotated(torch.nn.Parameter(_grid(device))),
    "sparse coo": lambda device: _grid(device).to_sparse(),
    "sparse uncoalesced": lambda device: torch.sparse_coo_tensor(
        torch.tensor([[1, 1, 0]]), torch.tensor([1.0, 2.0, 3.0]), (4,), device=device
    ),
    "sparse csr": lambda device: _grid(device).to_sparse_csr(),
    "sparse csc": lambda device: _grid(device).to_sparse_csc(),
    "sparse bsr": lambda device: _grid(device).to_sparse_bsr((2, 2)),
    **{
        str(dtype): functools.partial(_quantized, dtype)
        for dtype in (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2)
    },
    "quantized per channel": _per_channel,
    "nested": functools.partial(_nested, torch.strided),
    "nested jagged": functools.partial(_nested, torch.jagged),
    "meta": lambda device: torch.empty(3, 4, device="meta"),
    "large": functools.partial(random_bits, torch.float32, 5_000_011),
}
"""Builders by name. Each takes a device; quantized and meta tensors stay where they can live."""
