"""A cacher that a release pickled still opens whole. To add this release's: run this file."""

import copy
import pickle

import pytest
import torch
from torch import nn

import statecache
from testkit.compare import assert_identical
from testkit.stored import new_folder, releases

pytestmark = releases("statecache")


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # Most of the stored cachers have cache_dir=".".


def contents():
    base = torch.arange(6.0).view(2, 3)
    return {"weight": base, "bias": base[:, 0]}, [base, base, "text"]


def layer():
    module = nn.Linear(3, 2)
    module.load_state_dict(contents()[0])
    return module


def cacher_of(values, **options):
    cacher = statecache.StateCacher(cache_dir=".", **options)
    for key, value in values.items():
        cacher.store(key, value)
    return cacher


def every_kind():
    """Return values that lead to each kind of reference: a tensor, a storage and a function."""
    tagged = torch.arange(3.0)
    tagged.unit = "m"  # torch pickles a tensor that has attributes through its storage.
    return {
        "module": layer(),
        "tagged": tagged,
        "function": statecache.rollback,
        "cacher": cacher_of({"inner": contents()[0]}),
    }


OPTIONS = {
    "memory": {},
    "disk": {"in_memory": False},
    "spilling": {"max_memory": 30},
    "dill": {"in_memory": False, "pickle_module": "dill"},
    "cloudpickle": {"in_memory": False, "pickle_module": "cloudpickle"},
}


def options_for(mode):
    options = dict(OPTIONS[mode])
    return options | {"pickle_module": pytest.importorskip(options.get("pickle_module", "pickle"))}


@pytest.mark.parametrize("place", ["memory", "disk"])
def test_a_pickled_cacher(place, stored):
    cacher = pickle.loads((stored / f"{place}.pickle").read_bytes())
    assert_identical((cacher.retrieve(0), cacher.retrieve(1)), (contents()[0], contents()[1]))
    cacher.restore(0, layer := torch.nn.Linear(3, 2))
    assert layer.bias.tolist() == [0, 3]
    assert cacher.in_memory == (place == "memory")


@pytest.mark.parametrize("mode", OPTIONS)
def test_a_cacher_with_every_kind_of_value(mode, stored):
    options, expected = options_for(mode), every_kind()
    opened = pickle.loads((stored / f"every-kind-{mode}.pickle").read_bytes())
    for cacher in opened, copy.deepcopy(opened), pickle.loads(pickle.dumps(opened)):
        assert list(cacher) == list(expected)
        assert cacher.pickle_module is options["pickle_module"]
        for key in "module", "tagged":
            assert_identical(cacher.retrieve(key), expected[key])
        assert cacher.retrieve("function") is statecache.rollback
        assert_identical(cacher.retrieve("cacher").retrieve("inner"), contents()[0])
        cacher.restore("module", target := nn.Linear(3, 2))
        assert_identical(target.state_dict(), layer().state_dict())


def test_the_pickled_class_and_function(stored):
    names = pickle.loads((stored / "names.pickle").read_bytes())
    assert names == [statecache.StateCacher, statecache.rollback]


def test_a_cacher_inside_a_torch_checkpoint(stored):
    cacher = torch.load(stored / "checkpoint.pt", weights_only=False)["cacher"]
    assert_identical(cacher.retrieve("best"), contents()[0])


def test_weights_only_opens_a_cacher_only_once_it_is_allowed(stored):
    with pytest.raises(pickle.UnpicklingError, match="StateCacher"):
        torch.load(stored / "no-tensors.pt", weights_only=True)
    allowed = [statecache.StateCacher, (statecache.StateCacher, "statecache._cacher.StateCacher")]
    with torch.serialization.safe_globals(allowed):
        cacher = torch.load(stored / "no-tensors.pt", weights_only=True)["cacher"]
    assert cacher.retrieve("best") == {"epoch": 3}


def write(folder):
    for place in "memory", "disk":
        cacher = cacher_of(dict(enumerate(contents())), in_memory=place == "memory")
        (folder / f"{place}.pickle").write_bytes(pickle.dumps(cacher))
    for mode in OPTIONS:
        cacher = cacher_of(every_kind(), **options_for(mode))
        (folder / f"every-kind-{mode}.pickle").write_bytes(pickle.dumps(cacher))
    names = [statecache.StateCacher, statecache.rollback]
    (folder / "names.pickle").write_bytes(pickle.dumps(names))
    torch.save({"cacher": cacher_of({"best": contents()[0]})}, folder / "checkpoint.pt")
    torch.save({"cacher": cacher_of({"best": {"epoch": 3}})}, folder / "no-tensors.pt")


if __name__ == "__main__":
    write(new_folder(statecache))
