"""The command on a run's folder, on sharded steps and on frozen parameters."""

import json
import math
import os
import re
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import ckptio
import ckptio.distributed
from testkit.archives import damage_record
from testkit.compare import assert_identical
from testkit.kill import run_python

pytestmark = pytest.mark.filterwarnings("ignore:Step .* has NaN")


@pytest.fixture
def model(run):
    """It has trained in the folder `a`, and went NaN in step 5."""
    model = nn.Sequential(nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 1))
    options = {"keep_last": 1, "keep_every": 3, "keep_best": 1, "monitor": "loss"}
    with ckptio.CheckpointManager("a", frozen_once=True, **options) as manager:
        for step in range(1, 6):
            model[1].bias.data.fill_(math.nan if step == 5 else step)
            manager.save(step, {"model": model}, {"loss": abs(step - 2) / 4})
        manager.add_metrics(4, {"acc\x1b": 0.9})
    return model


def test_ls_says_why_each_step_is_kept(run, model):
    os.utime("a/step-000002.pt", (0, time.time() - 3 * 3600))
    heading, *rows, frozen = run("ls", "a").splitlines()
    assert heading.split() == ["step", "age", "size", "kept", "as", "metrics"]
    assert [" ".join(row.split()[5:]) for row in rows] == [
        "best loss=0",
        "milestone loss=0.25",
        r"last good loss=0.5 acc\x1b=0.9",
        "last loss=0.75 (NaN in weights)",
    ]
    assert rows[0].split()[:3] == ["2", "3", "h"]
    assert frozen.startswith("frozen-")
    listed = json.loads(run("ls", "a", "--json"))
    assert listed["steps"][-1] == {
        "step": 5,
        "name": "step-000005.pt",
        "kept_as": ["last"],
        "nan_in": ["weights"],
        "metrics": {"loss": 0.75},
        "frozen": listed["frozen"][0]["name"],
        "modified": os.path.getmtime("a/step-000005.pt"),
        "nbytes": os.path.getsize("a/step-000005.pt"),
    }


def test_ls_shows_what_it_cannot_read_and_explains_a_wrong_path(run):
    ckptio.save({}, "a/step-000001.pt")
    Path("a/step-000002.pt").write_text("")
    kept = [row["kept_as"] for row in json.loads(run("ls", "a", "--json"))["steps"]]
    assert kept == [["not a manager's"], ["unreadable"]]
    assert "has no steps" in run("ls", ".")
    assert "does not exist" in run("ls", "b", status=2)
    assert "use inspect" in run("ls", "a/step-000001.pt", status=2)


@pytest.mark.parametrize("arguments", [["ls", "a"], ["--help"], ["convert", "--help"]])
def test_ls_and_help_do_not_import_torch(arguments, model):
    ckptio.distributed.save({"w": torch.ones(1)}, "a/step-000009")
    imported = run_python("-X", "importtime", "-m", "ckptio", *arguments)
    assert " ckptio._cli" in imported
    assert not re.search(r"\| +torch$", imported, re.MULTILINE)


def test_inspect_takes_the_newest_step_or_the_one_named(run, model):
    assert "step-000005.pt: dict" in run("inspect", "a")
    assert run("inspect", "a", "--step", 4, "--depth", 1).splitlines() == [
        "a/step-000004.pt: dict",
        "  model: OrderedDict  4 tensors, 64 B",
        r"metrics: loss=0.5 acc\x1b=0.9",
        "4 tensors, 64 B",
    ]
    shown = json.loads(run("inspect", "a", "--json", "--depth", 0))
    assert (len(shown["entries"]), shown["metrics"]) == (1, {"loss": 0.75})
    assert "no step 1; it has [2, 3, 4, 5]" in run("inspect", "a", "--step", 1, status=2)
    assert "needs a run's folder" in run("inspect", "a/step-000004.pt", "--step", 4, status=2)
    assert "no steps" in run("inspect", ".", status=2)


def test_convert_makes_one_whole_file_and_diff_compares_steps(run, model):
    run("convert", "a", "whole.pt", "--step", 4)
    model[1].bias.data.fill_(4)
    assert_identical(torch.load("whole.pt"), {"model": model.state_dict()})
    assert run("diff", "whole.pt", "a", "--step", 4) == run("diff", "a", "a", "--step", 3) == ""
    changed = run("diff", "a", "a", "--step", 2, "--step", 4, status=1)
    assert changed == "model/1.bias: 1 of 1 elements differ, by at most 2\n"
    assert "at most once" in run("diff", "whole.pt", "whole.pt", "--step", 4, status=2)


def test_a_sharded_step_converts_to_what_was_saved(run):
    odd = {"byte": torch.ones(3).to(torch.float8_e5m2), "scalar": torch.tensor(2), "n": 5}
    state = {"w": torch.randn(4, 3).bfloat16(), "more": [odd, torch.ones(0, 2)], "text": "é"}
    ckptio.distributed.save(state, "a/step-000001")
    run("convert", "a/step-000001", "whole.pt")
    assert_identical(torch.load("whole.pt"), state)
    assert run("diff", "a", "whole.pt") == ""
    assert "w: bfloat16 [4, 3]" in run("inspect", "a")


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_verify_descends_and_accepts_torchscript(run, model):
    ckptio.distributed.save({"w": torch.ones(1)}, "b/c/sharded")
    torch.jit.save(torch.jit.script(nn.Linear(40, 40)), "b/c/scripted.pt")
    os.symlink("..", "b/up")
    assert run("verify", ".").count("ok: ") == 7
    damage_record(Path("b/c/scripted.pt"))
    assert "DAMAGED: b/c/scripted.pt" in run("verify", "b/c", status=1)


@pytest.mark.parametrize("harm", [damage_record, os.remove])
def test_verify_checks_the_shared_file_of_a_step(harm, run, model):
    harm(*Path("a").glob("frozen-*"))
    assert run("verify", "a/step-000004.pt", status=1).startswith("DAMAGED: a/step-000004.pt")
