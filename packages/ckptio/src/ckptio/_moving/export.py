"""Write a checkpoint's tensors as safetensors, a few rows at a time."""

import itertools
import json
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch

from ckptio._base import memory
from ckptio._base.errors import CorruptCheckpointError, printable
from ckptio._base.torch_compat import WRAPPER_ATTRIBUTES
from ckptio._base.trees import KeyPath
from ckptio._format import safetensors
from ckptio._step.chunks import Chunk
from ckptio._step.contents.files import Contents
from ckptio._step.contents.leaves import Dense, Node, walk
from ckptio._step.contents.weight_index import SINGLE_FILE, SUFFIX, WeightIndex
from ckptio._storage.progress import Progress
from ckptio._storage.store import Store, Write

_SHARD = re.compile(r"model(-[0-9]{5}-of-[0-9]{5}(-[0-9]+)?)?\.safetensors")
# Sparse, quantized, nested and meta tensors, those of wrapper subclasses such as DTensor, and those
# of a dtype that this torch lacks.
_SPECIAL = "<torch._utils._rebuild", "<torch._tensor._rebuild", f"<{safetensors.NO_DTYPE}"
_DDP = "module"
_SLAB_BYTES = 16 << 20


def named_tensors(tree: Any, skipped: int = 0) -> tuple[dict[str, Dense], list[str]]:
    """Name the tensors by their keys after the first `skipped`. Also list the other values."""
    nodes = [node for node in walk(tree) if not node.is_container or node.text.startswith(_SPECIAL)]
    unprefixed = {node.path[:-1] for node in nodes if _lacks_ddps_prefix(node)}
    tensors: dict[str, Dense] = {}
    for node in nodes:
        if node.text.startswith(_SPECIAL):
            raise ValueError(
                printable(f"{node.name} is no dense tensor that safetensors can hold.")
            )
        if node.tensor:
            name = _name(node.path[skipped:] or node.path, node.path[:-1] not in unprefixed)
            if tensors.setdefault(name, node.tensor) is not node.tensor:
                raise ValueError(printable(f"{node.name} has the same name as another, {name}."))
    return tensors, [node.name for node in nodes if not node.tensor]


class Exporter:
    """`dtype` is the one for the floating-point tensors, if they are to be cast."""

    def __init__(
        self, contents: Contents, tensors: Mapping[str, Dense], dtype: torch.dtype | None = None
    ) -> None:
        self._contents = contents
        self._tensors = tensors
        self._forms = {
            name: safetensors.Form(
                dtype if dtype and each.dtype.is_floating_point else each.dtype, each.shape
            )
            for name, each in tensors.items()
        }
        safetensors.header_for(self._forms, None)  # It refuses a dtype before anything is written.
        self._size = sum(each.nbytes for each in self._forms.values())

    def to_file(self, file: Store) -> None:
        with Progress(None, file) as progress:
            progress.begin(self._size)
            self._write(file, self._tensors, progress)

    def to_folder(self, folder: Store, max_shard_bytes: int) -> list[str]:
        """Return the shards' names. Until the end, a reader finds the old weights or none."""
        index = folder.child(SINGLE_FILE + SUFFIX)
        groups = list(self._groups(max_shard_bytes))
        shards = dict(zip(_shard_names(len(groups), _listed_in(index)), groups, strict=True))
        written = []
        try:
            with Progress(None, folder) as progress:
                progress.begin(self._size)
                for name, group in shards.items():
                    self._write(folder.child(name), group, progress)
                    written.append(name)
        except BaseException:
            for name in written:
                folder.child(name).remove()
            raise
        weight_map = {key: name for name, group in shards.items() for key in group}
        fields = {"metadata": {"total_size": self._size}, "weight_map": weight_map}
        text = json.dumps(fields, indent=2).encode() + b"\n"
        index.put(len(text), lambda write: write([text]))
        for name in filter(_SHARD.fullmatch, sorted(folder.list_names(), key=len)):
            if name not in shards:  # The single file goes first, as it hides the index.
                folder.child(name).remove()
        return list(shards)

    def _groups(self, limit: int) -> Iterator[list[str]]:
        group: list[str] = []
        size = 0
        for name, form in self._forms.items():
            if group and size + form.nbytes > limit:
                yield group
                group = []
                size = 0
            group.append(name)
            size += form.nbytes
        yield group

    def _write(self, file: Store, names: Iterable[str], progress: Progress) -> None:
        forms = {name: self._forms[name] for name in names}
        header, in_order = safetensors.header_for(forms, {"format": "pt"})
        size = sum(each.nbytes for each in forms.values())

        def produce(write: Write) -> None:
            write([header])
            buffer = torch.empty(0, dtype=torch.uint8, device="cpu")
            for name in in_order:
                for corner, (dtype, shape) in _slabs(forms[name]):
                    nbytes = math.prod(shape) * dtype.itemsize
                    if len(buffer) < nbytes:
                        buffer = buffer.new_empty(max(nbytes, _SLAB_BYTES))
                    target = buffer[:nbytes].view(dtype).view(shape)
                    self._contents.fill(self._tensors[name], Chunk(corner, target))
                    write([memory.view_of(buffer.untyped_storage(), nbytes)])

        file.put(len(header) + size, produce, progress)


def _slabs(form: safetensors.Form) -> Iterator[tuple[tuple[int, ...], safetensors.Form]]:
    """Cut a tensor between its rows. Yield where each part starts, and its form."""
    if not form.shape:
        yield (), form
    elif form.nbytes:
        rows, *rest = form.shape
        step = max(1, _SLAB_BYTES * rows // form.nbytes)
        for start in range(0, rows, step):
            shape = min(step, rows - start), *rest
            yield (start, *[0] * len(rest)), form._replace(shape=shape)


def _lacks_ddps_prefix(node: Node) -> bool:
    """A model may have a part that is called `module`, but then it has others beside it."""
    if not (node.path and node.tensor and node.tensor.shape):
        return False
    return _without_wrappers(node.path[-1])[0] != _DDP


def _name(path: KeyPath, has_ddps_prefix: bool) -> str:
    if not path:
        return "tensor"
    parts = _without_wrappers(path[-1])
    if has_ddps_prefix and parts[0] == _DDP and parts[1:]:
        del parts[0]
    return ".".join([*map(str, path[:-1]), *parts])


def _without_wrappers(key: object) -> list[str]:
    *modules, name = str(key).split(".")
    return [*(each for each in modules if each == _DDP or each not in WRAPPER_ATTRIBUTES), name]


def _listed_in(index: Store) -> set[str]:
    try:
        return set(WeightIndex(index).files().values())
    except (FileNotFoundError, CorruptCheckpointError):
        return set()


def _shard_names(count: int, in_use: Collection[str]) -> list[str]:
    """Several files can't be replaced in one step, so they never take the names of the old ones."""
    if count == 1:
        return [SINGLE_FILE]
    stems = [f"model-{number:05d}-of-{count:05d}" for number in range(1, count + 1)]
    suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    choices = ([f"{stem}{suffix}.safetensors" for stem in stems] for suffix in suffixes)
    return next(names for names in choices if not any(each in in_use for each in names))
