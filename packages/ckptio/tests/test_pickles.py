"""A pickled public object names only public paths, so that private modules can move."""

import copy
import pickle
import random

import pytest
import torch

import ckptio
import ckptio.distributed
import ckptio.lightning
from testkit.stored import private_names_in


@pytest.mark.parametrize("module", [ckptio, ckptio.distributed, ckptio.lightning])
def test_classes_and_functions(module):
    exports = [getattr(module, name) for name in module.__all__]
    assert private_names_in(pickle.dumps(exports)) == set()
    assert pickle.loads(pickle.dumps(exports)) == exports


def test_objects_that_have_been_used(path):
    manager = ckptio.CheckpointManager(path.parent, per_rank=["n"])
    manager.save(1, {"n": 1}, {"loss": 0.5})
    plugin = ckptio.lightning.CheckpointIO(background=True)
    plugin.save_checkpoint({}, path)
    verification = ckptio.verify(path)
    path.write_bytes(b"")
    with pytest.raises(ckptio.CorruptCheckpointError) as caught:
        ckptio.load(path)
    rng, callback = ckptio.RNGState(random.Random()), ckptio.lightning.ExactResume()
    manager.wait()
    objects = [manager, plugin, verification, caught.value, rng, callback]
    assert private_names_in(pickle.dumps(objects)) == set()


class NamedManager(ckptio.CheckpointManager):
    def __init__(self, directory, name):
        super().__init__(directory, keep_last=1)
        self.name = name


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda obj: pickle.loads(pickle.dumps(obj))])
def test_a_copy_of_a_manager_goes_on_where_it_was(clone, path, monkeypatch):
    monkeypatch.chdir(path.parent)
    manager = NamedManager("steps", "mine")
    manager.save(5, {})
    monkeypatch.chdir("..")
    with clone(manager) as cloned:
        with pytest.raises(ValueError, match="before step 5"):
            cloned.save(4, {})
        manager.wait()
        cloned.save(6, {})
    assert (cloned.name, manager.steps()) == ("mine", [6])


def test_weights_only_still_refuses_an_object_that_was_not_allowed(path):
    torch.save(ckptio.RNGState(), path)
    with pytest.raises(pickle.UnpicklingError, match=r"safe_globals\(\[ckptio\.RNGState\]\)"):
        ckptio.load(path)
    with torch.serialization.safe_globals([ckptio.RNGState]):
        assert type(ckptio.load(path)) is ckptio.RNGState
