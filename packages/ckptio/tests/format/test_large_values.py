"""Bytes, strings and arrays lie inside the pickle, and may be as large as any tensor."""

import json
import random
import sys

import pytest
import torch

import ckptio
from ckptio._cli import main
from ckptio._format.pickles import scan
from testkit.archives import damage_record, rezip
from testkit.bench import extra_memory, peak_anonymous_memory
from testkit.compare import assert_identical

SIZE = 60_000_000
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads the kernel's count of memory")


def torchs_peak(job):
    """Ask the kernel, as sampling may miss a short peak. Dropping the result makes it count."""
    return extra_memory(lambda: job() is None)


@pytest.mark.slow
@on_linux
@pytest.mark.parametrize("legacy", [False, True])
def test_reading_takes_no_more_memory_than_torch_and_verify_hardly_any(legacy, path):
    state = {"blob": random.Random(0).randbytes(SIZE), "w": torch.ones(3)}
    torch.save(state, path, _use_new_zipfile_serialization=not legacy)
    limit = torchs_peak(lambda: torch.load(path)) + 20e6
    assert peak_anonymous_memory(lambda: ckptio.verify(path)) < 45e6
    for read in (
        lambda: ckptio.load(path),
        lambda: ckptio.load(path, keys=["w"]),
        lambda: ckptio.load(path, keys=["blob"]),
        lambda: main(["inspect", str(path)]),
    ):
        assert peak_anonymous_memory(read) < limit


@pytest.mark.slow
@on_linux
def test_saving_an_array_takes_no_more_memory_than_torch(path):
    array = pytest.importorskip("numpy").random.default_rng(0).random(SIZE // 8)
    state = {"array": array, "w": torch.ones(3)}
    limit = torchs_peak(lambda: torch.save(state, path)) + 20e6
    assert peak_anonymous_memory(lambda: ckptio.save(state, path)) < limit
    assert peak_anonymous_memory(lambda: ckptio.save_async(state, path).result()) < limit
    ckptio.release_buffers()


@pytest.mark.parametrize("protocol", [1, 2, 4, 5])
def test_large_values_are_chosen_converted_and_compared(protocol, path, capsys):
    blob, text = random.Random(0).randbytes(1_100_000), "é" * 600_000
    state = {"a": [blob, text, blob], "w": torch.ones(3), "b": bytearray(blob)}
    torch.save(state, path, pickle_protocol=protocol)
    part = ckptio.load(path, keys=["a", "w"], weights_only=False)
    assert_identical(part, {"a": state["a"], "w": state["w"]})
    assert part["a"][0] is part["a"][2]
    assert main(["convert", str(path), str(copy := path.with_name("copy.pt"))]) == 0
    assert torch.load(copy, weights_only=False)["b"] == blob
    assert main(["diff", str(path), str(copy)]) == 0
    torch.save(state | {"a": [blob, text[:-1] + "è", blob]}, copy, pickle_protocol=protocol)
    assert main(["diff", str(path), str(copy)]) == 1
    capsys.readouterr()
    assert main(["inspect", "--json", str(path)]) == 0
    assert len(output := capsys.readouterr().out) < 2000
    assert json.loads(output)["tensors"] == 1


def test_damage_inside_a_large_value_fails_its_checksum(path):
    ckptio.save("a" * 20_000_000, path)
    damage_record(path, "data.pkl")
    with pytest.raises(ckptio.CorruptCheckpointError, match=r"data\.pkl fails its checksum"):
        ckptio.verify(path)


@pytest.mark.parametrize("protocol", [2, 4])
def test_storages_are_checked_after_more_strings_than_the_scan_keeps(protocol, path, monkeypatch):
    monkeypatch.setattr(scan, "_MEMO_ENTRIES", 5)
    base = torch.ones(4)
    state = [[f"name {n}" for n in range(50)], base, base[1:], torch.ones(2)]
    torch.save(state, path, pickle_protocol=protocol)
    assert ckptio.verify(path).unchecked == 0
    rezip(path, lambda records: records.pop("data/1"))
    with pytest.raises(ckptio.CorruptCheckpointError, match="data/1 is missing"):
        ckptio.verify(path)
