"""Each stored version of a ResumableLoader's state goes on with the batches that followed it then.

To add the current version's: run this file.
"""

import random
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

import ckptio
from testkit.stored import STORED, releases

pytestmark = [
    releases("loader"),
    pytest.mark.compat,
    pytest.mark.filterwarnings("error::UserWarning"),
]


class Noisy(Dataset):
    def __init__(self):
        self.rng = random.Random()

    def __len__(self):
        return 50

    def __getitem__(self, index):
        draws = random.random(), np.random.rand(), torch.randint(1000, ()).item()
        return index, self.rng.random(), *draws


class Stream(IterableDataset):
    def __init__(self):
        self.samples, self.done = Noisy(), 0

    def __iter__(self):
        while self.done < 50:
            self.done += 1
            yield self.samples[self.done]
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class Replayed(IterableDataset):
    def __iter__(self):
        return iter(torch.randperm(50).tolist())


def build(name):
    dataset = {"stream": Stream, "replayed": Replayed}.get(name, Noisy)()
    options = {
        "shuffled": {"shuffle": True},
        "generator": {"shuffle": True, "generator": torch.Generator()},
        "ranked": {"sampler": DistributedSampler(range(50), 2, 1)},
    }
    return ckptio.ResumableLoader(DataLoader(dataset, 2, collate_fn=list, **options.get(name, {})))


NAMES = "shuffled", "generator", "ranked", "stream", "replayed"


@pytest.mark.parametrize("name", NAMES)
def test_a_state_goes_on_with_the_same_batches(stored, name):
    saved = torch.load(stored / "states.pt")[name]
    (loader := build(name)).load_state_dict(saved["state"])
    assert [list(loader), list(loader)] == saved["batches"]


def write():
    saved = {}
    for name in NAMES:
        list(loader := build(name))
        list(islice(loader, 11))
        saved[name] = {"state": loader.state_dict(), "batches": [list(loader), list(loader)]}
    (folder := STORED / f"loader-{loader.state_dict()['version']}").mkdir()
    torch.save(saved, folder / "states.pt")


if __name__ == "__main__":
    write()
