"""Paths, URLs, open files and `map_location`: the drop-in surface."""

import gzip
import io
import mmap
import os
import pickle
import uuid
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

import ckptio
from ckptio._base import torch_compat
from testkit.archives import rezip
from testkit.compare import assert_identical

NAMES = ["a b.pt", "modèle ü.pt", "e[1].pt", "*?.pt", "http_model.pt", "a::b.pt", "12:30.pt"]


@pytest.mark.parametrize("name", [*NAMES, "$HOME;%20#.pt", "n" * 255, "new/folders/x.pt"])
def test_odd_names_are_just_paths(name, state, path, monkeypatch):
    monkeypatch.chdir(path.parent)
    ckptio.save(state, name)
    assert (path.parent / name).is_file()
    assert_identical(ckptio.load(name), state)
    assert isinstance(ckptio.get_filesystem(name), LocalFileSystem)


def test_home_bytes_and_file_urls_are_local_paths(state, path, monkeypatch):
    monkeypatch.setenv("HOME", str(path.parent))
    for spelling in "~/model.pt", Path("~/model.pt"), os.fsencode(path), f"file://{path}":
        ckptio.atomic_save(state, spelling)
        assert_identical(ckptio.load(path_or_url=spelling), state)
        path.unlink()


def test_an_fsspec_url_round_trips(state):
    url = f"memory://{uuid.uuid4()}/e[1].pt"
    ckptio.atomic_save(state, url)
    assert_identical(ckptio.load(url), state)
    with fsspec.filesystem("memory").open(url) as file:
        assert_identical(torch.load(file), state)
    assert ckptio.verify(url).unchecked == 0


def test_get_filesystem_passes_its_arguments_on(path):
    assert isinstance(ckptio.get_filesystem("memory://a/b"), MemoryFileSystem)
    assert ckptio.get_filesystem(path, auto_mkdir=True).auto_mkdir
    assert ckptio.get_filesystem("http://127.0.0.1/a", block_size=5).block_size == 5


def test_a_weak_torch_loads_no_legacy_file_over_http(web, state, monkeypatch):
    monkeypatch.setattr(torch_compat, "CHECKS_ITEM_TARGETS", False)
    torch.save(state, web.folder / "new.pt")
    torch.save(state, web.folder / "old.pt", _use_new_zipfile_serialization=False)
    assert_identical(ckptio.load(f"{web.url}/new.pt"), state)
    with pytest.raises(pickle.UnpicklingError, match=r"CVE-2026-24747.*Upgrade"):
        ckptio.load(f"{web.url}/old.pt")


@pytest.mark.parametrize("assignment", [b"K\x00K\x07s", b"(K\x00K\x07u"])
def test_a_pickle_that_assigns_into_a_tensor_is_refused_on_any_torch(assignment, path, monkeypatch):
    monkeypatch.setattr(torch_compat, "CHECKS_ITEM_TARGETS", False)
    torch.save(torch.zeros(3), path)
    rezip(
        path, lambda files: files.update({"data.pkl": files["data.pkl"][:-1] + assignment + b"."})
    )
    with pytest.raises(pickle.UnpicklingError, match="Can't set an item of a Tensor"):
        ckptio.load(path)


def test_a_python_that_lacks_linuxs_newer_constants_saves(state, path, monkeypatch):
    for module, name in (mmap, "MADV_HUGEPAGE"), (os, "O_PATH"), (os, "O_TMPFILE"):
        monkeypatch.delattr(module, name, raising=False)
    for _ in range(2):
        ckptio.save_async(state, path).result()
    assert_identical(torch.load(path), state)


def test_an_open_file_is_read_from_its_position_and_left_open(system, state, path):
    with path.open("wb") as file:
        file.write(b"prefix")
        ckptio.save(state, file)
        assert not file.closed
    with path.open("rb") as file:
        file.read(6)
        assert_identical(ckptio.load(file), state)
        assert not file.closed


def test_a_file_that_decodes_is_read_through_and_not_by_its_descriptor(state, path):
    with gzip.open(path, "wb") as file:
        ckptio.save(state, file)
    with gzip.open(path) as file:
        assert_identical(ckptio.load(file), state)


def test_a_raw_stream_that_cannot_seek_and_moves_a_few_bytes_at_a_time(state):
    class Trickle(io.RawIOBase):
        data = b""

        def write(self, data):
            self.data += bytes(data[:99])
            return len(data[:99])

        def read(self, size):
            piece, self.data = self.data[: min(size, 99)], self.data[min(size, 99) :]
            return piece

    ckptio.save(state, stream := Trickle())
    assert_identical(ckptio.load(stream), state)


@pytest.mark.parametrize(
    ("target", "error", "match"),
    [
        (io.StringIO(), TypeError, "text mode"),
        ({"a": 1}, TypeError, "got dict"),
        (None, TypeError, "got NoneType"),
        ("", ValueError, "empty"),
        (Path("s3://bucket/x.pt"), ValueError, "what pathlib makes of 's3://'"),
        ("nosuch://bucket/x.pt", ValueError, "nosuch"),
    ],
)
def test_a_bad_target_is_explained(target, error, match):
    with pytest.raises(error, match=match):
        ckptio.save(1, target)
    with pytest.raises(error, match=match):
        ckptio.load(target)


@pytest.fixture
def from_gpu(path):
    """A file that says its tensor was on the eighth GPU of a second bank."""

    def retag(records):
        records["data.pkl"] = records["data.pkl"].replace(b"\3\0\0\0cpu", b"\7\0\0\0cuda:15")

    torch.save(torch.arange(4.0), path)
    rezip(path, retag)
    return path


@pytest.mark.parametrize(
    "map_location",
    [
        "cpu",
        "meta",
        torch.device("cpu"),
        torch.device("meta"),
        {"cuda:15": "cpu"},
        {"cuda:15": "meta"},
        lambda storage, location: storage,
        lambda storage, location: storage.clone().fill_(len(location)),
    ],
)
def test_map_location_does_what_torchs_does(map_location, from_gpu):
    assert_identical(ckptio.load(from_gpu, map_location), torch.load(from_gpu, map_location))


@pytest.mark.parametrize("map_location", [None, {"cuda:0": "cpu"}, lambda storage, location: None])
def test_a_missing_device_is_not_mistaken_for_damage(map_location, from_gpu):
    with pytest.raises(RuntimeError, match="CUDA") as caught:
        ckptio.load(from_gpu, map_location)
    assert not isinstance(caught.value, ckptio.CorruptCheckpointError)


def test_a_bad_map_location_is_explained(path):
    with pytest.raises(TypeError, match="map_location must be"):
        ckptio.load(path, 0)


def test_a_default_device_changes_nothing(state, path):
    with torch.device("meta"):
        ckptio.save(state, path)
        loaded = ckptio.load(path)
    assert_identical(loaded, state)
