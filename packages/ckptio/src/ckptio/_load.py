"""`load`."""

import os
import warnings
from collections.abc import Mapping
from typing import IO, Any

import torch

from ckptio import _legacy, _safetensors
from ckptio._formats import Format, identify
from ckptio._gc import collector_paused
from ckptio._location import PathLike, Url, is_path, locate
from ckptio._reader import open_archive
from ckptio._source import Source, open_source
from ckptio._storages import MapLocation
from ckptio._unpickling import unpickle


def load(
    path_or_url: PathLike | IO[bytes],
    map_location: MapLocation = None,
    *,
    weights_only: bool | None = True,
    verify: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Any:
    """Read a file that `save` or `torch.save` wrote, or a safetensors file.

    Args:
        path_or_url: A path, an fsspec or http(s) URL, or an open binary file.
        map_location: Where tensors go, in any form that `torch.load` takes.
        weights_only: Rebuild only tensors, plain values and what `torch.serialization.safe_globals`
            allows. False lets the file run any code. None is torch's default.
        verify: Check every record's CRC while reading, unless this is False.
        storage_options: Arguments for a URL's fsspec file system.

    Raises:
        CorruptCheckpointError: The file is damaged, or is no checkpoint.
        pickle.UnpicklingError: The file needs a class that `weights_only` does not allow.
    """
    if not (map_location is None or isinstance(map_location, (str, torch.device, dict))):
        _require_callable(map_location)
    restricted = is_restricted(weights_only)
    if restricted and is_path(path_or_url):
        _warn_of_weak_unpickler(locate(path_or_url))
    with open_source(path_or_url, storage_options) as source:
        match identify(source):
            case Format.ZIP:
                checked = verify is None or verify
                return _load_archive(source, map_location, weights_only=restricted, verify=checked)
            case Format.LEGACY:
                return _legacy.load(source, map_location, weights_only=restricted)
            case Format.LEGACY_TAR:
                return _legacy.load_tar(source, map_location, weights_only=restricted)
            case Format.SAFETENSORS:
                return _safetensors.load(source, map_location)


def _load_archive(
    source: Source, map_location: MapLocation, *, weights_only: bool, verify: bool
) -> Any:
    with collector_paused(), open_archive(source, verify=verify) as reader:
        obj = unpickle(reader, map_location, weights_only=weights_only)
        if verify:
            reader.check_unread()
        return obj


def _require_callable(map_location: object) -> None:
    if not callable(map_location):
        raise TypeError(
            "map_location must be a device, its name such as 'cuda:0', a dict of such names or a "
            f"function, got {map_location!r}."
        )


def is_restricted(weights_only: bool | None) -> bool:
    """Decide as `torch.load` does, with the two switches that it reads from the environment."""

    def is_set(name: str) -> bool:
        return os.environ.get(name, "").lower() in ("1", "y", "yes", "true")

    if is_set("TORCH_FORCE_WEIGHTS_ONLY_LOAD"):
        return True
    if weights_only is None:
        return not is_set("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD")
    return weights_only


def _warn_of_weak_unpickler(location: str | Url) -> None:
    version = tuple(int(part) for part in torch.__version__.split(".")[:2])
    if isinstance(location, Url) and location.is_http and version < (2, 10):
        warnings.warn(
            f"Loading {location} with torch {torch.__version__}, where a crafted file can get past "
            "weights_only=True (CVE-2026-24747). Upgrade to torch 2.10 or later, or load only "
            "files that you trust.",
            stacklevel=3,
        )
