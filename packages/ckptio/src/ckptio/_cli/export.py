"""`ckptio export`: write a model's weights into a folder for `from_pretrained`."""

import re
import sys

import torch

from ckptio._cli.convert import parse_key, say_left_out
from ckptio._cli.output import say
from ckptio._moving import sources
from ckptio._moving.export import Exporter, named_tensors
from ckptio._step.contents.choosing import part_of, weights_in
from ckptio._step.contents.opening import open_contents
from ckptio._storage.store import Store

_SIZE = re.compile(
    r"\s*([0-9]*\.?[0-9]+(?:e\+?[0-9]{1,2})?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE
)
_DTYPES = {
    torch.bfloat16: ("bfloat16", "bf16"),
    torch.float16: ("float16", "fp16", "f16", "half"),
    torch.float32: ("float32", "fp32", "f32", "float"),
    torch.float64: ("float64", "fp64", "f64", "double"),
}


def export(
    source: Store, folder: Store, step: int | None, key: str | None, dtype: str | None, size: str
) -> None:
    cast = None if dtype is None else parse_dtype(dtype)
    limit = parse_size(size)
    if folder.kind() == "file":
        raise NotADirectoryError(f"{folder} is a file. Name a folder, or use ckptio convert.")
    checkpoint = sources.choose_sound(source, step)
    is_beside = checkpoint.store.parent().identity() == folder.identity()
    if is_beside and ".safetensors" in str(checkpoint.store):
        raise ValueError(
            f"The export would replace its own source. Name another folder than {folder}."
        )
    with open_contents(checkpoint) as contents:
        if key is None:
            root = weights_in(contents, "Choose one with --key.")
        else:
            root = parse_key(key, contents.tree) if key else ()
        part = part_of(contents, root)
        if isinstance(part, dict) and key is None:  # Other objects may stand beside the tensors.
            part = {name: each for name, each in part.items() if not isinstance(each, dict)}
        tensors, left_out = named_tensors(part)
        if not tensors:
            raise ValueError(f"{contents.name} has no tensors at {key!r}.")
        files = Exporter(contents, tensors, cast).to_folder(folder, limit)
    say_left_out(left_out)
    count = "1 file" if len(files) == 1 else f"{len(files)} files"
    say(f"Wrote {len(tensors):,} tensors of {contents.name} to {count} in {folder}.")
    if not folder.child("config.json").kind():
        say("from_pretrained also needs the model's config.json there.", to=sys.stderr)


def parse_size(text: str) -> int:
    """Read "5GB", "500 MiB", "1.5g" or a number of bytes."""
    match = _SIZE.fullmatch(text)
    if match:
        power = " kmgt".index((match[2] or " ").lower())
        size = int(float(match[1]) * (1024 if match[3] else 1000) ** power)
        if size > 0:
            return size
    raise ValueError(f"--max-shard-size takes a size such as 5GB or 500MiB, got {text!r}.")


def parse_dtype(text: str) -> torch.dtype:
    name = text.strip().lower().removeprefix("torch.")
    for dtype, names in _DTYPES.items():
        if name in names:
            return dtype
    choices = ", ".join(names[0] for names in _DTYPES.values())
    raise ValueError(f"--dtype takes one of {choices}, got {text!r}.")
