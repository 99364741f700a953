"""Feed any bytes to ckptio's parsers.

A target raises unless they load, are clearly refused, or hold a pickle that fails in torch too.
"""

import contextlib
import io
import json
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import ckptio
from ckptio._cli import inspect
from ckptio._format.pickles.keys import UnknownKeyError
from ckptio._step.contents.files import contents_of
from ckptio._storage.source import FileSource


class Target(NamedTuple):
    """A function that makes a file of any bytes, and valid inputs to start from."""

    as_file: Callable[[bytes], bytes]
    seeds: list[bytes]

    def __call__(self, data: bytes) -> None:
        file = self.as_file(data)
        for read in ckptio.verify, ckptio.load, _load_a_part, _inspect:
            # A pickle may validly ask for more memory than there is.
            allowed = ckptio.CorruptCheckpointError, UnknownKeyError, MemoryError
            with contextlib.suppress(*allowed), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                try:
                    read(io.BytesIO(file))
                except Exception as error:
                    is_refusal = "weights_only=True" in str(error)
                    unpickles = read in (ckptio.load, _load_a_part)
                    if not (is_refusal or (unpickles and _torch_fails_on(file))):
                        raise


def targets() -> dict[str, Target]:
    records = _records(_saved())
    header = {"w": {"dtype": "F32", "shape": [2, 2]}}
    header["w"]["data_offsets"] = [0, 16]

    def with_pickle(data: bytes) -> bytes:
        return _zipped(records | {"data.pkl": data}, zipfile.ZIP_STORED)

    def with_header(data: bytes) -> bytes:
        return len(data).to_bytes(8, "little") + data + bytes(16)

    pickles = [_records(_saved(pickle_protocol=n))["data.pkl"] for n in (1, 2, 4)]
    return {
        "zip": Target(bytes, [_saved(), _zipped(records, zipfile.ZIP_DEFLATED)]),
        "pickle": Target(with_pickle, pickles),
        "legacy": Target(bytes, [_saved(_use_new_zipfile_serialization=False)]),
        "safetensors": Target(with_header, [json.dumps(header).encode()]),
    }


def _torch_fails_on(file: bytes) -> bool:
    try:
        torch.load(io.BytesIO(file), weights_only=True)
    except Exception:
        return True
    return False


def _load_a_part(file: io.BytesIO) -> object:
    return ckptio.load(file, keys=["w"])


def _inspect(file: io.BytesIO) -> None:
    with (
        contents_of(FileSource(file, "file")) as contents,
        contextlib.redirect_stdout(io.StringIO()),
    ):
        for in_json in False, True:
            inspect.show(contents, {}, None, in_json=in_json)


def _saved(**options: Any) -> bytes:
    base = torch.arange(6.0)
    newer = torch.uint16 if options.get("_use_new_zipfile_serialization", True) else torch.int8
    state = {
        "w": OrderedDict(a=base.view(2, 3), b=torch.nn.Parameter(base[1:])),
        "rest": [torch.ones(2, dtype=newer), {1.5}, b"\xff", torch.Size([2]), None],
    }
    file = io.BytesIO()
    torch.save(state, file, **options)
    return file.getvalue()


def _records(data: bytes) -> dict[str, bytes]:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def _zipped(records: dict[str, bytes], method: int) -> bytes:
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in records.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data, method)
    return file.getvalue()
