"""Memory and disk space: shared between snapshots, bounded, and given back."""

import contextlib
import os
import resource
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from statecache import StateCacher, _disk
from testkit.compare import assert_identical
from testkit.descriptors import open_descriptors
from testkit.kill import Child, run_python
from testkit.waiting import wait_until

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="looks into /proc")
MB = 1_000_000


def disk_bytes(folder, pid="self"):
    """Return the space that a process's open files in `folder` take, those without a name too."""
    sizes = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            if os.readlink(link).startswith(str(folder)):
                sizes[link.stat().st_ino] = link.stat().st_blocks * 512
    return sum(sizes.values())


def noise(nbytes):
    return torch.randn(nbytes // 4)


@contextlib.contextmanager
def limited(which, value):
    before = resource.getrlimit(which)
    resource.setrlimit(which, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(which, before)


@pytest.mark.parametrize("width", [32, 256])
def test_ten_snapshots_with_one_percent_trainable_take_little_more_than_one(width, cacher, device):
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(100))).to(device)
    size = sum(parameter.nbytes for parameter in model.parameters())
    for step in range(10):
        model[50].weight.data.add_(1)
        cacher.store(step, model.state_dict())
    assert size < cacher.nbytes <= 1.2 * size


def test_a_change_of_one_bit_anywhere_is_noticed(cacher):
    tensor = torch.zeros(5_000_003, dtype=torch.uint8)
    for place in 0, 777, 3_000_001, -2, -1:
        cacher.store("before", tensor)
        tensor.numpy()[place] = 1  # This does not increment the tensor's version counter.
        cacher.store("after", tensor)
        assert (cacher.retrieve("before")[place], cacher.retrieve("after")[place]) == (0, 1)


def test_tensors_that_look_alike_are_each_still_kept_once(cacher):
    masks = [torch.zeros(100_000) for _ in range(20)]
    for number, mask in enumerate(masks):
        mask[100 + number] = 1
    for key in range(3):
        cacher.store(key, masks)
    assert cacher.nbytes < 1.01 * 20 * 400_000


@linux_only
def test_disk_space_is_given_back(tmp_path):
    cacher = StateCacher(False, tmp_path)
    for key in "abc":
        cacher.store(key, noise(4 * MB))
    assert disk_bytes(tmp_path) // MB == 12
    del cacher["a"]
    assert disk_bytes(tmp_path) // MB == 8
    for _ in range(5):
        cacher.store("b", noise(2 * MB))
    assert disk_bytes(tmp_path) // MB == 6
    cacher.close()
    assert disk_bytes(tmp_path) == 0
    cacher.store("a", noise(MB))
    del cacher
    assert disk_bytes(tmp_path) == 0


@linux_only
def test_large_stores_over_a_key_keep_their_bytes_and_free_the_old_ones(tmp_path):
    cacher = StateCacher(False, tmp_path)
    state = [noise(20 * MB), *(noise(4000) for _ in range(2500)), noise(30 * MB)]
    for _ in range(4):
        torch._foreach_add_(state, 1)
        cacher.store("a", state)
        assert_identical(cacher.retrieve("a"), state)
    wait_until(lambda: disk_bytes(tmp_path) <= 61 * MB, seconds=60)
    assert disk_bytes(tmp_path) // MB == 60
    del cacher["a"]
    assert disk_bytes(tmp_path) < MB


@linux_only
def test_a_failure_in_a_large_store_frees_all_of_it(tmp_path):
    cacher = StateCacher(False, tmp_path)
    cacher.store("a", old := noise(MB))
    with limited(resource.RLIMIT_FSIZE, 25 * MB), pytest.raises(OSError, match="while caching"):
        cacher.store("a", [noise(15 * MB), noise(40 * MB)])
    assert disk_bytes(tmp_path) // MB == 1
    assert_identical(cacher.retrieve("a"), old)


@linux_only
def test_a_write_that_is_cut_short_goes_on(monkeypatch):
    monkeypatch.setattr(
        os, "pwritev", lambda fd, views, at: os.pwrite(fd, b"".join(views)[:50], at)
    )
    (cacher := StateCacher(False)).store("a", state := [noise(40) for _ in range(3)])
    assert_identical(cacher.retrieve("a"), state)


@pytest.mark.slow
def test_a_large_store_works_while_the_interpreter_exits():
    script = """
import atexit, statecache, torch
cacher = statecache.StateCacher(False)

@atexit.register
def last():
    for _ in range(2):
        cacher.store("a", state := [torch.randn(5_000_000) for _ in range(3)])
    print("equal:", all(map(torch.equal, cacher.retrieve("a"), state)))
"""
    assert "equal: True" in run_python("-c", script)


@linux_only
def test_without_linuxs_calls_space_is_reused(tmp_path, monkeypatch):
    monkeypatch.setattr(_disk, "libc", None)
    for name in "pwrite", "pwritev", "preadv":
        monkeypatch.delattr(os, name)
    cacher = StateCacher(False, tmp_path)
    for _ in range(10):
        cacher.store("a", value := noise(2 * MB))
    assert_identical(cacher.retrieve("a"), value)
    assert disk_bytes(tmp_path) < 4.1 * MB


@linux_only
@pytest.mark.slow
def test_sigkill_leaves_nothing(tmp_path):
    script = """
import sys, time, statecache, torch
cacher = statecache.StateCacher(False, sys.argv[1])
cacher.store("a", torch.randn(1_000_000))
time.sleep(60)
"""
    with Child("-c", script, tmp_path) as child:
        child.kill_when(lambda: disk_bytes(tmp_path, child.pid) > 3 * MB)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("options", [{"in_memory": False}, {"max_memory": "1.5MB"}])
def test_a_full_disk_keeps_the_old_value(options, tmp_path):
    cacher = StateCacher(cache_dir=tmp_path, **options)
    cacher.store("a", old := noise(MB))
    before = cacher.nbytes
    with limited(resource.RLIMIT_FSIZE, 3 * MB):
        for key in "a", "b":
            with pytest.raises(OSError, match="while caching"):
                cacher.store(key, [noise(MB) for _ in range(6)])
        assert (list(cacher), cacher.nbytes) == (["a"], before)
        cacher.store("c", noise(MB))
    assert_identical(cacher.retrieve("a"), old)


def test_ten_thousand_keys_need_one_descriptor():
    cacher, before = StateCacher(False), open_descriptors()
    with limited(resource.RLIMIT_NOFILE, 256):
        for key in range(10_000):
            cacher.store(key, torch.tensor(key))
    assert len(open_descriptors() - before) <= 1
    assert [cacher.retrieve(key).item() for key in (0, 4321, 9999)] == [0, 4321, 9999]


def in_child(action, after=lambda: None):
    """Fork, run `after` in the parent and then `action` in the child; tell whether that passed."""
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.read(reading, 1)
            action()
            os._exit(0)
        finally:
            os._exit(1)
    after()
    os.write(writing, b".")
    status = os.waitpid(pid, 0)[1]
    os.close(reading)
    os.close(writing)
    return status == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_cannot_harm_the_parent(cacher):
    cacher.store("a", value := torch.arange(1000))
    cacher.store("b", value + 1)

    def meddle():
        assert_identical(cacher.retrieve("a"), value)
        cacher.store("a", -value)
        del cacher["b"]
        assert_identical(cacher.retrieve("a"), -value)
        cacher.close()

    assert in_child(meddle)
    assert_identical([cacher.retrieve("a"), cacher.retrieve("b")], [value, value + 1])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_never_reads_what_the_parent_has_replaced():
    (cacher := StateCacher(False)).store("a", torch.arange(1000))

    def read():
        with pytest.raises(RuntimeError, match="since the fork"):
            cacher.retrieve("a")

    assert in_child(read, after=lambda: cacher.store("a", torch.ones(1000)))


@linux_only
def test_the_least_recently_used_tensors_spill(tmp_path):
    cacher = StateCacher(cache_dir=tmp_path, max_memory="10MB")
    values = {key: noise(size * MB) for key, size in zip("abc", (3, 4, 5), strict=True)}
    for key in "ab":
        cacher.store(key, values[key])
    assert disk_bytes(tmp_path) == 0
    cacher.retrieve("a")
    cacher.store("c", values["c"])
    assert disk_bytes(tmp_path) // MB == 4
    assert_identical({key: cacher.retrieve(key) for key in cacher}, values)


@linux_only
@pytest.mark.parametrize(("options", "most"), [({}, 2.2), ({"max_memory": "25MB"}, 0.5)])
def test_memory_is_bounded_and_given_back(options, most):
    psutil = pytest.importorskip("psutil")
    process, state = psutil.Process(), [noise(10 * MB) for _ in range(8)]
    cacher, before = StateCacher(**options), process.memory_info().rss
    for _ in range(4):
        torch._foreach_add_(state, 1)
        cacher.store("a", state)
    assert process.memory_info().rss - before < most * 80 * MB
    cacher.store("a", None)
    assert process.memory_info().rss - before < 10 * MB


@pytest.mark.parametrize(
    ("size", "nbytes"),
    [(5, 5), (4e9, 4 * 10**9), ("4GB", 4 * 10**9), (" 1.5 kb", 1500), ("2MiB", 2 << 20)],
)
def test_max_memory_is_read_in_decimal_and_binary_units(size, nbytes):
    assert StateCacher(max_memory=size)._max_memory == nbytes


@pytest.mark.parametrize("size", [-1, "4G", "1,5GB", "lots", True, ""])
def test_a_bad_max_memory_is_refused(size):
    with pytest.raises(ValueError, match="such as '4GB'"):
        StateCacher(max_memory=size)


@pytest.mark.cuda
@pytest.mark.real_gpu("kernels that take time")
def test_gpu_state_is_kept_in_pinned_host_memory_and_after_other_streams():
    tensor, cacher = torch.zeros(1 << 22, device="cuda"), StateCacher()
    cacher.store("a", tensor)
    before = torch.cuda.memory_allocated()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(500_000_000)
        tensor.fill_(1)
    cacher.store("a", tensor)
    assert torch.cuda.memory_allocated() == before
    assert torch.frombuffer(cacher._snapshots["a"].blobs[0].data, dtype=torch.uint8).is_pinned()
    assert cacher.retrieve("a", map_location="cpu").unique().tolist() == [1]
