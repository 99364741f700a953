"""`CheckpointManager`: what it keeps, what it restores, and what it refuses."""

import argparse
import array
import json
import math
import multiprocessing
import os
import pickle
import signal
import time
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import ckptio
from ckptio import CheckpointManager, CorruptCheckpointError
from testkit.archives import damage_record, rezip
from testkit.compare import assert_identical
from testkit.zoo import ZOO

pytestmark = pytest.mark.filterwarnings("ignore:Step .* has NaN")


def fill(folder, steps, losses=None, **options):
    with CheckpointManager(folder, **options) as manager:
        manager.restore({})
        for index, step in enumerate(steps):
            metrics = losses and {"loss": losses[index]}
            manager.save(step, {"w": torch.full((3,), step)}, metrics=metrics)
    return manager


def restored(manager, step=None):
    state = {"w": torch.zeros(3, dtype=torch.int64)}
    assert manager.restore(state, step) == state["w"][0]
    return state["w"][0].item()


def make_state(device, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    return {"rng": ckptio.RNGState(), "model": model, "optimizer": optimizer}


def train_step(state, inputs):
    state["optimizer"].zero_grad()
    state["model"](inputs).square().mean().backward()
    state["optimizer"].step()


def outcome(state):
    return state["model"].state_dict(), state["optimizer"].state_dict()


@pytest.mark.parametrize("background", [True, False])
def test_objects_and_tensors_are_restored_in_place_and_values_written_back(
    background, device, folder
):
    def build(seed):
        return make_state(device, seed) | {
            "ema": nn.Parameter(torch.randn(3, device=device)),
            "history": [seed, {"last": torch.randn(2, device=device)}],
        }

    saved, fresh = build(0), build(1)
    train_step(saved, torch.ones(2, 4, device=device))
    with CheckpointManager(folder, background=background) as manager:
        assert manager.restore(saved) is None
        manager.save(7, saved)
    model, ema = fresh["model"], fresh["ema"]
    assert CheckpointManager(folder).restore(fresh) == 7
    assert fresh["model"] is model
    assert_identical(outcome(fresh), outcome(saved))
    assert_identical([ema, fresh["history"]], [saved["ema"], saved["history"]])


def test_what_was_saved_on_a_device_that_is_not_here_is_restored_all_the_same(folder):
    def build(seed):
        state = make_state("cpu", seed)
        state["optimizer"].param_groups[0]["lr"] = torch.tensor(0.5 + seed)
        return state | {"views": [(base := torch.randn(4)), base[1:]]}

    def retag(records):
        records["data.pkl"] = records["data.pkl"].replace(b"\3\0\0\0cpu", b"\3\0\0\0xpu")

    with CheckpointManager(folder) as manager:
        manager.save(1, saved := build(0))
        rezip(Path(manager.path(1)), retag)
        manager.restore(fresh := build(1))
    assert_identical([outcome(fresh), fresh["views"]], [outcome(saved), saved["views"]])


def test_the_folder_has_the_documented_format(folder):
    manager = fill(folder, [0, 400, 1_000_000], [0.5, math.nan, np.float32(2)])
    assert sorted(os.listdir(folder)) == ["step-000000.pt", "step-000400.pt", "step-1000000.pt"]
    assert_identical(torch.load(manager.path(400)), {"w": torch.full((3,), 400)})
    with zipfile.ZipFile(manager.path(400)) as archive:
        note = json.loads(archive.read("archive/ckptio/manager.json"))
    assert note == {"format": 1, "metrics": {"loss": "nan"}}
    assert manager.metrics(1_000_000) == {"loss": 2.0}


def test_a_later_format_is_neither_skipped_nor_misread(folder):
    manager = fill(folder, [1, 2])
    newer = {"ckptio/manager.json": b'{"format": 99}'}
    rezip(Path(manager.path(2)), lambda records: records.update(newer))
    with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
        restored(manager)


@pytest.mark.parametrize("value", [b"", 2**9000], ids=["bytes", "int"])
def test_what_could_not_be_restored_is_refused_at_save(value, folder):
    state = {"w": torch.ones(1), "config": {"fine": 1, "bad": value}}
    ways = r"state\['config'\]\['bad'\].*plain value.*add_safe_globals.*weights_only=False"
    with CheckpointManager(folder) as manager, pytest.raises(TypeError, match=ways):
        manager.save(1, state)
    assert not os.listdir(folder)


def test_both_ways_out_work_and_every_tensor_passes(device, folder):
    state = {"args": argparse.Namespace(lr=1), "zoo": [build(device) for build in ZOO.values()]}
    with (
        torch.serialization.safe_globals([argparse.Namespace]),
        CheckpointManager(folder) as manager,
    ):
        manager.save(1, state)
    with CheckpointManager(folder, weights_only=False) as manager:
        manager.restore(loaded := dict.fromkeys(state))
        manager.save(2, state)
    assert_identical(loaded, state)


@pytest.mark.parametrize(
    ("mode", "kept", "best"), [("min", [2, 4, 7, 8], 2), ("max", [1, 6, 7, 8], 1)]
)
def test_it_keeps_the_last_and_the_best_across_a_restart(mode, kept, best, folder):
    options = {"keep_last": 2, "keep_best": 2, "monitor": "loss", "mode": mode}
    fill(folder, [1, 2, 3, 4], [9, 1, math.nan, torch.tensor(1.0)], **options)
    manager = fill(folder, [5, 6, 7, 8], [math.nan, 8, 5, math.nan], **options)
    assert (manager.steps(), manager.best_step()) == (kept, best)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("options", "kept"), [({}, [2, 4]), ({"keep_best": 0}, [4])])
def test_a_monitor_keeps_the_best_step_and_saves_may_lack_it(options, kept, folder):
    with ckptio.CheckpointManager(folder, keep_last=1, monitor="val", **options) as manager:
        for step, metrics in enumerate([{"train": 1}, {"val": 1}, {"val": 2}, {"train": 0}], 1):
            manager.save(step, {}, metrics)
    assert manager.steps() == kept


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_monitor_that_only_an_evaluator_records_gives_no_warning(folder):
    with ckptio.CheckpointManager(folder, monitor="val") as manager:
        manager.save(1, {}, {"train": 1})
        ckptio.CheckpointManager(folder).add_metrics(1, {"val": 1})
    assert manager.best_step() == 1


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_run_that_is_cut_short_before_its_first_validation_gives_no_warning(folder):
    with pytest.raises(KeyboardInterrupt), CheckpointManager(folder, monitor="val") as manager:  # noqa: PT012
        manager.save(1, {}, {"train": 1})
        raise KeyboardInterrupt
    with CheckpointManager(folder, monitor="val", stop_signals=signal.SIGUSR1) as manager:
        manager.save(2, {}, {"train": 1})
        signal.raise_signal(signal.SIGUSR1)
        assert manager.should_stop()
    assert manager.steps() == [1, 2]


def test_steps_without_a_score_are_never_best(folder):
    assert fill(folder, [1], [math.nan], monitor="loss").best_step() is None
    with pytest.warns(UserWarning, match=r"\['loss'\] lack 'val_loss'"):
        assert fill(folder, [2], [1.0], monitor="val_loss").best_step() is None


def test_saving_a_step_again_keeps_its_metrics(folder):
    fill(folder, [1], [0.25])
    assert fill(folder, [1, 1]).metrics(1) == {"loss": 0.25}


def test_keep_last_none_keeps_all(folder):
    assert fill(folder, range(6), keep_last=None).steps() == [0, 1, 2, 3, 4, 5]


def test_it_deletes_only_its_own_files(folder):
    others = ["notes.txt", "step-1.pt", "step-000002.pt.bak", "step-000003.pt"]
    for name in others:
        torch.save({}, folder / name)
    (folder / "step-000001.pt").write_text("mine")
    fill(folder, [4, 5, 6], keep_last=1)
    assert set(os.listdir(folder)) == {*others, "step-000001.pt", "step-000006.pt"}


def test_nothing_is_deleted_until_the_newer_one_has_landed(folder, disk):
    fill(folder, [1])
    manager = CheckpointManager(folder, keep_last=1)
    disk.hold()
    disk.failures = 1
    manager.save(2, {})
    assert sorted(os.listdir(folder)) == [".ckptio", "step-000001.pt"]
    disk.is_free.set()
    with pytest.raises(OSError, match="No space"):
        manager.close()
    assert os.listdir(folder) == ["step-000001.pt"]


def test_a_failed_save_is_raised_by_the_next(folder, disk):
    disk.failures = 1
    with CheckpointManager(folder) as manager:
        manager.save(1, {})
        with pytest.raises(OSError, match=r"step-000001\.pt"):
            manager.save(2, {})
        assert manager.steps() == [2]


def test_it_falls_back_past_damage_and_stale_steps_do_no_harm(folder):
    old = fill(folder, [10, 20, 30], [3, 2, 1])
    damage_record(Path(old.path(30)))
    os.truncate(old.path(20), 100)
    with CheckpointManager(folder, keep_last=1, keep_best=1, monitor="loss") as manager:
        with pytest.warns(UserWarning, match="Skipping step") as caught:
            assert restored(manager) == 10
        assert len(caught) == 2
        assert manager.steps() == [10, 20, 30]  # Reading changes nothing.
        manager.save(11, {"w": torch.full((3,), 11)}, {"loss": 2.5})
        assert (manager.steps(), manager.best_step()) == ([11], 11)
    assert restored(CheckpointManager(folder)) == 11
    assert sorted(os.listdir(folder))[1:] == ["step-000020.pt.stale", "step-000030.pt.stale"]


def test_going_back_sets_later_steps_aside_and_loses_none(folder):
    fill(folder, [1, 3])
    with CheckpointManager(folder) as manager:
        for _ in range(2):
            assert restored(manager, step=1) == 1
            manager.save(3, {"w": torch.full((3,), -1)})
    values = [torch.load(file)["w"][0].item() for file in sorted(folder.glob("*.stale*"))]
    assert values == [3, -1]


def test_a_run_that_forgot_to_restore_cannot_harm_the_old_one(folder):
    fill(folder, [10, 20])
    with CheckpointManager(folder) as manager:
        with pytest.raises(FileExistsError, match=r"already holds step 20\. Call restore"):
            manager.save(10, {})
        restored(manager)
        with pytest.raises(ValueError, match="before step 20"):
            manager.save(10, {})
    assert restored(manager, 10) == 10


@pytest.mark.filterwarnings("ignore:Skipping step")
def test_it_never_starts_from_scratch_when_all_are_damaged(folder):
    manager = fill(folder, [1, 2])
    damage_record(Path(manager.path(2)))
    with pytest.raises(CorruptCheckpointError, match="step-000002"):
        restored(manager, step=2)
    damage_record(Path(manager.path(1)))
    with pytest.raises(CorruptCheckpointError, match=r"steps \[1, 2\], and all are damaged"):
        restored(manager)


def test_it_does_not_fall_back_on_other_errors(folder, monkeypatch):
    with CheckpointManager(folder, weights_only=False) as manager:
        manager.save(1, {"model": nn.Linear(1, 1)})
        manager.save(2, {"model": nn.Linear(2, 2), "queue": array.array("b")})
        with pytest.raises(RuntimeError, match="size mismatch"):
            manager.restore({"model": nn.Linear(1, 1)})
    with pytest.raises(pickle.UnpicklingError, match="array"):
        CheckpointManager(folder).restore({})
    with pytest.raises(FileNotFoundError, match=r"no step 3; it has \[1, 2\]"):
        manager.restore({}, 3)
    with pytest.raises(NotADirectoryError):
        CheckpointManager(manager.path(1)).restore({})

    def deny(*args):
        raise PermissionError(13, "Permission denied")

    for name in "pread", "listdir":
        with monkeypatch.context() as patch, pytest.raises(PermissionError):  # noqa: PT012
            patch.setattr(os, name, deny)
            manager.restore({})


@pytest.mark.parametrize(
    ("extra", "match"),
    [
        ({"new": 0}, r"no entry for \['new'\]; it has \['a', 'b'\]"),
        ({"b": torch.zeros(1)}, r"shape \(1,\), but .* shape \(2,\)"),
        ({"b": torch.zeros(2).half()}, "float16"),
    ],
)
def test_a_state_that_does_not_fit_is_left_unchanged(extra, match, folder):
    with CheckpointManager(folder) as manager:
        manager.save(1, {"a": torch.ones(2), "b": torch.ones(2)})
        with pytest.raises(ValueError, match=match):
            manager.restore(state := {"a": torch.zeros(2), **extra})
    assert state["a"].tolist() == [0, 0]


def test_a_restored_optimizer_shares_memory_with_nothing(device, folder):
    state = make_state(device, 0)
    train_step(state, inputs := torch.ones(2, 4, device=device))
    state["momentum"] = [state["optimizer"].state_dict()["state"][0]["exp_avg"]]
    with CheckpointManager(folder) as manager:
        manager.save(1, state)
        expected = torch.load(manager.path(1))
        for _ in range(3):
            manager.restore(state)
            assert_identical(state["optimizer"].state_dict(), expected["optimizer"])
            train_step(state, inputs)
            assert_identical(state["momentum"], expected["momentum"])


SCHEDULERS = {
    "exponential": lambda opt: lr_scheduler.ExponentialLR(opt, 0.9),
    "cosine": lambda opt: lr_scheduler.CosineAnnealingLR(opt, 9),
    "multistep": lambda opt: lr_scheduler.MultiStepLR(opt, [2, 6]),
    "one cycle": lambda opt: lr_scheduler.OneCycleLR(opt, 0.1, total_steps=12),
    "cyclic": lambda opt: lr_scheduler.CyclicLR(opt, 0.01, 0.1, 3),
    "lambda": lambda opt: lr_scheduler.LambdaLR(opt, lambda step: 1 / (1 + step)),
    "sequential": lambda opt: lr_scheduler.SequentialLR(
        opt, [lr_scheduler.LinearLR(opt), lr_scheduler.ExponentialLR(opt, 0.5)], [6]
    ),
}


@pytest.mark.parametrize("order", [list, reversed])
@pytest.mark.parametrize("kind", SCHEDULERS)
def test_an_optimizer_and_its_scheduler_resume_in_either_order(kind, order, device, tmp_path):
    def run(folder, seed, steps):
        state = make_state(device, seed)
        state["scheduler"] = SCHEDULERS[kind](state["optimizer"])
        state = dict(order(state.items()))
        with CheckpointManager(tmp_path / folder) as manager:
            for _ in range(manager.restore(state) or 0, steps):
                train_step(state, torch.randn(2, 4, device=device))
                state["scheduler"].step()
            manager.save(steps, state)
        return outcome(state)

    run("stopped", 0, 4)
    assert_identical(run("stopped", 1, 10), run("straight", 0, 10))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:.*set_vital")
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("stop", "after_loop"), [(0, True), (2, False), (4, False), (4, True), (7, False)]
)
def test_a_stateful_loader_resumes_with_the_same_dropout(
    stop, after_loop, workers, device, tmp_path
):
    loader_class = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

    def run(folder, seed, stop=None):
        state = make_state(device, seed)
        data = torch.arange(44.0).view(11, 4) / 44
        state["loader"] = loader_class(data, 3, shuffle=True, num_workers=workers)
        with CheckpointManager(tmp_path / folder) as manager:
            step = manager.restore(state) or 0
            while step < 12:
                if step == stop and after_loop:
                    return manager.save(step, state)
                for inputs in state["loader"]:
                    train_step(state, inputs.to(device))
                    if (step := step + 1) == stop and not after_loop:
                        return manager.save(step, state)
        return outcome(state)

    run("stopped", 0, stop)
    assert_identical(run("stopped", 1), run("straight", 0))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_stop_signal_is_noted_and_its_handler_given_back(number, folder):
    before = signal.getsignal(number)
    with CheckpointManager(folder, stop_signals=[signal.SIGTERM, signal.SIGUSR1]) as manager:
        assert not manager.should_stop()
        signal.raise_signal(number)
        assert manager.should_stop()
    assert signal.getsignal(number) == before


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_still_be_terminated(folder):
    context = multiprocessing.get_context("fork")
    ready = context.Event()
    with CheckpointManager(folder, stop_signals=signal.SIGTERM):
        child = context.Process(target=lambda: (ready.set(), time.sleep(20)))
        child.start()
        ready.wait(20)
        child.terminate()
        child.join()
    assert child.exitcode == -signal.SIGTERM


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"keep_last": 0}, "keep_last must be at least 1"),
        ({"keep_best": 1}, "needs monitor"),
        ({"mode": "lowest"}, "'min' or 'max'"),
        ({"stop_signals": ["SIGTERM"]}, "got 'SIGTERM'"),
        ({"stop_signals": [signal.SIGKILL]}, "can be caught"),
    ],
)
def test_bad_settings_are_refused_at_construction(options, match, folder):
    with pytest.raises(ValueError, match=match):
        CheckpointManager(folder, **options)


@pytest.mark.parametrize(
    ("arguments", "match"),
    [
        ((1.5, {}), "step must be an integer"),
        ((1, nn.Linear(1, 1)), "must be a mapping"),
        ((1, {"loaders": [torch.utils.data.DataLoader([1])]}), r"\[0\] is a DataLoader"),
        ((1, {}, {"loss": torch.ones(2)}), "single numbers, got 'loss'"),
        ((1, {}, {"loss": "0.1"}), "single numbers"),
    ],
)
def test_bad_arguments_to_save_are_explained(arguments, match, folder):
    with pytest.raises(TypeError, match=match):
        CheckpointManager(folder).save(*arguments)


def test_other_misuse_is_explained(folder):
    manager = fill(folder, [1])
    with pytest.raises(ValueError, match="closed"):
        manager.save(2, {})
    with pytest.raises(ValueError, match="needs monitor"):
        manager.best_step()
    with pytest.raises(TypeError, match="must be a dict"):
        manager.restore(types.MappingProxyType({"w": None}))
