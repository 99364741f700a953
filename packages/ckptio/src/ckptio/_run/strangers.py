"""Notice another tool's checkpoints in a folder where a new run is about to start."""

import re

from ckptio._base.errors import printable
from ckptio._run.folder import RunFolder

_SUFFIX = re.compile(r"\.(pt|pth|pth\.tar|ckpt|bin|safetensors)$")
_COUNTED = r"(checkpoint|ckpt|chkpt|snapshot|(global_?)?step|epoch|iter|iteration)[-_= ]?[0-9]+"
# A number alone says little: a folder may hold resnet50.pth, vocab_32000.pt or a model's shards.
_FILE = re.compile(
    rf"(^|[\W_])({_COUNTED}|last|latest)($|[\W_])|^((model|state|weights)[-_]?)?[0-9]+$", re.I
)
_FOLDER = re.compile(rf"{_COUNTED}|last|latest", re.I)


def require_no_strangers(folder: RunFolder) -> None:
    store = folder.store
    names = [
        name
        for name in store.list_names()
        if _is_checkpoint(name) and not folder.naming.is_own(name)
    ]
    if names:
        names.sort(key=lambda name: [int(each) for each in re.findall("[0-9]+", name)] or [1 << 64])
        newest = str(store.child(names[-1]))
        raise FileExistsError(
            printable(
                f"{store} has no step of ckptio's, but it has {names[-5:]}, so the run would start "
                "from scratch beside them. Give the manager a new folder. To go on from one, add: "
                f"if manager.restore(state) is None: ckptio.load_into(state, {newest!r})"
            )
        )


def _is_checkpoint(name: str) -> bool:
    stem = _SUFFIX.sub("", name)
    return bool(_FOLDER.fullmatch(name) if stem == name else _FILE.search(stem))
