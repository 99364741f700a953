"""Files as people have them either load, or are named for what they are."""

import argparse
import gzip
import io
import pickle
import sys
import tarfile
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

import ckptio
from ckptio import CorruptCheckpointError
from testkit.archives import rezip
from testkit.compare import assert_identical
from testkit.zoo import ZOO


def save_legacy(obj, file, **options):
    torch.save(obj, file, _use_new_zipfile_serialization=False, **options)


def test_the_format_before_1_6_loads(device, path):
    kinds = "views", "tied weights", "torch.int64", "sparse coo", "empty"
    state = {kind: ZOO[kind](device) for kind in kinds}
    save_legacy(state, path)
    assert_identical(ckptio.load(path), state)
    assert ckptio.verify(path) == ckptio.Verification(records=7, unchecked=7)


@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("save", [save_legacy, torch.save])
def test_a_whole_module_loads_in_any_pickle_protocol(save, protocol, path):
    state = {"storage": torch.nn.Linear(2, 2)}
    save(state, path, pickle_protocol=protocol)
    assert_identical(ckptio.load(path, weights_only=False), state)
    assert ckptio.verify(path).records >= 2


def test_the_first_tar_format_loads_when_trusted(path):
    members = {"storages": [0, []], "tensors": [0], "pickle": [{"epoch": 3}]}
    with tarfile.open(path, "w") as archive:
        for name, values in members.items():
            data, info = b"".join(map(pickle.dumps, values)), tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    assert ckptio.load(path, weights_only=False) == {"epoch": 3}
    with pytest.raises(pickle.UnpicklingError, match=r"tar archive.*weights_only=False"):
        ckptio.load(path)


@pytest.mark.parametrize("folder", ["model/", "", "a/b é/"])
def test_a_rezipped_checkpoint_loads(folder, system, state, path):
    state |= {"large": ZOO["large"]("cpu")[:500_000].clone(), "zeros": torch.zeros(3_000_000)}
    torch.save(state, path)
    rezip(path, folder=folder, method=zipfile.ZIP_DEFLATED)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(f"{folder}data/", "")
        archive.writestr(f"__MACOSX/{folder}._data.pkl", "Finder")
        archive.comment = b"A comment"
    assert_identical(ckptio.load(path), state)
    assert ckptio.verify(path).unchecked == 0


def test_a_safetensors_file_loads_whatever_its_name(path):
    tensors = {"a": torch.arange(6.0).view(2, 3), "b": torch.ones(0), "c": torch.tensor(2)}
    safetensors.torch.save_file(tensors, path)
    loaded = ckptio.load(path)
    assert_identical(dict(sorted(ckptio.load(io.BytesIO(path.read_bytes())).items())), tensors)
    assert ckptio.load(path, {"cpu": "meta"})["a"].is_meta
    assert ckptio.verify(path) == ckptio.Verification(records=3, unchecked=3)
    path.write_bytes(path.read_bytes()[:-1])
    assert_identical(dict(sorted(loaded.items())), tensors)
    with pytest.raises(CorruptCheckpointError, match="cut-off or broken safetensors"):
        ckptio.load(path)


def test_safetensors_without_the_extra_names_it(path, monkeypatch):
    safetensors.torch.save_file({"a": torch.ones(1)}, path)
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(ImportError, match="`safetensors` extra"):
        ckptio.load(path)


def written_by(write):
    write(buffer := io.BytesIO())
    return buffer.getvalue()


def zipped(data, name="model.pt", method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        archive.writestr(name, data)
    return buffer.getvalue()


CHECKPOINT = written_by(lambda file: torch.save(torch.ones(500), file))
LFS = "version https://git-lfs.github.com/spec/v1\r\noid sha256:4d7a\r\nsize 12345\r\n"
HTML = "\n  <!DOCTYPE html><html><title>404</title></html>"
IMPOSTORS = [
    ("is empty", b""),
    ("cut off", CHECKPOINT[:1000]),
    ("git-LFS pointer.*git lfs pull", LFS.encode()),
    ("git-LFS pointer", LFS.encode("utf-8-sig")),
    ("git-LFS pointer", LFS.encode("utf-16")),
    ("HTML page", HTML.encode()),
    ("HTML page", HTML.encode("utf-16")),
    ("HTML page", b"<HTML><BODY>Forbidden"),
    ("XML document", b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>'),
    ("JSON text", b'{"error": "Invalid username or password."}'),
    ("gzip file", gzip.compress(CHECKPOINT)),
    ("holds model.pt.*unzip it first", zipped(CHECKPOINT)),
    ("zip method 12", zipped(b".", "a/data.pkl", zipfile.ZIP_BZIP2)),
    ("NumPy array", written_by(lambda file: np.save(file, np.ones(2)))),
    ("plain pickle", pickle.dumps({"a": 1})),
    ("starts with zeros", bytes(5000)),
    ("begins with b'Entry not found'", b"Entry not found"),
]


@pytest.mark.parametrize(("match", "data"), IMPOSTORS, ids=[match for match, _ in IMPOSTORS])
@pytest.mark.parametrize("read", [ckptio.load, ckptio.verify])
def test_what_is_no_checkpoint_is_named(read, match, data, path):
    path.write_bytes(data)
    with pytest.raises(CorruptCheckpointError, match=rf"model\.pt .*{match}"):
        read(path)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_named(path):
    torch.jit.script(torch.nn.Linear(1, 1)).save(str(path))
    with pytest.raises(CorruptCheckpointError, match=r"TorchScript.*torch\.jit\.load"):
        ckptio.load(path)


def test_a_folder_and_a_missing_file_raise_the_usual_errors(path):
    with pytest.raises(IsADirectoryError, match="folder"):
        ckptio.load(path.parent)
    for folder in path.parent, f"{path.parent}/new/":
        with pytest.raises(IsADirectoryError, match="folder"):
            ckptio.save(1, folder)
    with pytest.raises(FileNotFoundError, match=r"model\.pt"):
        ckptio.load(path)


@pytest.mark.parametrize("save", [ckptio.save, save_legacy])
def test_a_blocked_class_is_named_with_both_ways_out(save, path):
    state = {"args": argparse.Namespace(lr=0.1)}
    save(state, path)
    ways = r"model\.pt needs argparse\.Namespace.*safe_globals\(\[argparse\.Namespace.*_only=False"
    for options in {}, {"weights_only": None}:
        with pytest.raises(pickle.UnpicklingError, match=ways):
            ckptio.load(path, **options)
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert ckptio.load(path) == state
    assert ckptio.load(path, weights_only=False) == state


class MakesFolder:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        import os

        return os.mkdir, (str(self.folder),)


@pytest.mark.parametrize("save", [ckptio.save, save_legacy])
def test_a_file_runs_no_code_unless_it_is_trusted(save, path, monkeypatch):
    save(MakesFolder(marker := path.with_name("ran")), path)
    ckptio.verify(path)
    with pytest.raises(pickle.UnpicklingError, match="mkdir, which weights_only=True never allows"):
        ckptio.load(path)
    with monkeypatch.context() as patch:
        patch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")
        with pytest.raises(pickle.UnpicklingError):
            ckptio.load(path, weights_only=False)
    assert not marker.exists()
    ckptio.load(path, weights_only=False)
    assert marker.exists()


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_a_newer_pickle_protocol_is_refused_with_the_way_out(path):
    torch.save({"a": 1}, path, pickle_protocol=4)
    with pytest.raises(pickle.UnpicklingError, match=r"Unsupported operand.*weights_only=False"):
        ckptio.load(path)
