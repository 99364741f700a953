"""A resumed run compares its first steps with the old run's, and the manager counts its costs."""

import contextlib
import copy
import gc
import json
import logging
import random
import shutil
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import ckptio
from ckptio._cli import main
from testkit.compare import assert_identical
from testkit.kill import run_python

pytestmark = pytest.mark.filterwarnings("error::UserWarning:ckptio", "ignore:.*fork")
SECRET = 1234.5


class Rows(Dataset):
    def __init__(self, seed):
        self.rows = torch.randn(64, 4, generator=torch.Generator().manual_seed(seed))
        self.rows[:, 0] = SECRET
        self.scale = 1.0

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] * self.scale


def ahead(loader):
    """Hold one batch in advance, as a prefetcher does."""
    batches = iter(loader)
    previous = next(batches, None)
    for batch in batches:
        yield previous
        previous = batch


@pytest.fixture
def train(tmp_path, device):
    def train(until, mistake="", *, save_at=5, lr=0.01, data=0, workers=0, after=None, **options):
        """Save after one batch, and stop after another. `mistake` names what the script forgets."""
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.1), nn.Linear(8, 1)).to(device)
        teacher = copy.deepcopy(model).eval().requires_grad_(False)
        optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
        loader = DataLoader(rows := Rows(data), 4, shuffle=True, num_workers=workers)
        loader = loader if mistake == "loader" else ckptio.ResumableLoader(loader)
        counts = {"annealing": 0}
        state = {"model": model, "optimizer": optimizer, "loader": loader}
        state |= {"teacher": teacher, "counter": counts}
        state.pop({"rate": "counter"}.get(mistake, mistake), None)
        with ckptio.CheckpointManager(tmp_path / "run", **options) as manager:
            step = manager.restore(state) or 0
            if after and step:
                after(optimizer)
            first = 0 if mistake in ("enumerate", "loader") else loader.position
            batches = ahead(loader) if mistake == "prefetcher" else loader
            for number, batch in enumerate(batches, first):
                counts["annealing"] += 1
                inputs = batch[:, 1:].to(device)
                weight = 0.2 * counts["annealing"] * (mistake != "rate")
                (model(inputs) - teacher(inputs) - 1 - weight).square().mean().backward()
                if mistake == "rate":
                    optimizer.param_groups[0]["lr"] = lr / counts["annealing"]
                if mistake != "enumerate" or number % 2:
                    optimizer.step()
                    optimizer.zero_grad()
                for own, other in zip(teacher.parameters(), model.parameters(), strict=True):
                    own.lerp_(other.detach(), 0.1)
                step += 1
                if mistake == "dataset" and step == 2:
                    rows.scale = 2.0
                if step == save_at:
                    manager.save(step, state)
                if step == until:
                    break
        train.weights = model.state_dict()
        return manager.stats()

    return train


def witnesses(folder):
    return sorted((folder / ".ckptio").glob("witness-*"))


@pytest.mark.parametrize("killed_at", [6, 7, 12])
def test_a_right_resume_is_identical_and_says_so_once(killed_at, train, caplog):
    assert train(killed_at)["resume"] is None
    with caplog.at_level(logging.INFO, "ckptio"):
        assert train(12)["resume"] == "identical"
    *_, restored, verdict = caplog.messages
    assert "Restored step 5" in restored
    assert "resume from step 5 is identical" in verdict


@pytest.mark.parametrize(
    ("mistake", "first_difference"),
    [
        ("counter", r"step 1 after it, the gradients differ.*that of model\.2\..*a counter"),
        ("teacher", "the gradients differ.*a second model"),
        ("loader", "torch's generator has another state.*a shuffling loader"),
        ("prefetcher", "the loader is at batch 8 of epoch 0, and was at batch 7.*prefetcher"),
        ("enumerate", "the loader is at batch 7 of epoch 0, and was at batch 6.*enumerate"),
        ("dataset", "batch 6 of epoch 0 has other contents.*made to the dataset"),
        ("rate", r"the learning rates are \[0\.01\], and were \[0\.0016"),
    ],
)
def test_a_mistake_gets_one_warning_that_names_the_first_difference(
    mistake, first_difference, train
):
    train(12, mistake)
    with pytest.warns(
        UserWarning, match=f"from step 5 is not the old run.*{first_difference}"
    ) as caught:
        assert train(12, mistake)["resume"] == "different"
    assert len(caught) == 1


def test_changed_data_is_found(train):
    train(12)
    with pytest.warns(UserWarning, match="batch 6 of epoch 0 has other contents"):
        train(12, data=1)


def test_an_optimizer_that_steps_otherwise_is_found(train):
    train(12)
    with pytest.warns(UserWarning, match="the updates differ"):
        train(12, after=lambda optimizer: optimizer.param_groups[0].update(weight_decay=0.5))


def test_a_draw_that_training_does_not_depend_on_is_no_difference(train):
    train(12)
    assert train(12, after=lambda optimizer: random.random())["resume"] == "identical"


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        ({"until": 5}, {}, "no record of a next step"),
        ({}, {"lr": 0.02}, "the optimizer's settings have changed"),
        ({}, {"workers": 1}, "the number of workers has changed"),
    ],
)
def test_what_cannot_be_compared_is_unchecked(first, second, reason, train, caplog):
    train(**{"until": 12} | first)
    with caplog.at_level(logging.INFO, "ckptio"):
        assert train(12, **second)["resume"] == "unchecked"
    assert [each for each in caplog.messages if "is unchecked" in each and reason in each]


@pytest.mark.parametrize("harm", [lambda data: b"", lambda data: data[:200] + b"x" + data[201:]])
def test_a_damaged_witness_only_means_unchecked(harm, train, tmp_path):
    train(12)
    (file,) = witnesses(tmp_path / "run")
    file.write_bytes(harm(file.read_bytes()))
    assert train(12)["resume"] == "unchecked"


def test_the_witness_of_another_save_of_that_step_is_not_used(train, tmp_path):
    train(12, data=1)
    (tmp_path / "run" / "step-000005.pt").unlink()
    train(5)
    assert train(12)["resume"] == "unchecked"


def test_a_new_machine_finds_the_witness_in_the_mirror(train, tmp_path, capsys):
    train(12, mirror=tmp_path / "mirror")
    shutil.rmtree(tmp_path / "run")
    assert train(12, mirror=tmp_path / "mirror")["resume"] == "identical"
    assert main(["ls", str(tmp_path / "mirror")]) == 0
    assert "Resumed from step 5, 0 s ago: identical" in capsys.readouterr().out


def test_ls_shows_each_resume(train, tmp_path, capsys):
    train(12)
    train(12)
    with pytest.warns(UserWarning, match="not the old run"):
        train(12, data=1)
    assert main(["ls", "--json", str(tmp_path / "run")]) == 0
    resumes = json.loads(capsys.readouterr().out)["resumes"]
    assert [(each["step"], each["verdict"]) for each in resumes] == [
        (5, "identical"),
        (5, "different"),
    ]


def test_the_check_changes_no_result(train):
    train(12, save_at=None)
    expected = train.weights
    for _ in range(2):
        train(12)
        assert_identical(train.weights, expected)


def step_of(parameters, optimizer):
    sum(each.square().sum() for each in parameters).backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize("count", [1, 150, 5000])
def test_a_witness_is_small_and_goes_with_its_step(count, tmp_path, device):
    model = nn.ParameterList(
        torch.randn(64, dtype=torch.float64, device=device) for _ in range(count)
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with ckptio.CheckpointManager(tmp_path, keep_last=2) as manager:
        for step in range(1, 7):
            step_of(model, optimizer)
            if step <= 3:
                manager.save(step, {"model": model, "optimizer": optimizer})
    assert [each.name.split("-")[1] for each in witnesses(tmp_path)] == ["2", "3"]
    assert all(each.stat().st_size < 100_000 for each in witnesses(tmp_path))


def test_a_witness_has_no_samples_contents(train, tmp_path):
    train(12)
    (file,) = witnesses(tmp_path / "run")
    assert torch.tensor(SECRET).numpy().tobytes() not in file.read_bytes()
    assert str(SECRET) not in repr(torch.load(file))


def test_a_folder_that_takes_no_witness_does_not_disturb_the_run(train, disk):
    disk.only, disk.failures = "witness", 99
    assert train(12)["saves"] == 1
    assert disk.failures < 99


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def test_bfloat16_on_another_number_of_threads_is_quiet(tmp_path):
    def train(count):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 1))
        optimizer = torch.optim.AdamW(model.parameters())
        state = {"model": model, "optimizer": optimizer}
        with threads(count), ckptio.CheckpointManager(tmp_path) as manager:
            for step in range((manager.restore(state) or 0) + 1, 7):
                with torch.autocast("cpu", torch.bfloat16):
                    model(torch.randn(1024, 64)).float().square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                if step == 2:
                    manager.save(step, state)
        return manager.stats()["resume"]

    train(1)
    assert train(3) == "close"


@pytest.mark.slow
def test_on_many_ranks_each_is_checked_and_named(tmp_path):
    output = run_python(Path(__file__).with_name("checked_runs.py"), tmp_path)
    assert "On rank 1, the resume from step 2 is not the old run" in output
    assert "batch 3 of epoch 0 has other contents" in output


def test_each_save_is_logged_and_counted(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "ckptio"), ckptio.CheckpointManager(tmp_path) as manager:
        for step in 1, 2:
            manager.save(step, {"weights": torch.zeros(500_000)})
    stats = manager.stats()
    assert (stats["saves"], stats["resume"]) == (2, None)
    assert stats["bytes"] == sum(each.stat().st_size for each in tmp_path.iterdir())
    assert stats["pause_seconds"] > 0 < stats["write_seconds"]
    assert [each.partition(", with a pause of")[0] for each in caplog.messages] == [
        f"Saved step {step} to {tmp_path}/step-00000{step}.pt: 2.0 MB" for step in (1, 2)
    ]


@pytest.mark.parametrize("steps", [0, 1])
def test_an_open_witness_keeps_no_model_alive(steps, tmp_path):
    model = nn.ParameterList([torch.ones(4)])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with ckptio.CheckpointManager(tmp_path, background=False) as manager:
        manager.save(1, {"model": model, "optimizer": optimizer})
        for _ in range(steps):
            step_of(model, optimizer)
        weight = weakref.ref(model[0])
        del model, optimizer
        gc.collect()
        gc.collect()
        assert weight() is None


def test_a_group_that_is_added_between_two_close_saves_is_witnessed(tmp_path):
    def train():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model[1].parameters(), 0.1)
        state = {"model": model, "optimizer": optimizer}
        with ckptio.CheckpointManager(tmp_path) as manager:
            if manager.steps():
                optimizer.add_param_group({"params": model[0].parameters()})
            for step in range((manager.restore(state) or 0) + 1, 7):
                model.zero_grad()
                model(torch.randn(2)).sum().backward()
                optimizer.step()
                if step == 3:
                    optimizer.add_param_group({"params": model[0].parameters()})
                if step in (2, 3):
                    manager.save(step, state)
        return manager.stats()["resume"]

    assert [train(), train()] == [None, "identical"]
