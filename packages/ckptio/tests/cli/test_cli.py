"""The `ckptio` command."""

import argparse
import json
import os
import random
from pathlib import Path

import pytest
import safetensors.torch
import torch

import ckptio
import ckptio.distributed
from ckptio._cli import main
from testkit.archives import damage_record, flip_bit, rezip
from testkit.compare import assert_identical
from testkit.kill import run_python
from testkit.zoo import DTYPES, ZOO, random_bits


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def save_legacy(obj, file):
    torch.save(obj, file, _use_new_zipfile_serialization=False)


def test_inspect_shows_the_tree(run):
    weight = torch.ones(100, 30)
    state = {
        "model": {"w": weight, "tied": weight},
        "betas": (0.9, 0.99),
        "args": argparse.Namespace(lr=1),
    }
    torch.save(state, "a.pt")
    assert run("inspect", "a.pt").splitlines() == [
        "a.pt: dict",
        "  model: dict",
        "    w: float32 [100, 30]  12.0 kB",
        "    tied: float32 [100, 30]  12.0 kB",
        "  betas: (0.9, 0.99)",
        "  args: <argparse.Namespace>",
        "    lr: 1",
        "2 tensors, 12.0 kB",
    ]


@pytest.mark.parametrize("save", [torch.save, save_legacy, safetensors.torch.save_file])
def test_inspect_gives_json_and_reads_no_tensor(save, run, web):
    save({"w": torch.ones(1000, 1000, dtype=torch.bfloat16)}, web.folder / "a")
    report = json.loads(run("inspect", "--json", f"{web.url}/a"))
    entry = {"path": ["w"], "dtype": "bfloat16", "shape": [1000, 1000], "nbytes": 2_000_000}
    assert report == {"tensors": 1, "nbytes": 2e6, "entries": [{"path": [], "type": "dict"}, entry]}
    assert web.sent < 6000


@pytest.mark.parametrize("save", [torch.save, save_legacy])
def test_no_command_runs_a_files_code_or_needs_its_classes(save, run):
    looped = [torch.ones(1)]
    looped.append(looped)
    save({"trap": RunsCode(), "module": torch.nn.Linear(1, 2), "looped": looped}, "a.pt")
    output = run("inspect", "a.pt")
    for line in "mkdir>('ran')", "weight: float32 [2, 1]", "1: the same as looped":
        assert line in output
    run("verify", "a.pt")
    run("convert", "a.pt", "b.pt")
    run("convert", "a.pt", "b.safetensors")
    assert run("diff", "a.pt", "b.pt") == ""
    assert not os.path.exists("ran")
    assert ckptio.load("b.pt", weights_only=False)["module"].out_features == 2
    assert os.path.exists("ran")


def test_control_characters_are_escaped(run):
    torch.save({"\x1b[2J\n": torch.ones(1), "text": "\x07\x9b"}, "a.pt")
    torch.save({}, "b.pt")
    for output in (
        run("inspect", "a.pt"),
        run("inspect", "--json", "a.pt"),
        run("diff", "a.pt", "b.pt", status=1),
        run("convert", "a.pt", "c.pt", "--keys", "other", status=2),
    ):
        assert "[2J\\n" in output
        assert output.replace("\n", "").isprintable()


def test_the_whole_zoo_is_shown_compared_and_carried_over(run, device):
    zoo = {kind: build(device) for kind, build in ZOO.items()}
    ckptio.save(zoo, "a.pt")
    assert "torch.uint16: uint16 [33]" in run("inspect", "a.pt")
    run("convert", "a.pt", "b.pt")
    assert_identical(torch.load("b.pt"), zoo)
    assert run("diff", "a.pt", "b.pt") == ""


@pytest.mark.slow
@pytest.mark.compat
def test_mutated_pickles_end_in_a_status_and_no_traceback(run):
    rng = random.Random(0)

    def mutate(records):
        data = bytearray(records["data.pkl"])
        data[rng.randrange(len(data))] = rng.choice([*data, *range(256)])
        records["data.pkl"] = bytes(data)

    state = {"a": torch.ones(2, 3), "b": [argparse.Namespace(c=torch.ones(1, dtype=torch.uint16))]}
    torch.save(state, "good.pt")
    for _ in range(300):
        torch.save(state, "a.pt")
        rezip(Path("a.pt"), mutate)
        for command in ["inspect", "a.pt"], ["diff", "good.pt", "a.pt"], ["verify", "a.pt"]:
            assert main(command) in (0, 1, 2)


def test_diff_says_what_differs_and_by_how_much(run):
    same = {"same": torch.tensor([float("nan")]), "layout": torch.arange(6.0).view(2, 3)}
    torch.save(
        same
        | {
            "w": torch.zeros(2, 2),
            "zero": torch.tensor(0.0),
            "step": 1,
            "gone": 0,
            "shape": torch.ones(1),
            "cast": torch.ones(2),
        },
        "a.pt",
    )
    same["layout"] = same["layout"].t().contiguous().t()
    torch.save(
        same
        | {
            "w": torch.eye(2) * 0.25,
            "zero": torch.tensor(-0.0),
            "step": 2,
            "new": 0,
            "shape": torch.ones(2),
            "cast": torch.ones(2).half(),
        },
        "b.pt",
    )
    assert run("diff", "a.pt", "b.pt", status=1).splitlines() == [
        "w: 2 of 4 elements differ, by at most 0.25",
        "zero: 1 of 1 elements differ, by at most 0",
        "step: 1 -> 2",
        "gone: only in a.pt",
        "shape: float32 [1] -> float32 [2]",
        "cast: float32 [2] -> float16 [2]",
        "new: only in b.pt",
    ]


def test_diff_notices_a_change_in_every_dtype(run):
    for seed in 0, 1:
        torch.save([random_bits(dtype, 40, seed=seed) for dtype in DTYPES], f"{seed}.pt")
    assert run("diff", "0.pt", "1.pt", status=1).count("elements differ") == len(DTYPES)


def test_verify_goes_through_a_folder_and_sets_the_status(run):
    with ckptio.CheckpointManager("run") as manager:
        for step in 1, 2:
            manager.save(step, {"w": torch.ones(9)})
    ckptio.distributed.save({"w": torch.ones(9)}, "run/step-000003")
    assert run("verify", "run").count("ok: ") == 3
    damage_record(Path(manager.path(1)))
    flip_bit(*Path("run/step-000003").glob("shard-*"), 100)
    output = run("verify", "run", status=1)
    assert (output.count("ok: "), output.count("DAMAGED: ")) == (1, 2)
    assert "missing.pt" in run("verify", manager.path(2), "missing.pt", status=2)
    os.mkdir("empty")
    assert "has no file" in run("verify", "empty", status=2)


def test_convert_strips_the_optimizer_and_goes_to_safetensors_and_back(run):
    weights = dict(ZOO["tied weights"]("cpu"), view=torch.eye(3)[1:].t(), half=torch.ones(2).half())
    state = {"epoch": 1, "state_dict": weights, "optimizer": {"a/b": [torch.ones(9999), 7]}}
    torch.save(state, "a.ckpt")
    run("convert", "a.ckpt", "b.ckpt", "--keys", "state_dict", "optimizer/a/b/1")
    assert_identical(torch.load("b.ckpt"), {"state_dict": weights, "optimizer": {"a/b": {1: 7}}})
    assert os.path.getsize("b.ckpt") < 9999
    run("convert", "a.ckpt", "a.safetensors", "--keys", "state_dict")
    run("convert", "a.safetensors", "c.pt")
    expected = {name: w.clone(memory_format=torch.contiguous_format) for name, w in weights.items()}
    for loaded in safetensors.torch.load_file("a.safetensors"), torch.load("c.pt"):
        assert_identical({name: loaded[name].clone() for name in weights}, expected)
    assert "Left out 2 values that are no tensors: epoch" in run(
        "convert", "a.ckpt", "all.safetensors"
    )
    assert "state_dict.0.weight" in safetensors.torch.load_file("all.safetensors")


def test_convert_loses_nothing_silently(run):
    torch.save(
        {"a.b": torch.ones(1), "a": {"b": torch.ones(1)}, "s": torch.eye(2).to_sparse()}, "a.pt"
    )
    assert "--force" in run("convert", "a.pt", "a.pt", status=2)
    assert "same name" in run("convert", "a.pt", "a.safetensors", "--keys", "a.b", "a", status=2)
    assert "no dense tensor" in run("convert", "a.pt", "a.safetensors", "--keys", "s", status=2)
    run("convert", "a.pt", "a.pt", "--force", "--keys", "s")
    assert list(torch.load("a.pt")) == ["s"]


def test_the_commands_take_s3_urls(run, s3):
    bucket = s3.new_bucket()
    ckptio.save({"w": torch.ones(3)}, f"{bucket}/run/a.pt")
    run("convert", f"{bucket}/run/a.pt", f"{bucket}/run/a.safetensors")
    assert run("diff", f"{bucket}/run/a.pt", f"{bucket}/run/a.safetensors") == ""
    assert run("verify", f"{bucket}/run").count("ok: ") == 2


def test_it_runs_as_a_module():
    assert f"ckptio {ckptio.__version__}" in run_python("-m", "ckptio", "--version")


@pytest.mark.parametrize(
    ("code", "size", "dtype", "shown"),
    [
        ("F8_E4M3FNUZ", 8, "float8_e4m3fnuz", "[2, 4]"),
        ("F8_E5M2FNUZ", 8, "float8_e5m2fnuz", "[2, 4]"),
        ("F8_E8M0", 8, "float8_e8m0fnu", "[2, 4]"),
        ("F4", 4, "float4_e2m1fn_x2", "[2, 2]"),
        ("F6_E2M3", 6, "", ""),
    ],
)
def test_inspect_shows_every_dtype_of_safetensors(code, size, dtype, shown, path, capsys):
    header = json.dumps({"w": {"dtype": code, "shape": [2, 4], "data_offsets": [0, size]}}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(range(size)))
    assert main(["inspect", str(path)]) == 0
    is_known, copy = hasattr(torch, dtype), path.with_name("copy.pt")
    assert (f"{dtype} {shown}" if is_known else code) in capsys.readouterr().out
    assert main(["diff", str(path), str(path)]) == 0
    if is_known:
        assert main(["convert", str(path), str(copy)]) == 0
        assert torch.load(copy)["w"].view(torch.uint8).flatten().tolist() == list(range(size))
    else:
        assert main(["convert", str(path), str(copy)]) == 2
        assert "this torch lacks" in capsys.readouterr().err
