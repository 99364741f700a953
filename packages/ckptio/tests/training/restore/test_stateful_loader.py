"""torchdata's `StatefulDataLoader` resumes as it does alone, or the restore says why it won't."""

import random

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler

import ckptio

torchdata = pytest.importorskip("torchdata.stateful_dataloader")
pytestmark = [
    pytest.mark.compat,
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:.*set_vital"),
]


class Numbers:
    epoch = 0

    def __init__(self, draw=lambda: 0):
        self.draw = draw

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index + 100 * self.epoch + self.draw()


class OwnShuffle:
    def __iter__(self):
        return iter(random.sample(range(8), 8))

    def __len__(self):
        return 8


def take(loader, count):
    batches = iter(loader)
    return [next(batches).item() for _ in range(count)]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("saves_at_once", [False, True])
def test_set_epoch_after_the_restore_takes_effect(saves_at_once, workers, run):
    def build():
        sampler = DistributedSampler(data := Numbers(), num_replicas=1, rank=0)
        loader = torchdata.StatefulDataLoader(data, sampler=sampler, num_workers=workers)
        return {"w": torch.ones(1), "loader": loader, "rng": ckptio.RNGState()}

    def begin_epoch(state):
        state["loader"].sampler.set_epoch(1)
        state["loader"].dataset.epoch = 1
        return state["loader"]

    take(begin_epoch(state := build()), 3)
    run.save(state)
    expected_draw = torch.rand(1)
    resumed = run.restore(build())
    if saves_at_once:
        run.save(resumed)
    assert [each.item() for each in begin_epoch(resumed)] == [106, 107, 103, 101, 100]
    assert torch.rand(1) == expected_draw


def weighted():
    return WeightedRandomSampler(torch.ones(8), 8)


RANDOM = {"dataset": Numbers(random.random), "num_workers": 1}
CASES = {
    "weighted": (lambda: {"sampler": weighted()}, 3, "WeightedRandomSampler has no state"),
    "own sampler": (lambda: {"sampler": OwnShuffle()}, 3, "OwnShuffle has no state"),
    "generator": (lambda: {"shuffle": True, "generator": torch.Generator()}, 3, None),
    "random dataset, last batch": (lambda: RANDOM, 8, None),
    "random dataset, no workers": (lambda: {"dataset": Numbers(random.random)}, 3, None),
    "plain workers": (lambda: {"shuffle": True, "num_workers": 1}, 3, None),
    "weighted, last batch": (lambda: {"sampler": weighted()}, 8, None),
    "saved generator": (lambda: {"shuffle": True, "generator": torch.Generator()}, 3, None),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
@pytest.mark.compat
def test_it_warns_exactly_when_the_order_would_differ(case, run):
    options, done, reason = CASES[case]

    def build(seed):
        torch.manual_seed(seed), random.seed(seed)
        loader = torchdata.StatefulDataLoader(**{"dataset": Numbers()} | options())
        own = [loader.generator] if case == "saved generator" else []
        return {"loader": loader, "rng": ckptio.RNGState(*own)}

    batches = iter((straight := build(0))["loader"])
    for _ in range(done):
        next(batches)
    run.save(straight)
    expected = [each.item() for each in [*batches, *straight["loader"]]]
    resumed = build(1)
    if reason:
        with pytest.warns(UserWarning, match=rf"state\['loader'\].*{reason}.*ResumableLoader"):
            run.restore(resumed)
    else:
        run.restore(resumed)
    actual = [each.item() for _ in range(2) for each in resumed["loader"]]
    assert (actual == expected) == (reason is None)


@pytest.mark.parametrize("had_one", [False, True])
def test_a_loader_that_has_gained_or_lost_its_generator_is_refused(had_one, run):
    def build(has_one):
        generator = torch.Generator() if has_one else None
        return {"loader": torchdata.StatefulDataLoader(Numbers(), generator=generator)}

    run.save(build(had_one))
    with pytest.raises(ValueError, match=r"draw from \d generators, and had \d"):
        run.restore(build(not had_one))


def test_a_sampler_may_create_its_generator_as_it_runs(run):
    class Reseeded(OwnShuffle):
        def __iter__(self):
            self.rng = random.Random(0)
            return iter(self.rng.sample(range(8), 8))

    def build():
        return {"loader": torchdata.StatefulDataLoader(Numbers(), sampler=Reseeded())}

    expected = take((state := build())["loader"], 8)
    list(state["loader"])
    run.save(state)
    assert take(run.restore(build())["loader"], 8) == expected


def test_a_plain_loader_is_refused_with_the_way_out(run):
    with pytest.raises(TypeError, match=r"no state to save.*ResumableLoader"):
        run.save({"loader": DataLoader(range(3))})
