"""`keys=` and `mmap=`: reading less than the whole file."""

import argparse
import collections
import pickle
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

import ckptio
from testkit.archives import damage_record, flip_bit, record_spans, rezip
from testkit.compare import assert_identical
from testkit.zoo import ZOO


@pytest.fixture
def checkpoint(device):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(3, 2, device=device)).sum().backward()
    optimizer.step()
    return {"epoch": 3, "state_dict": model.state_dict(), "optimizer": optimizer.state_dict()}


@pytest.mark.parametrize("legacy", [False, True])
def test_the_pruned_tree_keeps_its_subscripts_order_and_metadata(legacy, checkpoint, path):
    torch.save(checkpoint, path, _use_new_zipfile_serialization=not legacy)
    optimizer = checkpoint["optimizer"]
    keys = [("optimizer", "state", 0), "state_dict", ("optimizer", "param_groups", 0, "lr")]
    expected = {
        "state_dict": checkpoint["state_dict"],
        "optimizer": {"state": {0: optimizer["state"][0]}, "param_groups": {0: {"lr": 1e-3}}},
    }
    assert_identical(ckptio.load(path, keys=[*keys, ("state_dict", "0.bias")]), expected)
    part = ckptio.load(path, keys=[("state_dict", "0.bias")])["state_dict"]
    assert (list(part), part._metadata) == (["0.bias"], checkpoint["state_dict"]._metadata)
    assert ckptio.load(path, keys=[]) == {}


def test_each_kind_of_tensor_can_be_chosen_or_left(device, path):
    zoo = {kind: build(device) for kind, build in ZOO.items()}
    ckptio.save({"zoo": zoo, "step": 1}, path)
    assert_identical(ckptio.load(path, keys=["zoo"]), {"zoo": zoo})
    for name, span in record_spans(path).items():
        if name.startswith("data/") and span:
            flip_bit(path, span[0])
    assert ckptio.load(path, keys=["step"]) == {"step": 1}


def test_only_the_chosen_records_are_read_and_they_are_checked(path):
    ckptio.save({"a": torch.ones(3), "b": torch.ones(3)}, path)
    damage_record(path, "data/1")
    assert list(ckptio.load(path, keys=["a"])) == ["a"]
    with pytest.raises(ckptio.CorruptCheckpointError, match="data/1"):
        ckptio.load(path, keys=["b"])


def test_a_blocked_class_matters_only_if_it_is_chosen(path):
    ckptio.save({"w": torch.ones(1), "args": argparse.Namespace(a=1)}, path)
    assert list(ckptio.load(path, keys=["w"])) == ["w"]
    with pytest.raises(pickle.UnpicklingError, match=r"argparse\.Namespace"):
        ckptio.load(path, keys=["args"])


class WithKeywords:
    def __new__(cls, *, size):
        return super().__new__(cls)

    def __init__(self, *, size):
        self.size = size

    def __getnewargs_ex__(self):
        return (), {"size": self.size}


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_trusted_objects_of_any_class_come_through_whole(protocol, path):
    module = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU())
    odd = [np.arange(3), b"x", {1, 2}, collections.deque([1]), WithKeywords(size=2), torch.int8]
    state = {"module": module, "odd": odd, "weight": module[0].weight}
    torch.save(
        state | {"by name": collections.defaultdict(list, a=1, b=2)}, path, pickle_protocol=protocol
    )
    loaded = ckptio.load(path, keys=[*state, ("by name", "b")], weights_only=False)
    assert_identical(loaded, state | {"by name": {"b": 2}})
    assert loaded["weight"] is loaded["module"][0].weight


def test_safetensors_takes_keys(path):
    safetensors.torch.save_file({"a": torch.ones(1), "b": torch.ones(2)}, path)
    assert_identical(ckptio.load(path, keys=["b"]), {"b": torch.ones(2)})


@pytest.mark.parametrize(
    ("keys", "error", "match"),
    [
        ("state_dict", TypeError, r"keys=\['state_dict'\]"),
        ([["optimizer", "state"]], TypeError, "must be a tuple"),
        (["statedict"], KeyError, r"has \['epoch', 'state_dict', 'optimizer'\].*mean 'state_dict'"),
        ([("optimizer", "state", "0")], KeyError, r"\['state'\] has no key '0'.*\[0, 1, 2, 3\]"),
        ([("epoch", 1)], KeyError, r"\['epoch'\] has no keys"),
    ],
)
def test_bad_keys_are_explained(keys, error, match, checkpoint, path):
    ckptio.save(checkpoint, path)
    with pytest.raises(error, match=match):
        ckptio.load(path, keys=keys)


def test_a_mapped_load_gives_the_same_and_never_writes_back(device, path):
    zoo = {kind: build(device) for kind, build in ZOO.items()}
    ckptio.save(zoo, path)
    loaded = ckptio.load(path, mmap=True)
    assert_identical(loaded, zoo)
    loaded["transposed"].zero_()
    assert_identical(
        ckptio.load(path, mmap=True, keys=["transposed"]), {"transposed": zoo["transposed"]}
    )
    ckptio.save("something else", path)
    assert_identical(loaded["large"], zoo["large"])


def test_mapped_tensors_are_the_files_own_bytes_and_checked_only_on_request(path):
    ckptio.save(torch.zeros(3, dtype=torch.uint8), path)
    mapped = ckptio.load(path, mmap=True)
    damage_record(path)
    assert mapped.tolist() == ckptio.load(path, mmap=True).tolist() == [0, 0, 1]
    with pytest.raises(ckptio.CorruptCheckpointError):
        ckptio.load(path, mmap=True, verify=True)


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_what_cannot_be_mapped_is_read(method, checkpoint, path):
    ckptio.save(checkpoint, path)
    rezip(path, method=method)
    loaded = ckptio.load(path, mmap=True)
    assert_identical(loaded, checkpoint)
    assert {tensor.data_ptr() % 16 for tensor in loaded["state_dict"].values()} == {0}
