"""`load`."""

import pickle
from collections.abc import Hashable, Iterable, Mapping
from typing import IO, Any

import torch

from ckptio._base import torch_compat
from ckptio._base.memory import collector_paused
from ckptio._base.trees import KeyPath
from ckptio._format import legacy, safetensors
from ckptio._format.formats import Format, identify
from ckptio._format.pickles.keys import key_paths, prune
from ckptio._format.pickles.storages import MapLocation, mapping_whole_file
from ckptio._format.pickles.unpickling import unpickle
from ckptio._format.zip.reader import open_archive
from ckptio._io.jobs import open_source
from ckptio._io.switches import is_restricted
from ckptio._storage.downloads import HttpStore
from ckptio._storage.local import LocalStore
from ckptio._storage.locate import locate_file
from ckptio._storage.network import ReplacedError, retrying
from ckptio._storage.progress import SILENT, Progress, ProgressOption
from ckptio._storage.source import Source
from ckptio._storage.store import CacheOption, Download, PathLike

_LOAD_BY_TORCH = {
    Format.ZIP: legacy.load_by_torch,
    Format.LEGACY: legacy.load,
    Format.LEGACY_TAR: legacy.load_tar,
}


def load(
    path_or_url: PathLike | IO[bytes],
    map_location: MapLocation = None,
    *,
    weights_only: bool | None = True,
    verify: bool | None = None,
    mmap: bool = False,
    keys: Iterable[Hashable] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: CacheOption = None,
    progress: ProgressOption = None,
) -> Any:
    """Read a file that `save` or `torch.save` wrote, or a safetensors file.

    Args:
        path_or_url: A path, an fsspec or http(s) URL, or an open binary file.
        map_location: Where tensors go, in any form that `torch.load` takes.
        weights_only: Rebuild only tensors, plain values and what `torch.serialization.safe_globals`
            allows. False lets the file run any code. None is torch's default.
        verify: Check each record's CRC while reading. By default it is on, unless `mmap` is.
        mmap: Map a local file, so that a tensor's bytes are read only when they are used.
        keys: Load only these parts, such as `["state_dict", ("optimizer", "state", 0)]`; a tuple is
            a nested path. No other tensor is read.
        storage_options: Arguments for a URL's fsspec file system.
        cache_dir: Where http(s) downloads are kept: under torch's hub folder, unless this is
            another folder or False.
        progress: As for `save`.

    Raises:
        CorruptCheckpointError: The file is damaged, or is not a checkpoint.
        pickle.UnpicklingError: The file needs a class that `weights_only` does not allow.
    """
    _check_map_location(map_location)
    restricted = is_restricted(weights_only)
    file = locate_file(path_or_url, storage_options, "read")
    paths = None if keys is None else key_paths(keys)
    if mmap and not isinstance(file, LocalStore):
        raise ValueError("mmap=True needs the path of a local file, not a URL or an open file.")

    def attempt() -> Any:
        with (
            Progress(progress, file) as counter,
            open_source(file, Download(cache_dir, counter, partly=bool(paths))) as source,
        ):
            if restricted and isinstance(file, HttpStore):
                _require_safe_reader(source)
            return load_source(
                source,
                map_location,
                weights_only=restricted,
                verify=verify,
                mmap=mmap,
                keys=paths,
                progress=counter,
            )

    return retrying(attempt, on=ReplacedError)


def load_source(
    source: Source,
    map_location: MapLocation,
    *,
    weights_only: bool = True,
    verify: bool | None = None,
    mmap: bool = False,
    keys: list[KeyPath] | None = None,
    progress: Progress = SILENT,
) -> Any:
    kind = identify(source)
    if kind is Format.SAFETENSORS:
        return safetensors.load(source, map_location, keys)
    if kind is not Format.ZIP or torch_compat.loads_no_data():
        obj = _LOAD_BY_TORCH[kind](source, map_location, weights_only=weights_only)
        return obj if keys is None else prune(obj, keys, source.name)
    checking = verify is None or verify
    with collector_paused(), open_archive(source, verify=checking, progress=progress) as reader:
        mapper = mapping_whole_file(reader) if mmap else None
        obj = unpickle(
            reader, map_location, weights_only=weights_only, keys=keys, map_record=mapper
        )
        if verify if mmap else checking:
            reader.check_expected()
        return obj


def _check_map_location(map_location: object) -> None:
    if not (isinstance(map_location, str | torch.device | dict | None) or callable(map_location)):
        raise TypeError(
            "map_location must be a device, its name such as 'cuda:0', a dict of such names or a "
            f"function, got {map_location!r}."
        )


def _require_safe_reader(source: Source) -> None:
    """The oldest formats are read by torch itself, so ckptio can't guard its unpickler there."""
    if not torch_compat.CHECKS_ITEM_TARGETS and identify(source) in (
        Format.LEGACY,
        Format.LEGACY_TAR,
    ):
        raise pickle.UnpicklingError(
            f"{source.name} is in torch's format from before 1.6, in which a crafted file can get "
            f"past weights_only=True of torch {torch.__version__} (CVE-2026-24747). Upgrade to "
            "torch 2.10 or later, or download the file if you trust it."
        )
