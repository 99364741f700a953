"""torch's modes and environment variables do to ckptio what they do to torch."""

import io
import pickle
import uuid
import warnings
from argparse import Namespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.serialization import skip_data

import ckptio
from testkit.compare import assert_identical


def described(tensor):
    return type(tensor), tensor.shape, tensor.stride(), tensor.dtype, tensor.device


@pytest.mark.parametrize("map_location", [None, "cpu", "meta"])
def test_a_load_under_fake_mode_gives_torchs_fake_tensors(map_location, state, path):
    ckptio.save(state, path)
    with FakeTensorMode():
        ours, theirs = ckptio.load(path, map_location), torch.load(path, map_location)
        assert list(ckptio.load(path, keys=["bias"])) == ["bias"]
    assert isinstance(ours["weight"], FakeTensor)
    assert (described(ours["weight"]), ours["step"]) == (described(theirs["weight"]), 12)


@pytest.mark.parametrize("save", [ckptio.save, lambda *args: ckptio.save_async(*args).result()])
def test_skip_data_leaves_the_values_out(save, path):
    state = {"w": torch.ones(2_000_000), "step": 3}
    with skip_data():
        torch.save(state, expected := path.with_name("torch.pt"))
        for target in (targets := [path, f"memory://{uuid.uuid4()}/a.pt", io.BytesIO()]):
            save(state, target)
    targets[-1].seek(0)
    for target in targets:
        assert_identical(ckptio.load(target), torch.load(expected))
    assert not torch.load(path)["w"].any()
    assert path.stat().st_blocks <= expected.stat().st_blocks + 64


def test_skip_data_can_lay_out_fake_tensors(path):
    with FakeTensorMode():
        fake = torch.nn.Linear(3, 5).state_dict()
    with skip_data(materialize_fake_tensors=True):
        ckptio.save(fake, path)
    assert_identical(ckptio.load(path)["weight"], torch.zeros(5, 3))


def test_a_managers_step_has_its_values_even_under_skip_data(path):
    with ckptio.CheckpointManager(path.parent) as manager, skip_data():
        manager.save(1, {"w": torch.ones(3)})
    assert torch.load(manager.path(1))["w"].all()


def test_turning_the_safe_unpickler_off_by_the_environment_warns(path, monkeypatch):
    ckptio.save(Namespace(a=1), path)
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    with pytest.warns(UserWarning, match="TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD is set") as caught:
        assert ckptio.load(path, weights_only=None).a == 1
    assert caught[0].filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert ckptio.load(path, weights_only=False).a == 1
        with pytest.raises(pickle.UnpicklingError):
            ckptio.load(path)
    monkeypatch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")
    with pytest.raises(RuntimeError, match="both set"):
        ckptio.load(path)
