"""A cacher that a release pickled still opens whole. To add this release's: run this file."""

import pickle

import pytest
import torch

import statecache
from testkit.compare import assert_identical
from testkit.stored import new_folder, releases

pytestmark = releases("statecache")


def contents():
    base = torch.arange(6.0).view(2, 3)
    return {"weight": base, "bias": base[:, 0]}, [base, base, "text"]


@pytest.mark.parametrize("place", ["memory", "disk"])
def test_a_pickled_cacher(place, stored):
    cacher = pickle.loads((stored / f"{place}.pickle").read_bytes())
    assert_identical((cacher.retrieve(0), cacher.retrieve(1)), (contents()[0], contents()[1]))
    cacher.restore(0, layer := torch.nn.Linear(3, 2))
    assert layer.bias.tolist() == [0, 3]
    assert cacher.in_memory == (place == "memory")


if __name__ == "__main__":
    folder = new_folder(statecache)
    for place in "memory", "disk":
        cacher = statecache.StateCacher(in_memory=place == "memory")
        for key, value in enumerate(contents()):
            cacher.store(key, value)
        (folder / f"{place}.pickle").write_bytes(pickle.dumps(cacher))
