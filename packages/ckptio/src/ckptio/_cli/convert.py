"""Write a checkpoint, or parts of it, again as a torch file or as safetensors."""

import sys
from typing import Any

from ckptio._base import memory
from ckptio._base.memory import Capture, DeviceBytes
from ckptio._base.trees import KeyPath
from ckptio._cli.output import say
from ckptio._format import safetensors
from ckptio._format.pickles import inert
from ckptio._format.pickles.inert import StorageRef
from ckptio._format.pickles.keys import children, prune
from ckptio._io.save import ArchiveWriter
from ckptio._moving.export import Exporter, named_tensors
from ckptio._step.contents.files import Contents
from ckptio._storage.store import Store


def to_torch(contents: Contents, keys: list[KeyPath], target: Store) -> None:
    """Objects of unknown classes are carried over as they are, without being run."""
    numbers: dict[object, str] = {}
    blobs: list[memoryview | DeviceBytes] = []

    def renumber(ref: StorageRef) -> tuple[Any, ...]:
        tag, storage_class, _, location, numel, *view = ref.fields
        if any(view):
            raise ValueError(f"{contents.name} has storage views; load it and save it instead.")
        if ref.identity not in numbers:
            numbers[ref.identity] = str(len(blobs))
            blobs.append(memory.view_of(contents.read(ref), ref.claim.nbytes))
        return tag, storage_class, numbers[ref.identity], location, numel

    tree = _chosen(contents, keys)
    pickled = inert.put_together(tree, contents.protocol, renumber)
    ArchiveWriter(target, progress=None)(Capture(pickled, blobs))


def to_safetensors(contents: Contents, keys: list[KeyPath], target: Store) -> None:
    """A single chosen dict becomes the top level, so that the file is a state dict for a model."""
    tree = _chosen(contents, keys)
    try:
        tensors, left_out = named_tensors(tree, len(keys[0]) if len(keys) == 1 else 0)
        exporter = Exporter(contents, tensors)
    except ValueError as error:
        raise ValueError(f"{error} Use --keys.") from None
    exporter.to_file(target)
    say_left_out(left_out)


def say_left_out(names: list[str]) -> None:
    if names:
        shown = ", ".join(names[:10]) + (", ..." if len(names) > 10 else "")
        say(f"Left out {len(names)} values that are no tensors: {shown}", to=sys.stderr)


def _chosen(contents: Contents, keys: list[KeyPath]) -> Any:
    tree = prune(contents.tree, keys or [()], contents.name)
    for key, value in children(tree).items():
        if isinstance(value, inert.Call) and repr(value.function) == safetensors.NO_DTYPE:
            raise ValueError(
                f"{key} is of type {value.args[0]}, which this torch lacks. Use --keys."
            )
    return tree


def parse_key(text: str, tree: Any) -> KeyPath:
    """Read `optimizer/state/0` as a path in `tree`, whose keys may be numbers or hold slashes."""
    path: list[Any] = []
    steps = text.split("/")
    while steps:
        available = children(tree)
        by_text = {str(key): key for key in available}
        count = next((n for n in range(len(steps), 1, -1) if "/".join(steps[:n]) in by_text), 1)
        step = "/".join(steps[:count])
        steps = steps[count:]
        path.append(by_text.get(step, step))
        tree = available.get(path[-1])
    return tuple(path)
