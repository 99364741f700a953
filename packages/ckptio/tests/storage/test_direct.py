"""Direct I/O gives the same bytes, spares the page cache, and gives way where it is refused."""

import errno
import fcntl
import io
import os
import sys

import pytest
import torch

import ckptio
from ckptio._base import buffers, linux
from ckptio._format.zip import batches
from ckptio._storage import direct
from testkit.archives import damage_record
from testkit.compare import assert_identical
from testkit.zoo import random_bits

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has this path")


def tensors(*sizes, device="cpu"):
    return [random_bits(torch.uint8, size, seed=size).to(device) for size in sizes]


def sequential_bytes(state):
    ckptio.save(state, file := io.BytesIO())
    return file.getvalue()


def cached_share(path):
    with path.open("rb") as file:
        return linux.Mapping(size := path.stat().st_size, file.fileno()).cached_share(0, size)


def is_direct(fd):
    return bool(fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT)


@pytest.fixture
def large(small_blocks, monkeypatch):
    monkeypatch.setattr(direct, "BLOCK_BYTES", 4 << 20)
    return tensors(30_000_001, 5, 9_000_000)


def save_in_background(state, path):
    ckptio.save_async(state, path).result()


@pytest.mark.parametrize("save", [ckptio.save, save_in_background])
def test_every_length_gives_the_sequential_paths_bytes(
    save, small_blocks, device, path, monkeypatch
):
    monkeypatch.setattr(batches, "_IMAGE_BATCH_BYTES", 3 * direct.PAGE_BYTES)
    for size in range(20_000, 20_000 + direct.PAGE_BYTES + 64, 64):
        save(state := tensors(size, 0, 77, 9000, device=device), path)
        assert path.read_bytes() == sequential_bytes(state)
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        assert_identical(ckptio.load(path), state)


def test_saving_loading_and_verifying_leave_the_page_cache_alone(large, path):
    ckptio.save(large, path)
    assert cached_share(path) < 0.01
    assert_identical(ckptio.load(path), large)
    ckptio.verify(path)
    assert cached_share(path) < 0.5  # The kernel reads ahead of the records' headers.
    ckptio.save(large, path, durable=False)
    assert cached_share(path) > 0.9


def test_what_is_cached_is_not_read_from_the_disk(large, path, monkeypatch):
    ckptio.save(large, path, durable=False)
    preadv, kinds = os.preadv, set()
    monkeypatch.setattr(
        os, "preadv", lambda fd, *rest: (kinds.add(is_direct(fd)), preadv(fd, *rest))[1]
    )
    ckptio.load(path)
    assert kinds == {False}


def test_a_snapshot_is_written_without_a_second_copy(large, path, monkeypatch):
    copy, copied = buffers.copy, []
    monkeypatch.setattr(
        buffers, "copy", lambda to, data: (copied.append(len(data)), copy(to, data))
    )
    save_in_background(large, path)
    assert sum(copied) < direct.BLOCK_BYTES + 1000
    assert path.read_bytes() == sequential_bytes(large)


def test_damage_is_noticed_in_a_direct_read(large, path):
    ckptio.save(large, path)
    damage_record(path)
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with pytest.raises(ckptio.CorruptCheckpointError, match="checksum"):
        ckptio.load(path)


@pytest.mark.parametrize("accepted", [0, 2])
@pytest.mark.parametrize("call", ["pwrite", "preadv"])
def test_a_refused_request_goes_through_the_page_cache(call, accepted, large, path, monkeypatch):
    real, requests = getattr(os, call), []

    def refusing(fd, *rest):
        if is_direct(fd):
            requests.append(fd)
            if len(requests) > accepted:
                raise OSError(errno.EINVAL, "Invalid argument")
        return real(fd, *rest)

    monkeypatch.setattr(os, call, refusing)
    ckptio.save(large, path)
    assert_identical(ckptio.load(path), large)
    assert len(requests) > accepted


def test_other_file_systems_keep_the_sequential_path(large, path, monkeypatch):
    monkeypatch.delattr(os, "pwrite")
    with open("/proc/self/status", "rb") as file:
        assert not linux.is_on_local_disk(file.fileno())
    monkeypatch.setattr(linux, "_LOCAL_DISKS", set())
    ckptio.save(large, path)
    assert path.read_bytes() == sequential_bytes(large)
