"""A pickled cacher names only public paths and plain data."""

import copy
import io
import os
import pickle

import pytest
import torch
from torch import nn

import statecache
from statecache import StateCacher
from testkit.compare import assert_identical
from testkit.stored import private_names_in
from testkit.zoo import ZOO


def fill(cacher, device):
    (inner := StateCacher()).store("a", torch.ones(2))
    cacher.store("zoo", {kind: build(device) for kind, build in ZOO.items()})
    cacher.store("module", nn.Linear(2, 2, device=device))
    cacher.store("ours", [inner, StateCacher, statecache.rollback])


def assert_names_nothing_private(cacher):
    pickled = pickle.dumps(cacher)
    assert not private_names_in(pickled)
    assert b"statecache._" not in pickled  # This also covers the snapshots' own pickles.
    twin = pickle.loads(pickled)
    assert_identical(twin.retrieve("zoo"), cacher.retrieve("zoo"))
    assert twin.retrieve("ours")[0].retrieve("a").tolist() == [1, 1]


@pytest.mark.parametrize("name", statecache.__all__)
def test_a_public_name_is_pickled_by_its_public_path(name):
    pickled = pickle.dumps(getattr(statecache, name))
    assert not private_names_in(pickled)
    assert pickle.loads(pickled) is getattr(statecache, name)


def test_a_cacher_names_nothing_private(cacher, device):
    assert not private_names_in(pickle.dumps(cacher))
    fill(cacher, device)
    assert_names_nothing_private(cacher)
    with statecache.rollback(nn.Linear(2, 2), cacher=cacher):
        assert_names_nothing_private(cacher)


@pytest.mark.parametrize("name", ["dill", "cloudpickle"])
def test_nor_does_it_with_another_pickle_module(name, device):
    module = pytest.importorskip(name)
    fill(cacher := StateCacher(False, pickle_module=module), device)
    assert_names_nothing_private(cacher)
    assert b"statecache._" not in module.dumps(cacher)


def test_allowing_the_public_class_is_enough_for_weights_only():
    (cacher := StateCacher()).store("a", state := nn.Linear(2, 2).state_dict())
    torch.save(cacher, file := io.BytesIO())
    with pytest.raises(pickle.UnpicklingError, match=r"statecache\.StateCacher"):
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    with torch.serialization.safe_globals([StateCacher]):
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert_identical(loaded.retrieve("a"), state)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


def load_weights_only(cacher, *allowed):
    torch.save(cacher, file := io.BytesIO())
    with torch.serialization.safe_globals([StateCacher, *allowed]):
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_weights_only_covers_the_pickles_inside(protocol, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cacher = StateCacher(False, pickle_protocol=protocol)
    cacher.store("a", MakesAFolder())
    cacher._start_empty = set  # An attribute from the file does not replace a method.
    with pytest.raises(pickle.UnpicklingError, match="mkdir"):
        load_weights_only(cacher)
    assert not os.listdir()


def test_weights_only_opens_what_the_caller_allows(cacher, device):
    cacher.cache_dir = str(cacher.cache_dir)
    cacher.store("layer", layer := nn.Linear(2, 2, device=device))
    cacher.store("data", data := {"steps": {1, 2}, "name": b"a", "w": [layer.weight.detach()]})
    with pytest.raises(pickle.UnpicklingError, match="Linear"):
        load_weights_only(cacher)
    loaded = load_weights_only(cacher, nn.Linear)
    assert_identical(loaded.retrieve("data"), data)
    loaded.restore("layer", target := nn.Linear(2, 2, device=device))
    assert_identical(target.state_dict(), layer.state_dict())


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_keeps_lambdas_and_has_its_own_keys(duplicate):
    (cacher := StateCacher()).store("a", function := lambda: None)
    twin = duplicate(cacher)
    assert vars(twin).keys() == vars(cacher).keys()
    cacher.close()
    assert twin.retrieve("a") is function


def test_a_newer_format_is_refused():
    state = StateCacher().__getstate__() | {"_statecache_version": 3}
    with pytest.raises(ValueError, match=r"format 3.*Upgrade statecache"):
        StateCacher.__new__(StateCacher).__setstate__(state)
