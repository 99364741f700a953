"""`ckptio export`, and the other commands on another tool's checkpoints."""

import json
import os

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import ckptio
import ckptio.distributed
from ckptio._cli import main
from testkit.compare import assert_identical

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
INDEX = "model.safetensors.index.json"


def weights(seed=0):
    torch.manual_seed(seed)
    return dict(nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Linear(16, 8)).state_dict())


def run(*arguments):
    return main(list(map(str, arguments)))


def exported(folder):
    """Read the folder with the safetensors library, as its index lists it."""
    weight_map = json.loads((folder / INDEX).read_text())["weight_map"]
    files = {name: safetensors.torch.load_file(folder / name) for name in set(weight_map.values())}
    assert sum(map(len, files.values())) == len(weight_map)
    return {name: files[file][name].clone() for name, file in weight_map.items()}


def in_a_run(tensors, path):
    with ckptio.CheckpointManager(path) as manager:
        manager.save(1, {"model": weights(5)})
        manager.save(2, {"model": tensors, "step": 2})


SOURCES = {
    "file": lambda tensors, path: torch.save({"epoch": 1, "state_dict": tensors}, path),
    "safetensors": safetensors.torch.save_file,
    "run": in_a_run,
    "sharded": lambda tensors, path: ckptio.distributed.save({"model": tensors}, path),
    "dcp": lambda tensors, path: dcp.save(tensors | {"loader": {"at": 3}}, checkpoint_id=path),
}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize("source", SOURCES)
def test_every_source_becomes_shards_without_the_wrappers_prefixes(source, path, out, monkeypatch):
    monkeypatch.setattr("ckptio._moving.export._SLAB_BYTES", 200)
    SOURCES[source]({f"module._orig_mod.{name}": each for name, each in weights().items()}, path)
    assert run("export", path, out, "--max-shard-size", "1kB") == 0
    assert_identical(dict(sorted(exported(out).items())), dict(sorted(weights().items())))
    assert len(list(out.glob("model-0000?-of-0000?.safetensors"))) >= 2
    assert run("verify", out) == 0


def test_a_part_that_is_really_called_module_keeps_its_name(path, out):
    tensors = {"module.weight": torch.ones(2), "head.module.weight": torch.zeros(2)}
    torch.save(tensors, path)
    assert run("export", path, out) == 0
    assert_identical(exported(out), tensors)


def test_convert_drops_the_prefixes_too(path, tmp_path):
    torch.save({"model": {"module.0._orig_mod.weight": torch.ones(2)}}, path)
    assert run("convert", path, tmp_path / "a.safetensors", "--keys", "model") == 0
    assert list(safetensors.torch.load_file(tmp_path / "a.safetensors")) == ["0.weight"]


def test_dtype_casts_only_floats_and_step_and_key_choose(path, out):
    with ckptio.CheckpointManager(path) as manager:
        manager.save(1, {"model": weights(1), "ema": weights()})
        manager.save(2, {"model": weights(2), "ema": weights(3)})
    assert run("export", path, out) == 2
    assert run("export", path, out, "--step", 1, "--key", "ema", "--dtype", "bf16") == 0
    cast = {k: v.bfloat16() if v.is_floating_point() else v for k, v in weights().items()}
    assert_identical(exported(out), cast)
    assert sorted(os.listdir(out)) == ["model.safetensors", INDEX]


@pytest.mark.parametrize(
    ("size", "files"),
    [("5GB", 1), ("1.5 GiB", 1), ("2g", 1), ("1e9", 1), ("1KiB", 2), ("1024", 2), ("1B", 9)],
)
def test_sizes_are_read_as_people_type_them(size, files, path, out):
    torch.save(weights(), path)
    assert run("export", path, out, "--max-shard-size", size) == 0
    assert len(list(out.glob("*.safetensors"))) == files


@pytest.mark.parametrize("option", ["--max-shard-size=0", "--max-shard-size=1,5GB", "--dtype=int8"])
def test_a_bad_option_is_named_and_nothing_is_written(option, path, out, capsys):
    torch.save(weights(), path)
    assert run("export", path, out, option) == 2
    assert option.partition("=")[0] in capsys.readouterr().err
    assert not out.exists()


@pytest.mark.parametrize("first", ["1kB", "1GB"])
@pytest.mark.parametrize("second", ["1kB", "1GB"])
def test_the_old_weights_stay_until_the_new_ones_are_whole(first, second, path, out):
    torch.save(weights(1), path)
    run("export", path, out, "--max-shard-size", first)
    (out / "config.json").write_text("{}")
    before = {file.name: file.read_bytes() for file in out.iterdir()}
    tensors = weights() | {"2.bias": torch.full([8], 1234.5)}
    torch.save(tensors, path)
    path.write_bytes(path.read_bytes().replace(tensors["2.bias"].numpy().tobytes(), bytes(32)))
    assert run("export", path, out, "--max-shard-size", second) == 2
    assert {file.name: file.read_bytes() for file in out.iterdir()} == before
    torch.save(tensors, path)
    assert run("export", path, out, "--max-shard-size", second) == 0
    assert_identical(exported(out), tensors)
    listed = json.loads((out / INDEX).read_text())["weight_map"].values()
    assert set(os.listdir(out)) == {"config.json", INDEX, *listed}


def test_an_export_never_replaces_its_source(path, out, capsys):
    torch.save(weights(), path)
    run("export", path, out)
    assert run("export", out, out, "--dtype", "bf16") == 2
    assert "its own source" in capsys.readouterr().err
    assert_identical(exported(out), weights())


def test_the_other_commands_take_the_same_sources(path, out, tmp_path, capsys):
    dcp.save(weights(), checkpoint_id=path)
    run("export", path, out, "--max-shard-size", "1kB")
    assert run("diff", path, out) == run("verify", path) == run("inspect", out) == 0
    assert "2.weight: float32 [8, 16]" in capsys.readouterr().out
    for source in path, out:
        assert run("convert", source, tmp_path / "whole.pt", "--force") == 0
        assert_identical(dict(torch.load(tmp_path / "whole.pt")), weights())
    (out / "model-00002-of-00002.safetensors").unlink()
    assert run("verify", out) == 1
    assert "model-00002-of-00002.safetensors is missing" in capsys.readouterr().out
