"""Compare two checkpoints, one pair of tensors in memory at a time."""

from collections.abc import Iterator

import torch

from ckptio._moving import sources
from ckptio._step.contents.files import Contents
from ckptio._step.contents.leaves import Node, walk
from ckptio._step.contents.opening import Checkpoint
from ckptio._storage.store import Store

_CHUNK_ELEMENTS = 1 << 22


def choose_two(stores: list[Store], steps: list[int]) -> list[Checkpoint]:
    """Give each run's folder among `stores` its own step, or all of them the same."""
    runs = [position for position, each in enumerate(stores) if sources.is_run(each)]
    if len(steps) > len(runs):
        raise ValueError("Give --step at most once for each argument that is a run's folder.")
    by_position = dict(zip(runs, steps * 2, strict=False))
    return [sources.choose(each, by_position.get(position)) for position, each in enumerate(stores)]


def differences(left: Contents, right: Contents) -> Iterator[tuple[str, str]]:
    """Yield the name of each place where the two differ, and how."""
    ours, theirs = (
        {node.path: node for node in walk(side.tree) if not node.is_container or "<" in node.text}
        for side in (left, right)
    )
    for path, node in (ours | theirs).items():
        if path not in ours or path not in theirs:
            yield node.name, f"only in {(left if path in ours else right).name}"
        elif how := _compare(ours[path], left, node, right):
            yield node.name, how


def describe(node: Node, limit: int = 60) -> str:
    if node.tensor is None:
        return node.text if len(node.text) <= limit else f"{node.text[: limit - 3]}..."
    return f"{str(node.tensor.dtype).removeprefix('torch.')} {list(node.tensor.shape)}"


def _compare(first: Node, left: Contents, second: Node, right: Contents) -> str:
    change = f"{describe(first)} -> {describe(second)}"
    if first.tensor is None or second.tensor is None:
        return "" if (first.text, first.tensor) == (second.text, second.tensor) else change
    if first.tensor.shape != second.tensor.shape:
        return change
    count, largest = _measure(left.tensor(first.tensor), right.tensor(second.tensor))
    facts = [change] if first.tensor.dtype != second.tensor.dtype else []
    if count:
        by = "" if largest is None else f", by at most {largest:.6g}"
        facts.append(f"{count:,} of {torch.Size(first.tensor.shape).numel():,} elements differ{by}")
    return "; ".join(facts)


def _measure(first: torch.Tensor, second: torch.Tensor) -> tuple[int, float | None]:
    """Count the elements that differ, in their bits if the dtypes agree; give the largest gap."""
    if not first.numel():
        return 0, None
    count = 0
    gaps = []
    pieces = (tensor.reshape(-1).split(_CHUNK_ELEMENTS) for tensor in (first, second))
    for ours, theirs in zip(*pieces, strict=True):
        gap = _gap(ours, theirs)
        if ours.dtype == theirs.dtype:
            differs = (_bytes(ours) != _bytes(theirs)).any(1)
        else:
            differs = (
                torch.ones(len(ours), dtype=torch.bool, device="cpu") if gap is None else gap != 0
            )
        count += int(differs.sum())
        if gap is not None and differs.any():
            gaps.append(gap[differs].max())
    return count, float(torch.stack(gaps).max()) if gaps else None


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    compact = (
        tensor if tensor.stride() == (1,) else tensor.clone(memory_format=torch.contiguous_format)
    )
    return compact.view(torch.uint8).view(len(tensor), -1)


def _gap(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor | None:
    wide = torch.complex128 if first.is_complex() or second.is_complex() else torch.float64
    if any("bits" in str(each.dtype) or "float4" in str(each.dtype) for each in (first, second)):
        return None  # Packed dtypes have no arithmetic.
    return (first.to(wide) - second.to(wide)).abs()
