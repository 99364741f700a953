"""`save_async`: one step in each file, in order, and no failure goes unreported."""

import copy
import io
import os
import sys
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import ckptio
from ckptio._format.pickles import pickling
from testkit.compare import assert_identical
from testkit.descriptors import open_descriptors
from testkit.kill import run_python
from testkit.zoo import ZOO


def test_no_later_change_reaches_the_file(device, path, disk):
    state = {
        "tensors": [torch.zeros(size, device=device) for size in (3, 200_000)],
        "list": [1],
        "array": np.zeros(4),
        "shared with numpy": torch.from_numpy(array := np.zeros(4)),
    }
    expected = copy.deepcopy(state)
    disk.hold()
    future = ckptio.save_async(state, path)
    for tensor in state["tensors"]:
        tensor.data.add_(1)
    state["list"].append(2)
    state["array"] += 1
    array += 1
    assert not future.done()
    assert not future.cancel()
    disk.is_free.set()
    assert future.result() is None
    assert_identical(torch.load(path, weights_only=False), expected)


def test_it_writes_the_same_bytes_as_save(device, path):
    state = {kind: build(device) for kind, build in ZOO.items()}
    ckptio.save(state, path)
    ckptio.save_async(state, buffer := io.BytesIO()).result()
    assert buffer.getvalue() == path.read_bytes()


def test_the_copy_from_other_accelerators_holds_when_forced_on_the_cpu(state, path, monkeypatch):
    monkeypatch.setattr(pickling, "_CPU", None)
    ckptio.save_async(state, path).result()
    assert_identical(torch.load(path), state)


def test_states_of_changing_size_land_in_order(path):
    for size in 0, 500_000, 10, 900_000, 7:
        future = ckptio.save_async(torch.arange(size), path, durable=False)
    future.result()
    assert torch.load(path).tolist() == list(range(7))


def test_a_second_save_waits_for_the_first(path, disk):
    disk.hold(0.2)
    first = ckptio.save_async(1, path)
    ckptio.save_async(2, path.with_name("other.pt"))
    assert first.done()


def test_load_and_save_wait_for_the_path_under_any_name(path, disk, monkeypatch):
    monkeypatch.chdir(path.parent)
    path.with_name("link.pt").symlink_to(path)
    disk.hold(0.2)
    ckptio.save_async("first", "model.pt")
    monkeypatch.chdir("..")
    assert ckptio.load("run/link.pt") == "first"
    disk.hold(0.2)
    future = ckptio.save_async("second", path)
    ckptio.save("third", "run/../run/model.pt")
    future.result()
    assert torch.load(path) == "third"


def test_other_paths_do_not_wait(path, disk):
    disk.hold()
    future = ckptio.save_async(1, path)
    ckptio.save(2, path.with_name("other.pt"))
    assert ckptio.load(path.with_name("other.pt")) == 2
    assert not future.done()


def test_a_callback_may_load_what_a_later_save_is_writing(path, disk):
    queued, loaded, seen = threading.Event(), threading.Event(), []
    disk.hold(0.1)
    ckptio.save_async(1, path).add_done_callback(
        lambda future: (queued.wait(30), seen.append(ckptio.load(path)), loaded.set())
    )
    ckptio.save_async(2, path)
    queued.set()
    assert loaded.wait(30)
    assert seen == [2]


def test_bad_arguments_raise_at_once(path):
    with pytest.raises(TypeError, match="can't be pickled"):
        ckptio.save_async(threading.Lock(), path)
    with pytest.raises(TypeError, match="got int"):
        ckptio.save_async({}, 3)


def test_a_failure_is_raised_from_the_future_and_then_no_more(path, disk):
    disk.failures = 1
    with pytest.raises(OSError, match=r"No space.*model\.pt"):
        ckptio.save_async(1, path).result()
    ckptio.save(2, path)


@pytest.mark.parametrize("save", [ckptio.save, ckptio.save_async])
def test_an_unreported_failure_is_raised_by_the_next_save_which_still_lands(save, path, disk):
    disk.failures = 1
    ckptio.save_async(1, path)
    with pytest.raises(OSError, match="No space"):
        save(2, path)
    assert ckptio.load(path) == 2
    ckptio.save(3, path)


@pytest.mark.slow
def test_exit_finishes_what_is_pending_and_logs_what_failed(path):
    script = """
import atexit, sys, time, ckptio, torch
from testkit.disk import Disk
Disk().before_write = lambda: time.sleep(0.5)
ckptio.save_async(torch.arange(500_000), sys.argv[1])
atexit.register(lambda: ckptio.save_async("late", sys.argv[1] + ".late"))
atexit.register(lambda: print("landed:", len(torch.load(sys.argv[1]))))
"""
    assert "landed: 500000" in run_python("-c", script, path)
    assert torch.load(f"{path}.late") == "late"
    script = "import sys, ckptio; ckptio.save_async(1, sys.argv[1] + '/x.pt')"
    assert f"Exiting, and {path}/x.pt was not written" in run_python("-c", script, path)


class SavesInWorker(torch.utils.data.Dataset):
    def __init__(self, folder):
        self.folder = folder

    def __len__(self):
        return 2

    def __getitem__(self, index):
        import psutil

        held = [file for file in psutil.Process().open_files() if ".ckptio-" in file.path]
        ckptio.save(index, self.folder / "model.pt")
        ckptio.save_async(torch.full((9,), index), self.folder / f"{index}.pt")
        return ckptio.load(self.folder / f"{index}.pt").sum() + 100 * len(held)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_workers_forked_during_a_write_neither_harm_it_nor_wait_for_it(path, disk, monkeypatch):
    pytest.importorskip("psutil")
    monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    disk.hold()
    future = ckptio.save_async(state := torch.arange(300_000), path)
    while not os.listdir(path.parent):
        assert not future.done()
    loader = DataLoader(
        SavesInWorker(path.parent),
        num_workers=2,
        multiprocessing_context="fork",
        worker_init_fn=lambda worker: setattr(disk, "before_write", lambda: None),
        timeout=60,
    )
    assert [batch.item() for batch in loader] == [0, 9]
    disk.is_free.set()
    future.result()
    assert_identical(torch.load(path), state)


@pytest.mark.skipif(sys.platform != "linux", reason="counts on Linux giving memory back")
def test_one_copy_is_kept_for_reuse_until_it_is_released(device, path):
    process, state = pytest.importorskip("psutil").Process(), torch.ones(20_000_000, device=device)
    ckptio.save_async(state, path, durable=False)
    ckptio.release_buffers()
    before, descriptors = process.memory_info().rss, open_descriptors()
    for _ in range(8):
        future = ckptio.save_async(state, path, durable=False)
    future.result()
    assert 0.8 < (process.memory_info().rss - before) / state.nbytes < 1.3
    assert not open_descriptors() - descriptors
    ckptio.release_buffers()
    assert (process.memory_info().rss - before) / state.nbytes < 0.2
