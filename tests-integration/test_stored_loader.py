"""Each stored version of a ResumableLoader's state goes on with the batches that followed it then.

To add the current version's: run this file.
"""

import pickle
import random
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    get_worker_info,
)

import ckptio
from testkit.stored import STORED, releases

pytestmark = [
    releases("loader"),
    pytest.mark.compat,
    pytest.mark.filterwarnings("error::UserWarning", "ignore:This DataLoader will create"),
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


class Twins(Noisy):
    def __init__(self):
        self.rng, self.twin, self.epoch = random.Random(0), random.Random(0), None

    def set_epoch(self, epoch):
        self.epoch = epoch, random.random()

    def __getitem__(self, index):
        return *super().__getitem__(index), self.twin.random(), self.epoch


class Uneven(Stream):
    """Each worker has another number of samples, and the state has the number of passes."""

    passes = 0

    def __iter__(self):
        length = 31 + 20 * info.id if (info := get_worker_info()) else 51
        while self.done < length:
            self.done += 1
            yield self.done, self.passes, random.random()
        self.done, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"done": self.done, "passes": self.passes}

    def load_state_dict(self, state):
        self.done, self.passes = state["done"], state["passes"]


class InPlaceShuffle:
    def __init__(self):
        self.indices = list(range(80))

    def __iter__(self):
        random.shuffle(self.indices)
        return iter(self.indices)


def build(name, seed=None):
    datasets = {"stream": Stream, "replayed": Replayed, "twins": Twins}
    dataset = (datasets | {"passes": Uneven, "uneven": Uneven}).get(name, Noisy)()
    options = {
        "shuffled": {"shuffle": True},
        "generator": {"shuffle": True, "generator": torch.Generator()},
        "ranked": {"sampler": DistributedSampler(range(50), 2, 1)},
        "twins": {"shuffle": True, "num_workers": 2, "persistent_workers": True},
        "uneven": {"num_workers": 2},
        "in place": {"sampler": InPlaceShuffle()},
    }
    loader = DataLoader(dataset, 2, collate_fn=list, **options.get(name, {}))
    return ckptio.ResumableLoader(loader, seed=seed)


NAMES = "shuffled", "generator", "ranked", "stream", "replayed"
SEEDED = "shuffled", "generator", "ranked", "passes", "replayed"
# Each name with the batches of the second epoch after which it was saved, and its seed.
FURTHER = [
    ("twins", 0, None),
    ("twins", 5, None),
    ("twins", 5, 3),
    ("in place", 35, None),
    ("passes", 0, None),
    ("passes", 1, None),
    ("uneven", 5, 3),
    ("uneven", 37, None),
]


@pytest.mark.parametrize("name", NAMES)
def test_a_state_goes_on_with_the_same_batches(stored, name):
    saved = torch.load(stored / "states.pt")[name]
    (loader := build(name)).load_state_dict(saved["state"])
    assert [list(loader), list(loader)] == saved["batches"]


@pytest.mark.parametrize("case", FURTHER, ids=str)
def test_so_does_one_with_workers_or_a_memory_also_after_another_save(stored, case):
    saved = torch.load(stored / "further.pt")[case]
    (loader := build(case[0])).load_state_dict(saved["state"])
    first = list(islice(loader, 2))
    state = loader.state_dict()
    (loader := build(case[0])).load_state_dict(state)
    assert [first + list(loader), list(loader)] == saved["batches"]


def test_a_pickle_goes_on(stored):
    saved = torch.load(stored / "further.pt")["pickle"]
    assert list(pickle.loads(saved["loader"])) == saved["batches"]


@pytest.mark.parametrize("name", SEEDED)
def test_a_new_run_with_a_seed_has_the_same_batches(stored, name):
    batches = torch.load(stored / "further.pt")["seeded"][name]
    assert list(build(name, seed=7)) == batches


def run(name, position, seed=None):
    list(loader := build(name, seed))
    batches = loader
    if position:
        list(islice(batches := iter(loader), position))
    return {"state": loader.state_dict(), "batches": [list(batches), list(loader)]}


def further():
    loader = ckptio.ResumableLoader(DataLoader(range(20), 2, shuffle=True, collate_fn=list))
    list(islice(batches := iter(loader), 3))
    return {case: run(*case) for case in FURTHER} | {
        "pickle": {"loader": pickle.dumps(loader), "batches": list(batches)},
        "seeded": {name: list(build(name, seed=7)) for name in SEEDED},
    }


def write():
    (folder := STORED / f"loader-{build('shuffled').state_dict()['version']}").mkdir()
    torch.save({name: run(name, 11) for name in NAMES}, folder / "states.pt")
    torch.save(further(), folder / "further.pt")


if __name__ == "__main__":
    write()
