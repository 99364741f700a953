"""Every writable store keeps the same contract."""

import time
import uuid

import fsspec
import pytest

from ckptio._storage.locate import locate
from ckptio._storage.network import ReplacedError

KINDS = ["local", "memory", "s3", "simplecache::s3", "az", "gs"]


def new_folder(kind, request):
    if kind == "local":
        return locate(request.getfixturevalue("tmp_path") / str(uuid.uuid4()))
    if kind == "memory":
        return locate(f"memory://{uuid.uuid4()}/run")
    bucket = request.getfixturevalue(kind[-2:]).new_bucket()
    return locate(f"{kind[:-2]}{bucket}/run")


@pytest.fixture(params=KINDS)
def folder(request):
    return new_folder(request.param, request)


def put(file, data):
    file.put(len(data), lambda write: write([data[:1], memoryview(data)[1:]]))


def read_with_fsspec(file):
    filesystem, path = fsspec.core.url_to_fs(file.address.rpartition("::")[2])
    filesystem.invalidate_cache()
    return filesystem.cat_file(path)


def test_a_file_is_put_listed_opened_renamed_and_removed(folder):
    file, renamed = folder.child("e[1].pt"), folder.child("e[2].pt")
    assert (folder.list_names(), file.kind()) == ([], None)
    put(file, b"first")
    put(file, b"second")
    assert (folder.list_names(), folder.kind(), file.kind()) == (["e[1].pt"], "directory", "file")
    with file.open() as source:
        assert (source.size, source.read(2, 3)) == (6, b"con")
    file.rename(renamed)
    assert (folder.list_names(), read_with_fsspec(renamed)) == (["e[2].pt"], b"second")
    for _ in range(2):
        renamed.remove()
    assert folder.list_names() == []
    with pytest.raises(FileNotFoundError), renamed.open():
        pass


def test_a_listing_describes_files_as_stat_does_and_a_new_version_differs(folder):
    for file in folder.child("a1"), folder.child("a2").child("inner"), folder.child("b"):
        put(file, b"first")
    listed = folder.list_files("a")
    assert {name: each.size for name, each in listed.items()} == {"a1": 5, "a2/inner": 5}
    assert listed["a1"].modified == pytest.approx(time.time(), abs=60)
    assert listed["a1"].version == folder.child("a2").parent().child("a1").stat().version
    put(folder.child("a1"), b"other")
    assert listed["a1"].version != folder.list_files("a")["a1"].version
    with pytest.raises(FileNotFoundError):
        folder.child("c").stat()


def test_a_folder_is_renamed_with_its_files(folder):
    for name in ".metadata", "shard":
        put(folder.child("old").child(name), name.encode())
    folder.child("old").rename(new := folder.child("new"))
    assert folder.child("old").list_names() == []
    assert {n: read_with_fsspec(new.child(n)) for n in new.list_names()} == {
        ".metadata": b".metadata",
        "shard": b"shard",
    }


@pytest.mark.parametrize("kind", KINDS[:3])
def test_a_file_is_copied_to_any_store(kind, folder, request):
    put(file := folder.child("a"), data := bytes(range(256)) * 40_000)
    file.copy(target := new_folder(kind, request).child("b"))
    assert read_with_fsspec(target) == read_with_fsspec(file) == data


def test_a_file_is_copied_from_http(web, folder):
    (web.folder / "a").write_bytes(b"served")
    locate(web.url).child("a").copy(target := folder.child("b"))
    assert read_with_fsspec(target) == b"served"


def test_a_file_that_is_replaced_during_a_copy_leaves_the_target_alone(folder, request):
    put(file := new_folder("memory", request).child("a"), b"first")
    put(target := folder.child("b"), b"old")

    class ReplacesTheSource:
        def put(self, size, produce):
            target.put(size, lambda write: produce(lambda p: (write(p), put(file, b"longer now"))))

    with pytest.raises(ReplacedError):
        file.copy(ReplacesTheSource())
    assert (folder.list_names(), read_with_fsspec(target)) == (["b"], b"old")
