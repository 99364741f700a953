"""Each manager and plugin has its own job queue. Only a file that is being written is shared."""

import concurrent.futures

import pytest
import torch

import ckptio
from ckptio import CheckpointManager
from ckptio.lightning import CheckpointIO

OWNERS = ["save_async", "manager", "plugin"]


def saver(owner, folder):
    """Return functions that save a step in the background, and that wait and raise."""
    if owner == "manager":
        manager = CheckpointManager(folder)
        return lambda n: manager.save(n, {"n": n}), lambda: (manager.steps(), manager.close())
    if owner == "plugin":
        plugin = CheckpointIO(background=True)
        return lambda n: plugin.save_checkpoint({"n": n}, folder / f"{n}.pt"), plugin.teardown
    futures = []
    return (
        lambda n: futures.append(ckptio.save_async({"n": n}, folder / f"{n}.pt")),
        lambda: futures[-1].result(),
    )


PAIRS = [(a, b) for a in OWNERS for b in OWNERS if (a, b) != ("save_async",) * 2]


@pytest.mark.parametrize(("stalled", "other"), PAIRS)
def test_a_stalled_and_failing_store_affects_no_other_owner(stalled, other, tmp_path, disk):
    disk.only, disk.failures = "/slow-disk/", 1
    disk.hold()
    save_slowly, finish_slowly = saver(stalled, tmp_path / "slow-disk")
    save, finish = saver(other, folder := tmp_path / "free")
    save_slowly(1)
    for step in 1, 2, 3:
        save(step)
    finish()
    assert [torch.load(file)["n"] for file in sorted(folder.iterdir())] == [1, 2, 3]
    assert disk.failures == 1  # The stalled save has not got any further.
    disk.is_free.set()
    with pytest.raises(OSError, match="No space"):
        finish_slowly()


def test_another_file_in_its_folder_does_not_block_a_manager(path, disk):
    disk.only = path.name
    disk.hold()
    future = ckptio.save_async(1, path)
    with CheckpointManager(path.parent) as manager:
        manager.save(1, {})
        assert manager.steps() == [1]
    assert not future.done()


def test_a_second_manager_sees_the_step_that_the_first_is_writing(path, disk):
    disk.hold(0.2)
    CheckpointManager(path.parent).save(7, {"n": 7})
    assert CheckpointManager(path.parent).restore(state := {"n": 0}) == state["n"] == 7


def test_two_owners_write_one_file_in_order(path, disk):
    disk.hold()
    CheckpointIO(background=True).save_checkpoint({"n": 1}, path)
    disk.only = "no path"  # The second save is not held, so only its turn can delay it.
    second = ckptio.save_async({"n": 2}, path)
    disk.is_free.set()
    second.result()
    ckptio.release_buffers()
    assert torch.load(path) == {"n": 2}


def test_the_future_works_with_the_standard_library(path, disk):
    disk.hold()
    future = ckptio.save_async(1, path)
    with pytest.raises(concurrent.futures.TimeoutError):
        future.result(timeout=0.01)
    assert future.running()
    assert concurrent.futures.wait([future], timeout=0.01).not_done == {future}
    disk.is_free.set()
    assert list(concurrent.futures.as_completed([future], timeout=30)) == [future]
    assert future.exception(timeout=0) is None
