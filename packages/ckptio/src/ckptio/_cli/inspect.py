"""`ckptio inspect`: show a checkpoint's tree of keys."""

import json
from typing import Any

from ckptio._base.trees import KeyPath
from ckptio._cli.diff import describe
from ckptio._cli.output import metrics_text, say, size_text
from ckptio._step.contents.files import Contents
from ckptio._step.contents.leaves import Node, walk
from ckptio._step.metadata import as_json


def show(
    contents: Contents, metrics: dict[str, float], depth: int | None, *, in_json: bool
) -> None:
    """Print the keys down to `depth`. A container at that depth shows the sum of its tensors."""
    nodes = list(walk(contents.tree))
    shown = [node for node in nodes if depth is None or len(node.path) <= depth]
    count, stored = _total(nodes)
    if in_json:
        summary = {"tensors": count, "nbytes": stored, "entries": list(map(_as_json, shown))}
        say(json.dumps(summary | {"metrics": as_json(metrics)} if metrics else summary))
        return
    hidden: dict[KeyPath, list[Node]] = {}
    for node in nodes:
        if depth is not None and len(node.path) > depth:
            hidden.setdefault(node.path[:depth], []).append(node)
    for node in shown:
        key = node.path[-1] if node.path else contents.name
        size = f"  {size_text(node.tensor.nbytes)}" if node.tensor else ""
        inside = _total(hidden.get(node.path, []))
        if inside[0]:
            size = f"  {_total_text(*inside)}"
        say(f"{'  ' * len(node.path)}{key}: {describe(node)}{size}")
    if metrics:
        say(f"metrics: {metrics_text(metrics)}")
    say(_total_text(count, stored))


def _total(nodes: list[Node]) -> tuple[int, int]:
    """Return the number of tensors, and the bytes of their storages."""
    storages = [node.tensor.storage for node in nodes if node.tensor]
    return len(storages), sum({each.identity: each.claim.nbytes for each in storages}.values())


def _total_text(count: int, nbytes: int) -> str:
    return f"{count:,} tensors, {size_text(nbytes)}"


def _as_json(node: Node) -> dict[str, Any]:
    entry: dict[str, Any] = {"path": [k if type(k) in (str, int) else repr(k) for k in node.path]}
    if node.tensor is None:
        return entry | {"type" if node.is_container else "value": node.text}
    dtype = str(node.tensor.dtype).removeprefix("torch.")
    return entry | {"dtype": dtype, "shape": node.tensor.shape, "nbytes": node.tensor.nbytes}
