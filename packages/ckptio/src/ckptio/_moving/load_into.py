"""`load_into`."""

import types
import warnings
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from ckptio._base.errors import MismatchError, printable
from ckptio._base.memory import collector_paused
from ckptio._base.ranks import ALONE
from ckptio._base.trees import KeyPath
from ckptio._format.pickles.keys import children, key_paths
from ckptio._moving import sources
from ckptio._state.entries import Handler, State
from ckptio._state.handlers import resolve
from ckptio._state.plan import first_few
from ckptio._state.restoration import Restoration, nothing_fits
from ckptio._step.contents.choosing import weights_in
from ckptio._step.contents.files import Contents
from ckptio._step.contents.opening import open_contents
from ckptio._step.importing import Importer
from ckptio._step.views import wants_of
from ckptio._storage.locate import locate
from ckptio._storage.store import PathLike

_LONE = "target"


def load_into(
    target: Any,
    path: PathLike,
    *,
    key: Hashable | None = None,
    rename: Callable[[str], str | None] | None = None,
    strict: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Fill a live object from any checkpoint, in little memory and without running its code.

    It checks first, and changes nothing if the checkpoint is damaged or does not fit. Tensors may
    be on any device or mesh. Each rank reads only its own part, and waits for no other. A module
    on the meta device gets real memory.

    Args:
        target: A module, an optimizer or another object, or a state as the manager takes it.
        path: The path or URL of a torch or safetensors file, a Hugging Face folder, a folder of
            `torch.distributed.checkpoint`, or a step or a run's folder of ckptio's.
        key: The part of the checkpoint to read, such as `"state_dict"`; a tuple is a nested path.
            By default a module gets the checkpoint's only state dict.
        rename: Takes a saved tensor's name, and returns the live name, or None to leave it out.
        strict: If False, it loads the parts that fit and warns about the rest.
        storage_options: Arguments for a URL's fsspec file system.

    Raises:
        CorruptCheckpointError: The checkpoint is damaged.
        ValueError: It does not fit, or with `strict=False` nothing of it does, or a tensor would
            stay on the meta device.

    Examples:
        >>> save({"epoch": 3, "state_dict": torch.nn.Linear(4, 1).state_dict()}, "last.ckpt")
        >>> model = torch.nn.Linear(4, 1, device="meta")
        >>> load_into(model, "last.ckpt")
        >>> model.weight.device.type
        'cpu'
    """
    if not (rename is None or callable(rename)):
        raise TypeError(f"rename must be a function of a name, got {type(rename).__name__}.")
    is_lone = not isinstance(target, Mapping) or hasattr(type(target), "state_dict")
    state = resolve(types.MappingProxyType({_LONE: target}) if is_lone else target)
    checkpoint = sources.choose_sound(locate(path, storage_options, absolute=False))
    wants = wants_of(ALONE, state, list(state), ())
    with open_contents(checkpoint) as contents, collector_paused():
        root = () if key is None else key_paths([key])[0]
        if key is None and is_lone:
            root = _place_of(state[_LONE], contents)
        importer = Importer(contents, state, wants, rename or (lambda name: name))
        saved = importer.read(root, _LONE if is_lone else None)
        restoration = Restoration(
            state, saved, (), strict=strict, trusts_file=False, fills_meta=True
        )
        if restoration.is_empty:
            raise nothing_fits(restoration)
        if restoration.details:
            _require_all_filled(state, restoration)
        restoration.apply()
    for message in restoration.warnings:
        warnings.warn(message, stacklevel=2)


def _require_all_filled(state: State, restoration: Restoration) -> None:
    """Nothing tells how the model would initialize a tensor that the checkpoint can't fill."""
    tensors = dict(state.parameters())
    for each in state:
        if each.noun == "module":
            tensors |= dict(each.value.named_buffers(str(each.name)))
    filled = set(map(id, restoration.hollow))
    left = [name for name, each in tensors.items() if each.is_meta and id(each) not in filled]
    if left:
        message = (
            f"{restoration.file} has nothing that fits {first_few(left)}, which would stay on the "
            "meta device. Nothing was changed. Build that part on a real device, or pass only the "
            "part that the checkpoint fills."
        )
        raise MismatchError(printable(message))


def _place_of(handler: Handler, contents: Contents) -> KeyPath:
    """Find the object's part of the checkpoint, where only one can be meant."""
    if handler.noun == "module":
        return weights_in(contents, "Choose one with key=, or the top with key=().")
    return (handler.noun,) if handler.noun in children(contents.tree) else ()
