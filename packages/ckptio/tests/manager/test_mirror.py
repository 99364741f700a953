"""`mirror=`: a fast folder that training waits for, and a safe one that it does not."""

import itertools
import os
import shutil
import sys
import threading
import time
import warnings
from pathlib import Path

import pytest
import torch

import ckptio
from ckptio import CheckpointManager
from ckptio._storage.local import LocalStore
from testkit.archives import damage_record
from testkit.bench import peak_anonymous_memory
from testkit.waiting import wait_until

during_an_outage = pytest.mark.filterwarnings("ignore:Steps are not reaching", "ignore:The mirror")


@pytest.fixture(autouse=True)
def no_false_alarm(request):
    if not request.node.get_closest_marker("filterwarnings"):
        warnings.filterwarnings("error", ".*mirror")


def save(manager, *steps, value=None, losses=None):
    for index, step in enumerate(steps):
        state = {"w": torch.tensor([step if value is None else value])}
        manager.save(step, state, losses and {"loss": losses[index]})
    manager.wait()


def restored(manager, step=None):
    state = {"w": torch.tensor([-1])}
    return manager.restore(state, step), state["w"].item()


def steps_in(place):
    return CheckpointManager(place).steps()


def leave_uncopied(manager):
    with pytest.raises(OSError, match=r"is in .*run, but could not be copied to the mirror"):
        manager.close()


@pytest.fixture(params=["remote", "memory", "s3", "az", "gs"])
def mirror(request, tmp_path):
    if request.param not in ("remote", "memory"):
        return f"{request.getfixturevalue(request.param).new_bucket()}/run"
    return request.getfixturevalue("remote") if request.param == "remote" else f"memory:/{tmp_path}"


def test_a_new_machine_goes_on_from_the_mirror(folder, mirror):
    options = {"keep_last": 1, "keep_every": 2, "keep_best": 1, "monitor": "loss", "mirror": mirror}
    with CheckpointManager(folder, **options) as manager:
        assert manager.restore({}) is None
        save(manager, 1, 2, 3, 4, 5, losses=[0, 1, 1, 1, 1])
    assert steps_in(mirror) == steps_in(folder) == [1, 2, 4, 5]
    shutil.rmtree(folder)
    with CheckpointManager(folder, **options) as manager:
        assert restored(manager) == (5, 5)
        save(manager, 7, losses=[1])
    assert (steps_in(folder), steps_in(mirror)) == ([7], [1, 2, 4, 7])
    assert (manager.steps(), manager.best_step(), manager.metrics(1)) == (
        [1, 2, 4, 7],
        1,
        {"loss": 0},
    )
    assert manager.path(1) == CheckpointManager(mirror).path(1)


def test_a_slow_mirror_skips_all_but_milestones_the_best_and_the_newest(folder, remote, disk):
    has_begun, may_go_on = threading.Event(), threading.Event()
    disk.only, disk.before_write = "remote/step", lambda: (has_begun.set(), may_go_on.wait(30))
    options = {"keep_last": 1, "keep_every": 4, "keep_best": 1, "monitor": "loss"}
    with CheckpointManager(folder, mirror=remote, **options) as manager:
        save(manager, 1, losses=[5])
        assert has_begun.wait(30)
        save(manager, 2, 3, 4, 5, 6, 7, losses=[5, 5, 5, 0, 5, 5])
        assert steps_in(folder) == [1, 4, 5, 7]  # Step 1 is being copied.
        may_go_on.set()
    copied = [path for method, path in remote.requests if method == "put" and "step" in path]
    assert copied == [f"step-00000{step}.pt" for step in (1, 4, 5, 7)]
    assert steps_in(folder) == steps_in(remote) == [4, 5, 7]


def test_a_mirror_copies_even_if_each_request_takes_longer_than_a_save(folder, remote, monkeypatch):
    list_names = LocalStore.list_names

    def slowly(store):
        time.sleep(0.1 * ("remote/.ckptio" in store.address))
        return list_names(store)

    monkeypatch.setattr(LocalStore, "list_names", slowly)
    steps, deadline = itertools.count(1), time.monotonic() + 20
    with CheckpointManager(folder, mirror=remote, keep_last=1) as manager:
        while not list(remote.folder.glob("step-*")):
            assert time.monotonic() < deadline
            save(manager, next(steps))


def test_an_outage_warns_once_and_is_made_up_for_without_another_save(folder, remote):
    with CheckpointManager(folder, mirror=remote, keep_every=2, keep_last=1) as manager:
        remote.is_down = True
        with pytest.warns(UserWarning, match="not reaching the mirror.*is down") as caught:  # noqa: PT031
            save(manager, 1, 2, 3)
            wait_until(lambda: manager.should_save(3) or caught)
            save(manager, 4, 5)
        assert len(caught) == 1
        remote.is_down = False
        wait_until(lambda: steps_in(remote) == [2, 4, 5])


@during_an_outage
def test_a_restarted_run_copies_what_is_missing_before_its_first_save(folder, remote):
    remote.is_down = True
    save(manager := CheckpointManager(folder, mirror=remote, keep_every=2), 1, 2, 3)
    leave_uncopied(manager)
    remote.is_down = False
    with CheckpointManager(folder, mirror=remote) as manager:
        assert restored(manager) == (3, 3)
        wait_until(lambda: steps_in(remote) == [2, 3])


@during_an_outage
def test_an_unreachable_mirror_never_starts_a_run_from_scratch(folder, remote):
    with CheckpointManager(folder, mirror=remote) as manager:
        save(manager, 1)
    remote.is_down = True
    manager = CheckpointManager(folder, mirror=remote)
    with pytest.warns(UserWarning, match="mirror can't be read"):
        assert restored(manager) == (1, 1)
    remote.is_down = False
    manager.close()  # Or it would go on trying to copy the step, and warn in a later test.
    remote.is_down = True
    shutil.rmtree(folder)
    with pytest.raises(ConnectionError, match="does not start from scratch"):
        restored(manager)
    remote.is_down = False
    (remote.folder / "step-000001.pt").rename(remote.folder / "step-000001.pt.stale")
    with pytest.raises(FileNotFoundError, match="only steps that were set aside"):
        restored(manager)


@pytest.mark.parametrize("scheme", ["s3", "az", "gs"])
def test_a_missing_bucket_is_no_empty_mirror(folder, scheme, request):
    request.getfixturevalue(scheme)
    with pytest.raises(FileNotFoundError, match="does not start from scratch"):
        CheckpointManager(folder, mirror=f"{scheme}://no-such-bucket/run").restore({})


def test_a_damaged_step_is_taken_from_the_mirror(folder, remote):
    with CheckpointManager(folder, mirror=remote) as manager:
        save(manager, 1, 2)
    damage_record(Path(manager.path(2)))
    for step in None, 2:
        with pytest.warns(UserWarning, match="Skipping step 2: .*run/step"):
            assert restored(CheckpointManager(folder, mirror=remote), step) == (2, 2)


def test_going_back_sets_steps_aside_in_both(folder, mirror):
    with CheckpointManager(folder, mirror=mirror, keep_every=1) as manager:
        save(manager, 1, 2, 3)
    with CheckpointManager(folder, mirror=mirror) as manager:
        restored(manager, 1)
        save(manager, 2, value=20)
    for place in folder, mirror:
        assert restored(other := CheckpointManager(place)) == (2, 20)
        assert ckptio.load(other.path(2).replace("2.pt", "3.pt.stale"))["w"].item() == 3


@during_an_outage
def test_steps_that_were_abandoned_during_an_outage_never_come_back(folder, remote):
    with CheckpointManager(folder, mirror=remote, keep_every=1) as manager:
        save(manager, 1, 2, 3, 4)
    remote.is_down = True
    restored(manager := CheckpointManager(folder, mirror=remote), 1)
    save(manager, 3, value=30)
    leave_uncopied(manager)
    remote.is_down = False
    with CheckpointManager(folder, mirror=remote) as manager:
        assert (restored(manager), manager.steps()) == ((3, 30), [1, 3])
    assert (restored(CheckpointManager(remote)), steps_in(remote)) == ((3, 30), [1, 3])


def test_an_old_disk_does_not_undo_another_machines_going_back(folder, remote, tmp_path):
    with CheckpointManager(folder, mirror=remote, keep_every=1) as manager:
        save(manager, 1, 2, 3, 4)
    with CheckpointManager(tmp_path / "other", mirror=remote) as manager:
        restored(manager, 1)
        save(manager, 3, value=30)
    with CheckpointManager(folder, mirror=remote) as manager:
        assert restored(manager) == (3, 30)
        save(manager, 5)
    assert steps_in(folder) == [1, 5]


def test_a_step_that_is_saved_again_is_copied_again(folder, remote):
    with CheckpointManager(folder, mirror=remote) as manager:
        save(manager, 1)
        wait_until(lambda: steps_in(remote))
        save(manager, 1, value=10)
    assert restored(CheckpointManager(remote)) == (1, 10)


def test_a_run_that_forgot_to_restore_cannot_harm_the_mirror(folder, remote):
    with CheckpointManager(remote) as manager:
        save(manager, 5)
    save(manager := CheckpointManager(folder, mirror=remote, keep_last=1), 1)
    with pytest.raises(FileExistsError, match="already holds step 5"):
        manager.close()
    assert os.listdir(remote) == ["step-000005.pt"]


@during_an_outage
def test_a_milestone_that_the_user_has_deleted_does_not_hold_up_the_rest(folder, remote):
    remote.is_down = True
    save(manager := CheckpointManager(folder, mirror=remote, keep_every=2), 2, 3)
    os.remove(manager.path(2))
    with pytest.warns(UserWarning, match="Step 2 can't be copied"):  # noqa: PT031
        remote.is_down = False
        manager.close()
    assert steps_in(remote) == [3]


def test_a_late_score_reaches_the_mirror_with_its_step(folder, remote):
    options = {"keep_last": 1, "keep_best": 1, "monitor": "score"}
    with CheckpointManager(folder, mirror=remote, **options) as manager:
        save(manager, 1)
        CheckpointManager(folder).add_metrics(1, {"score": 0.5})
        save(manager, 2, 3)
    assert (steps_in(remote), CheckpointManager(remote).metrics(1)) == ([1, 3], {"score": 0.5})


def test_the_mirror_must_be_another_folder(folder):
    with pytest.raises(ValueError, match="another folder"):
        CheckpointManager(folder, mirror=f"{folder}/")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the kernel's count of memory")
@pytest.mark.parametrize(
    ("mirror", "bound"), [("remote", 64e6), ("s3", 512e6)], indirect=["mirror"]
)
def test_a_copy_takes_bounded_memory(folder, mirror, bound):
    state = {"w": torch.ones(250_000_000)}  # 1 GB
    with CheckpointManager(folder, mirror=mirror, background=False) as manager:
        assert peak_anonymous_memory(lambda: (manager.save(1, state), manager.close())) < bound
    assert steps_in(mirror) == [1]
