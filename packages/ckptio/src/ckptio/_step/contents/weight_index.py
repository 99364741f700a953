"""Weights as Hugging Face's libraries store them: one file, or several that an index lists."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ckptio._base.errors import damaged
from ckptio._format.pickles.keys import children
from ckptio._io.verify import Verification, total, verify_file
from ckptio._step.contents.files import Contents, contents_of
from ckptio._step.contents.ranges import Storages, reading_pool
from ckptio._step.manifest import inside
from ckptio._storage.source import Source
from ckptio._storage.store import Store

SUFFIX = ".index.json"
SINGLE_FILE = "model.safetensors"
_STEMS = [
    SINGLE_FILE,
    "pytorch_model.bin",
    "diffusion_pytorch_model.safetensors",
    "adapter_model.safetensors",
]
# In the order in which `from_pretrained` looks for them.
NAMES = [name for stem in _STEMS for name in (stem, stem + SUFFIX)]
_MAX_INDEX_BYTES = 100_000_000


@dataclass
class WeightIndex:
    """`store` is the index, such as `model.safetensors.index.json`."""

    store: Store

    def files(self) -> dict[str, str]:
        """Return the file of each tensor."""
        with self.store.open() as source:
            try:
                if source.size > _MAX_INDEX_BYTES:
                    raise ValueError("it has over 100 MB")
                weight_map = json.loads(source.read(0, source.size))["weight_map"]
                return {name: inside(file) for name, file in weight_map.items()}
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
                fact = f"it is not JSON with a valid weight_map ({error})"
                raise damaged(source.name, fact) from error

    def verify(self) -> Verification:
        """Check the files that it lists, and that they have its tensors."""
        with self.open_contents():
            files = map(self.store.parent().child, set(self.files().values()))
            return total(map(verify_file, files))

    @contextlib.contextmanager
    def open_contents(self) -> Iterator[Contents]:
        files = self.files()
        storages: dict[str, Storages] = {}
        shards = {}
        with contextlib.ExitStack() as stack:
            pool = stack.enter_context(reading_pool())
            for file in dict.fromkeys(files.values()):
                shards[file] = stack.enter_context(contents_of(self._open(file, stack), pool=pool))
                storages |= shards[file].storages
            tree = {name: self._node(shards[file], name) for name, file in files.items()}
            yield Contents(str(self.store.parent()), tree, storages)

    def _open(self, file: str, stack: contextlib.ExitStack) -> Source:
        try:
            return stack.enter_context(self.store.parent().child(file).open())
        except (FileNotFoundError, IsADirectoryError):
            raise damaged(str(self.store), f"its shard {file} is missing") from None

    def _node(self, shard: Contents, name: str) -> Any:
        if name not in children(shard.tree):
            raise damaged(shard.name, f"it lacks {name}, which {self.store} lists in it")
        return shard.tree[name]
