"""A prepared Trainer's folders: whole or absent, in the background, and in a mirror."""

import json
import os
import shutil
import threading
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch

pytest.importorskip("accelerate")
pytest.importorskip("transformers")

import safetensors.torch
import transformers

import ckptio
from ckptio._cli import main
from ckptio._run import mirror as mirroring
from ckptio.transformers import prepare_trainer
from testkit.compare import assert_identical
from testkit.finetuning import make_model, make_trainer, on, outcome
from testkit.outage import Remote

pytestmark = [
    pytest.mark.filterwarnings("error::UserWarning:ckptio"),
    pytest.mark.slow,
    pytest.mark.compat,
]


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def make(folder, device):
    def make(*, into=folder, background=True, mirror=None, max_steps=4, **options):
        trainer = make_trainer(into, device, max_steps=max_steps, **options)
        return prepare_trainer(trainer, background=background, mirror=mirror)

    return make


def names(folder):
    """Leave out the folder of leases and witnesses."""
    return sorted(name.removeprefix("checkpoint-") for name in {*os.listdir(folder)} - {"_ckptio"})


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)


def interrupt_at(step):
    def interrupt(state, control):
        if state.global_step == step:
            raise KeyboardInterrupt

    return [on(step_begin=interrupt)]


@pytest.mark.parametrize("background", [True, False])
def test_the_folders_are_stock_ones_with_two_more_files(background, make, folder, tmp_path, device):
    options = {"is_random": False, "save_total_limit": 2, "max_steps": 4}
    (trainer := make(background=background, **options)).train()
    make_trainer(tmp_path / "stock", device, **options).train()
    assert names(folder) == names(tmp_path / "stock") == ["3", "4"]
    ours, theirs = folder / "checkpoint-4", tmp_path / "stock" / "checkpoint-4"
    assert set(os.listdir(ours)) == {*os.listdir(theirs), "ckptio.json", "ckptio_resume.pt"}
    assert_identical(torch.load(ours / "optimizer.pt"), torch.load(theirs / "optimizer.pt"))
    assert (ours / "model.safetensors").read_bytes() == (theirs / "model.safetensors").read_bytes()
    model = transformers.AutoModelForCausalLM.from_pretrained(ours).to(device)
    assert_identical(model.state_dict(), trainer.model.state_dict())


def test_training_goes_on_while_a_save_is_written_and_deletions_stay_behind(make, folder, disk):
    seen = []

    def step_end(state, control):
        if state.global_step == 3:
            trainer._ckptio.saver.wait()
        if state.global_step == 4:
            disk.only = "optimizer.pt"
            disk.hold()
        if state.global_step == 5:
            seen.extend(names(folder))
            disk.is_free.set()

    options = {"save_steps": 2, "save_total_limit": 1, "max_steps": 6}
    (trainer := make(callbacks=[on(step_end=step_end)], **options)).train()
    assert seen == ["2", "_staging"]
    assert names(folder) == ["6"]


def test_a_later_step_does_not_reach_a_pending_save(make, folder, tmp_path, disk):
    release = on(step_end=lambda state, control: state.global_step == 3 and disk.is_free.set())
    disk.only = "model.safetensors"
    disk.hold()
    make(save_steps=2, callbacks=[release]).train()
    make(into=tmp_path / "b", save_steps=2, background=False).train()
    for name in "model.safetensors", "optimizer.pt":
        assert_identical(
            *(ckptio.load(f / "checkpoint-2" / name) for f in (folder, tmp_path / "b"))
        )


def test_a_failed_write_keeps_the_older_checkpoint_and_raises(make, folder, disk):
    def fill_disk(state, control):
        trainer._ckptio.saver.wait()
        disk.only, disk.failures = "optimizer.pt", int(state.global_step == 4)

    trainer = make(callbacks=[on(step_end=fill_disk)], save_total_limit=1)
    with pytest.raises(OSError, match="No space"):
        trainer.train()
    assert names(folder) == ["3"]


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "ckptio.json", None])
def test_damage_is_found_and_passed_over(name, make, folder, capsys):
    (first := make()).train(resume_from_checkpoint=True)
    assert main(["verify", str(folder)]) == 0
    assert capsys.readouterr().out.count("ok: ") == 4
    newest = folder / "checkpoint-4"
    flip_a_bit(newest / name) if name else (newest / "optimizer.pt").unlink()
    assert main(["verify", str(newest)]) == 1
    with pytest.raises(ckptio.CorruptCheckpointError, match=name or "optimizer.pt is missing"):
        make().train(str(newest))
    with pytest.warns(UserWarning, match="Skipping checkpoint-4"):
        (second := make()).train(resume_from_checkpoint=True)
    assert_identical(outcome(second), outcome(first))
    assert names(folder) == ["1", "2", "3", "4"]
    assert main(["verify", str(folder)]) == 0


@pytest.mark.parametrize("name", ["trainer_state.json", "model.safetensors", "optimizer.pt"])
def test_a_half_written_stock_folder_is_passed_over(name, make, folder, device):
    make_trainer(folder, device, max_steps=2, is_random=False).train()
    os.truncate(folder / "checkpoint-2" / name, 100)
    with pytest.warns(UserWarning, match="Skipping checkpoint-2"):
        make(is_random=False).train(resume_from_checkpoint=True)
    assert names(folder) == ["1", "2", "3", "4"]


def test_it_does_not_start_afresh_beside_damaged_checkpoints(make, folder):
    (folder / "checkpoint-2").mkdir(parents=True)
    with pytest.warns(UserWarning, match="Skipping"), pytest.raises(RuntimeError, match="all are"):
        make().train(resume_from_checkpoint=True)
    with pytest.raises(FileNotFoundError, match="not a folder"):
        make().train(str(folder / "checkpoint-3"))


def test_a_run_that_goes_back_is_not_mixed_with_the_old_one(make, folder):
    make().train()
    with pytest.raises(KeyboardInterrupt):
        make(callbacks=interrupt_at(2)).train(str(folder / "checkpoint-1"))
    assert names(folder) == ["1", "2", "_stale-checkpoint-3", "_stale-checkpoint-4"]
    steps = []
    make(callbacks=[on(step_end=lambda state, _: steps.append(state.global_step))]).train(True)
    assert steps == [3, 4]
    assert names(folder) == ["1", "2", "3", "4"]


def test_a_commit_that_a_kill_cut_off_is_finished(make, folder):
    make(save_total_limit=1).train()
    (folder / "_staging").mkdir()
    (folder / "checkpoint-4").rename(folder / "_staging" / "checkpoint-4")
    make(callbacks=interrupt_at(0), save_total_limit=1).train(True)
    assert names(folder) == ["4"]


@pytest.mark.parametrize("limit", [1, 2, 3])
def test_the_best_model_is_kept_and_loaded_as_by_the_stock_trainer(limit, make, folder, disk):
    options = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    options |= {"metric_for_best_model": "loss", "greater_is_better": True, "is_random": False}
    stock = make_trainer(folder.with_name("b"), max_steps=4, save_total_limit=limit, **options)
    stock.train()
    disk.hold(0.3)
    (trainer := make(save_total_limit=limit, **options)).train()
    assert names(folder) == names(folder.with_name("b"))
    best = Path(stock.state.best_model_checkpoint).name
    assert best != "checkpoint-4"
    assert trainer.state.best_model_checkpoint == str(folder / best)
    saved = json.loads((folder / best / "trainer_state.json").read_text())
    assert saved["best_model_checkpoint"] == str(folder / best)
    weights = safetensors.torch.load_file(folder / best / "model.safetensors")
    assert_identical(
        trainer.model.transformer.wpe.weight.data.cpu(), weights["transformer.wpe.weight"]
    )


def test_on_save_sees_a_complete_folder_and_may_change_it(make, folder, disk):
    def save(state, control):
        checkpoint = folder / f"checkpoint-{state.global_step}"
        assert main(["verify", str(checkpoint)]) == 0
        (checkpoint / "notes.txt").write_text("mine")
        (checkpoint / "generation_config.json").unlink()

    disk.only = "checkpoint-"
    disk.hold()  # A background write of a checkpoint would never land.
    make(callbacks=[on(save=save)]).train()
    assert main(["verify", str(folder)]) == 0
    flip_a_bit(folder / "checkpoint-4" / "notes.txt")
    assert main(["verify", str(folder)]) == 1


def test_a_push_to_the_hub_sees_a_complete_folder(make, folder, disk):
    pushed = []

    def upload_folder(*, folder_path, **options):
        pushed.append((Path(folder_path, "model.safetensors").exists(), names(folder_path)))
        return mock.Mock(done=lambda: True)

    trainer = make(max_steps=2)
    trainer.args.push_to_hub, trainer.hub_model_id, trainer.push_in_progress = True, "a/b", None
    disk.only = "checkpoint-"
    disk.hold()
    api = mock.Mock(upload_folder=upload_folder)
    replaced = {"upload_folder": upload_folder, "hf_api": lambda: api}
    with mock.patch.multiple(transformers.trainer, create=True, **replaced):
        trainer.train()
    assert [has_weights for has_weights, _ in pushed] == [True, True]
    assert "2" in pushed[-1][1]
    assert "_staging" not in pushed[-1][1]


class WritesFirst(transformers.Trainer):
    def _save_checkpoint(self, model, trial):
        checkpoint = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        checkpoint.mkdir(exist_ok=True)
        (checkpoint / "extra.txt").write_text("mine")
        super()._save_checkpoint(model, trial)


class WritesAfter(transformers.Trainer):
    fails_at = None

    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)
        if self.state.global_step == self.fails_at:
            raise KeyboardInterrupt
        checkpoint = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        shutil.copy(checkpoint / "model.safetensors", checkpoint / "extra.txt")


class RereadsWeights(transformers.Trainer):
    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, state_dict)
        shutil.copy(Path(output_dir, "model.safetensors"), Path(output_dir, "extra.txt"))


@pytest.mark.parametrize(
    ("kind", "is_background"), [(WritesFirst, False), (WritesAfter, False), (RereadsWeights, True)]
)
def test_a_subclass_adds_its_own_files(kind, is_background, make, folder, disk):
    threads = set()
    disk.only, disk.before_write = "optimizer.pt", lambda: threads.add(threading.current_thread())
    (trainer := make(kind=kind)).train()
    assert isinstance(trainer, kind)
    assert (threading.main_thread() not in threads) == is_background
    assert names(folder) == ["1", "2", "3", "4"]
    assert "extra.txt" in json.loads((folder / "checkpoint-4/ckptio.json").read_text())["files"]
    assert main(["verify", str(folder)]) == 0


def test_a_folder_that_a_subclass_had_not_finished_does_not_count(make, folder):
    trainer = make(kind=WritesAfter, save_total_limit=1)
    trainer.fails_at = 3
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    with pytest.warns(UserWarning, match="checkpoint-3 is incomplete"):
        make(kind=WritesAfter, save_total_limit=1).train(True)
    assert names(folder) == ["4"]


@pytest.mark.parametrize("kind", [transformers.Trainer, RereadsWeights])
def test_the_last_good_checkpoint_outlives_the_limit_here_and_in_the_mirror(
    kind, make, folder, tmp_path, capsys
):
    def diverge(state, control):
        if state.global_step == 3:
            next(trainer.model.parameters()).data.fill_(torch.nan)

    mirror = tmp_path / "mirror"
    trainer = make(kind=kind, mirror=mirror, callbacks=[on(step_end=diverge)], save_total_limit=1)
    with pytest.warns(UserWarning, match="Step 3 has NaN in its weights. The last good step, 2,"):
        trainer.train()
    assert names(folder) == names(mirror) == ["2", "4"]
    capsys.readouterr()
    assert main(["ls", "--json", str(folder)]) == 0
    listed = json.loads(capsys.readouterr().out)["steps"]
    assert {each["step"]: each["nan_in"] for each in listed} == {2: [], 4: ["weights"]}


def test_a_resume_goes_back_from_nan_once(make, folder):
    def train():
        def diverge(state, control):
            if state.global_step == 3:
                next(trainer.model.parameters()).data.fill_(torch.nan)

        steps = []
        count = on(step_end=lambda state, _: steps.append(state.global_step))
        trainer = make(callbacks=[on(step_end=diverge), count], save_total_limit=1)
        with pytest.warns(UserWarning, match="NaN"):
            trainer.train(True)
        return steps

    assert train() == [1, 2, 3, 4]
    assert train() == [3, 4]
    with pytest.raises(FloatingPointError, match="pass the path of checkpoint-2"):
        make().train(True)


@pytest.mark.parametrize("place", ["folder", "memory"])
def test_a_damaged_checkpoint_does_not_replace_the_mirrors(place, make, folder, tmp_path):
    def damage(state, control):
        if state.global_step == 2:
            file = folder / "checkpoint-2" / "model.safetensors"
            times = file.stat()
            flip_a_bit(file)
            os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))

    mirror = {"folder": str(tmp_path / "mirror"), "memory": f"memory://{tmp_path.name}"}[place]
    options = {"mirror": mirror, "save_total_limit": 1}
    make(max_steps=1, **options).train()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The background copy may fail before the last one does.
        with pytest.raises(OSError, match="fails its checksum"):
            make(max_steps=2, callbacks=[on(save=damage)], **options).train(True)
    assert main(["verify", f"{mirror}/checkpoint-1"]) == 0
    assert not ckptio.get_filesystem(mirror).exists(f"{mirror}/checkpoint-2")


def test_a_second_train_and_model_init_work(make, folder):
    trainer = prepare_trainer(make(save_total_limit=2))
    trainer.model_init = lambda: make_model()
    trainer.train()
    expected = outcome(trainer)
    trainer.train()
    assert_identical(outcome(trainer), expected)
    assert names(folder) == ["3", "4", "_kept-1-checkpoint-3", "_kept-1-checkpoint-4"]


def test_a_folder_that_was_changed_on_purpose_can_be_accepted_as_the_message_says(make, folder):
    (trainer := make()).train()
    newest = folder / "checkpoint-4"
    (newest / "model.safetensors").unlink()
    trainer.model.save_pretrained(newest, max_shard_size=2000)
    with pytest.raises(ckptio.CorruptCheckpointError, match=r"delete the ckptio\.json"):
        make(max_steps=5).train(str(newest))
    (newest / "ckptio.json").unlink()
    assert make(max_steps=5).train(str(newest)).global_step == 5


@pytest.mark.parametrize("place", ["folder", "memory", "s3", "az", "gs"])
def test_a_new_machine_resumes_from_the_mirror(place, make, folder, tmp_path, request):
    mirror = {"folder": str(tmp_path / "mirror"), "memory": f"memory://{tmp_path.name}"}.get(place)
    mirror = mirror or f"{request.getfixturevalue(place).new_bucket()}/run"
    options = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    options |= {"metric_for_best_model": "loss", "greater_is_better": True, "save_total_limit": 2}
    (straight := make(into=tmp_path / "straight", **options)).train()
    with pytest.raises(KeyboardInterrupt):
        make(mirror=mirror, callbacks=interrupt_at(3), **options).train(True)
    shutil.rmtree(folder)
    with pytest.raises(FileExistsError, match="resume_from_checkpoint=True"):
        make(mirror=mirror, **options).train()
    (resumed := make(mirror=mirror, callbacks=interrupt_at(0), **options)).train(True)
    assert_identical(outcome(resumed), outcome(straight))
    there = ckptio.get_filesystem(mirror).ls(mirror, detail=False, refresh=True)
    assert sorted(Path(each).name for each in there) == sorted(os.listdir(folder))
    assert names(folder) == names(tmp_path / "straight")
    assert main(["verify", mirror]) == 0


def test_the_mirrors_copy_replaces_a_damaged_one_and_follows_a_run_back(make, folder, tmp_path):
    make(mirror=(mirror := tmp_path / "mirror")).train()
    flip_a_bit(folder / "checkpoint-4" / "model.safetensors")
    with pytest.warns(UserWarning, match="Skipping checkpoint-4"):
        make(mirror=mirror, callbacks=interrupt_at(3)).train(True)
    assert main(["verify", str(folder)]) == 0
    with pytest.raises(KeyboardInterrupt):
        make(mirror=mirror, callbacks=interrupt_at(2)).train(str(folder / "checkpoint-1"))
    assert [name for name in names(mirror) if "stale" not in name][-1] == "2"


def test_an_outage_warns_and_never_restarts_a_run(make, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(mirroring, "FIRST_RETRY_SECONDS", 0.01)
    remote = Remote(tmp_path / "remote", monkeypatch.setattr)
    remote.is_down = True
    with pytest.raises(OSError, match="does not start from scratch"):
        make(mirror=remote.folder).train(True)
    with pytest.warns(UserWarning, match="not reaching"), pytest.raises(OSError, match="copied"):
        make(mirror=remote.folder).train()
    assert names(folder) == ["1", "2", "3", "4"]
    remote.is_down = False
    make(mirror=remote.folder).train(True)
    assert main(["verify", str(remote.folder / "checkpoint-4")]) == 0


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        (lambda t: setattr(t, "is_fsdp_enabled", True), NotImplementedError, "uses FSDP"),
        (lambda t: setattr(t.args, "deepspeed", "a.json"), NotImplementedError, "uses DeepSpeed"),
        (lambda t: setattr(t.args, "enable_jit_checkpoint", True), ValueError, "stop_signals="),
    ],
)
def test_what_is_not_supported_is_refused_at_once(change, error, text, folder):
    change(trainer := make_trainer(folder))
    with pytest.raises(error, match=text):
        prepare_trainer(trainer)
    assert type(trainer) is transformers.Trainer


def test_bad_arguments_and_a_missing_private_name_are_named(folder, monkeypatch):
    with pytest.raises(TypeError, match="takes a Trainer"):
        prepare_trainer(make_model())
    with pytest.raises(ValueError, match="another folder"):
        prepare_trainer(make_trainer(folder), mirror=folder)
    with pytest.raises(ValueError, match="can be caught"):
        prepare_trainer(make_trainer(folder), stop_signals="SIGTERM")
    monkeypatch.delattr(transformers.Trainer, "_run_epoch")
    with pytest.raises(RuntimeError, match=f"_run_epoch.*{transformers.__version__}"):
        prepare_trainer(make_trainer(folder))


def test_checkpoints_that_the_run_never_saw_are_never_deleted(make, tmp_path, monkeypatch):
    def come_back(state, control):
        remote.is_down = False

    monkeypatch.setattr(mirroring, "FIRST_RETRY_SECONDS", 0.01)
    remote = Remote(tmp_path / "remote", monkeypatch.setattr)
    options = {"mirror": remote.folder, "save_total_limit": 1}
    make(max_steps=1, **options).train(True)
    make(into=tmp_path / "other node", max_steps=5, **options).train(True)
    remote.is_down = True
    with pytest.warns(UserWarning, match="mirror"):
        make(max_steps=3, callbacks=[on(step_end=come_back)], **options).train(True)
    assert names(remote.folder) == ["3", "_kept-1-checkpoint-5"]
