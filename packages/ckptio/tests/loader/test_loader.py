"""ResumableLoader over map-style datasets. The oracle is the run that was never interrupted."""

import pickle
import random
import weakref
from collections import Counter, deque
from functools import partial
from itertools import count, islice

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    RandomSampler,
    Subset,
    WeightedRandomSampler,
    get_worker_info,
)

import ckptio
from ckptio import ResumableLoader
from testkit.compare import assert_identical
from testkit.stored import private_names_in

from .saving import both_modes, run, stored

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:This DataLoader will create")


def unseeded_generator():
    return torch.Generator().manual_seed(random.SystemRandom().getrandbits(32))


MODULE_RNG = np.random.default_rng()
MODULE_GENERATOR = unseeded_generator()  # torch can't send one to a spawned worker.


class Jitter:
    """A transform with unseeded generators of every kind."""

    def __init__(self):
        self.own = [random.Random(), np.random.default_rng(), np.random.RandomState()]

    def __call__(self):
        draws = [each.random() for each in (*self.own, random, np.random, MODULE_RNG)]
        return [*draws, torch.rand(()).item(), torch.rand((), generator=MODULE_GENERATOR).item()]


class Noisy(Dataset):
    """A sample is its index, the epoch, and random numbers."""

    def __init__(self, length=14):
        self.length, self.transforms, self.epoch, self.loads = length, [Jitter()], -1, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.loads += 1
        return [index, self.epoch, *self.transforms[0]()]


class Masking:
    """A collate function that creates its generator on first use."""

    generator = None

    def __call__(self, samples):
        self.generator = self.generator or random.Random()
        return [[*sample, self.generator.random()] for sample in samples]


class InPlaceShuffle:
    def __init__(self):
        self.indices = list(range(14))

    def __iter__(self):
        random.shuffle(self.indices)
        return iter(self.indices)


class Refilling:
    """A batch sampler that draws as it goes, into one list."""

    def __iter__(self):
        batch = []
        for _ in range(5):
            batch[:] = np.random.randint(14, size=2).tolist()
            yield batch


def make(dataset=None, seed=None, **options):
    if "batch_sampler" not in options:
        options.setdefault("batch_size", 4)
    if options.get("batch_size", 1) is not None:
        options.setdefault("collate_fn", Masking())
    return ResumableLoader(DataLoader(dataset or Noisy(), **options), seed=seed)


def indices(batches):
    return [sample[0] for batch in batches for sample in batch]


ORDERS = {
    "sequential": dict,
    "shuffle": lambda: {"shuffle": True, "drop_last": True},
    "unseeded generator": lambda: {"shuffle": True, "generator": unseeded_generator()},
    "weighted": lambda: {"sampler": WeightedRandomSampler(torch.arange(1.0, 15), 10)},
    "distributed": lambda: {"sampler": DistributedSampler(range(14), 2, 1)},
    "in-place shuffle": lambda: {"sampler": InPlaceShuffle()},
    "batch sampler": lambda: {"batch_sampler": Refilling()},
    "no batches": lambda: {"batch_size": None, "sampler": RandomSampler(range(5))},
}


@both_modes
@pytest.mark.parametrize("options", ORDERS.values(), ids=ORDERS)
def test_resumes_exactly_after_every_batch_and_every_epoch(options, seed):
    events, states = run(make(seed=seed, **options()))
    for done, state in enumerate(states, 1):
        torch.manual_seed(done)
        (loader := make(**options())).load_state_dict(state)
        assert stored(loader) == state
        assert run(loader)[0] == events[done:]


@pytest.mark.parametrize(
    "workers",
    [
        {"num_workers": 1},
        {"num_workers": 3},
        {"num_workers": 2, "persistent_workers": True},
        pytest.param(
            {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"},
            marks=pytest.mark.slow,
        ),
    ],
    ids=str,
)
def test_with_a_seed_workers_change_no_batch(workers):
    events, states = run(make(shuffle=True, seed=0))
    (loader := make(shuffle=True, **workers)).load_state_dict(states[1])
    assert run(loader)[0] == events[2:]


@pytest.mark.parametrize(("before", "after"), [(0, 2), (2, 0), (2, 3)])
def test_other_workers_give_the_same_samples_with_new_draws(before, after):
    events, states = run(make(shuffle=True, num_workers=before, batch_size=2), 1)
    (loader := make(shuffle=True, num_workers=after, batch_size=2)).load_state_dict(states[2])
    rest = list(loader)
    assert indices(rest) == indices(events[3:-1])
    pythons_draws = [sample[5] for batch in events[:3] + rest for sample in batch]
    assert len(set(pythons_draws)) == 14


@pytest.mark.slow
def test_spawned_workers_resume_exactly():
    def build():
        options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"}
        return make(shuffle=True, **options)

    events, states = run(build(), 2)
    (loader := build()).load_state_dict(states[1])
    assert run(loader, 2)[0] == events[2:]


@both_modes
@pytest.mark.parametrize("workers", [{}, {"num_workers": 2, "persistent_workers": True}], ids=str)
def test_set_epoch_reaches_every_copy_of_the_dataset(seed, workers):
    events, states = run(make(seed=seed, **workers))
    assert [batch[0][1] for batch in events if batch != "end"] == [0] * 4 + [1] * 4 + [2] * 4
    for done in 5, 6:
        (loader := make(**workers)).load_state_dict(states[done - 1])
        assert run(loader)[0] == events[done:]


@both_modes
def test_each_epoch_has_every_sample_once_in_a_new_order_with_new_draws(seed):
    loader = make(shuffle=True, seed=seed)
    epochs = [list(loader) for _ in range(3)]
    assert [sorted(indices(epoch)) for epoch in epochs] == [list(range(14))] * 3
    assert len({tuple(indices(epoch)) for epoch in epochs}) == 3
    assert [len(epoch) for epoch in epochs] == [len(loader)] * 3 == [4] * 3
    samples = [sample for epoch in epochs for batch in epoch for sample in batch]
    assert [sample[1] for sample in samples] == [0] * 14 + [1] * 14 + [2] * 14
    draws = [draw for sample in samples for draw in sample[2:]]
    assert len(set(draws)) >= len(draws) - 1  # torch's have only 24 bits.


def test_the_seed_decides_the_batches():
    first, again, other = (list(make(shuffle=True, seed=seed)) for seed in (5, 5, 6))
    assert first == again != other


class Pairs(Dataset):
    """Crops an image and its mask alike, if the two generators are equal."""

    def __init__(self, seed):
        self.transforms = [random.Random(seed), random.Random(seed), random.Random(-7)]

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return [each.random() for each in self.transforms]


def make_twins(worker_id):
    for each in get_worker_info().dataset.transforms[:2]:
        each.seed(worker_id)


@both_modes
@pytest.mark.parametrize(
    ("twins", "options"),
    [(1, {}), (1, {"num_workers": 2}), (None, {"num_workers": 2, "worker_init_fn": make_twins})],
)
def test_generators_that_start_equal_stay_equal(twins, options, seed):
    samples = [each for batch in make(Pairs(twins), seed, **options) for each in batch]
    assert [image == mask != other for image, mask, other, _ in samples] == [True] * 8


def test_a_batch_sampler_that_refills_one_list_gives_different_batches():
    assert len({tuple(indices([batch])) for batch in make(batch_sampler=Refilling(), seed=0)}) > 2


@pytest.mark.parametrize("workers", [0, 1])
def test_with_a_seed_loading_leaves_the_training_loops_generators_alone(workers):
    generator = torch.Generator().manual_seed(1)
    rng = ckptio.RNGState(generator, MODULE_RNG)
    before = rng.state_dict()
    run(make(shuffle=True, generator=generator, num_workers=workers, seed=0), 2)
    assert_identical(rng.state_dict(), before)


def test_with_a_seed_the_training_loops_draws_change_no_batch():
    loader = make(sampler=RandomSampler(range(14), True, 400), seed=0)
    disturbed = [(batch, Jitter()())[0] for batch in loader]
    assert disturbed == list(make(sampler=RandomSampler(range(14), True, 400), seed=0))


@both_modes
def test_ranks_with_equal_sampler_generators_keep_equal_orders(seed):
    orders = []
    for rank in range(2):
        torch.manual_seed(rank)
        generator = torch.Generator().manual_seed(3)
        orders.append(indices(make(shuffle=True, generator=generator, seed=seed)))
    assert orders[0] == orders[1]


@both_modes
def test_an_endless_sampler_resumes_without_loading_what_it_skips(seed):
    class Endless:
        def __iter__(self):
            return (random.randrange(14) for _ in count())

    batches = iter(loader := make(sampler=Endless(), collate_fn=list, seed=seed))
    list(islice(batches, 100))
    state, expected = stored(loader), list(islice(batches, 50))
    (resumed := make(dataset := Noisy(), sampler=Endless(), collate_fn=list)).load_state_dict(state)
    assert list(islice(resumed, 50)) == expected
    assert dataset.loads == 50 * 4


def test_set_epoch_reaches_what_a_subset_and_a_batch_sampler_wrap():
    sampler = DistributedSampler(range(8), 1, 0)
    loader = make(Subset(Noisy(), range(8)), batch_sampler=BatchSampler(sampler, 8, False))
    loader.epoch = 7
    (batch,) = loader
    (expected := DistributedSampler(range(8), 1, 0)).set_epoch(7)
    assert [sample[:2] for sample in batch] == [[index, 7] for index in expected]


class Slotted:
    __slots__ = ("rng",)


class Hiding(Dataset):
    """Has a generator in a place that is hard to reach."""

    def __init__(self, where):
        rng = random.Random()
        slotted = Slotted()
        slotted.rng = rng
        self.place = {
            "last of many": [[0]] * 30_000 + [rng],
            "behind many": [[[[n], [n]] for n in range(100)] for _ in range(100)] + [[[[rng]]]],
            "long dict": dict(enumerate([*range(200), rng])),
            "deque": deque([rng]),
            "slot": slotted,
        }[where]

    def __len__(self):
        return 12

    def __getitem__(self, index):
        found = self.place
        while not isinstance(found, random.Random):
            found = found.rng if isinstance(found, Slotted) else found[len(found) - 1]
        return [found.random()]


@both_modes
@pytest.mark.parametrize("where", ["last of many", "behind many", "long dict", "deque", "slot"])
def test_no_size_hides_a_generator(where, seed):
    events, states = run(make(Hiding(where), seed), 1)
    (loader := make(Hiding(where))).load_state_dict(states[0])
    assert list(loader) == events[1:-1]


class Part(Dataset):
    def __init__(self, is_late):
        self.rng = None if is_late else np.random.default_rng()

    def __len__(self):
        return 2

    def __getitem__(self, index):
        self.rng = self.rng or np.random.default_rng(random.getrandbits(32))
        return [self.rng.random()]


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("workers", [0, 2])
def test_many_parts_with_a_generator_each_resume_exactly(workers, is_late):
    def build():
        parts = ConcatDataset([Part(is_late) for _ in range(150)])
        return make(parts, shuffle=True, num_workers=workers, batch_size=8)

    events, states = run(build(), 1)
    for done in 3, 27:
        (loader := build()).load_state_dict(states[done - 1])
        assert list(loader) == events[done:-1]


def test_a_list_of_samples_that_the_dataset_replaces_is_freed():
    class Samples(list):
        pass

    loader = make(dataset := Noisy())
    dataset.samples = Samples(range(200))
    first = weakref.ref(dataset.samples)
    list(loader)
    dataset.samples = Samples(range(200))
    list(loader)
    assert first() is None


def test_getitems_is_used():
    class Batched(Noisy):
        def __getitems__(self, indices):
            return [-index for index in indices]

    assert list(make(Batched(5), collate_fn=sum)) == [-6, -4]


class Configured(Noisy):
    def __getitem__(self, index):
        info = get_worker_info()
        return self.label, info.dataset is self, info.seed


def configure(label, worker_id):
    get_worker_info().dataset.label = label


@pytest.mark.compat
def test_with_a_seed_worker_info_has_the_users_dataset_and_the_batchs_seed():
    options = {"worker_init_fn": partial(configure, "set"), "collate_fn": list, "batch_size": 1}
    one, two = (list(make(Configured(4), seed=0, num_workers=n, **options)) for n in (1, 2))
    assert one == two
    assert {sample[:2] for (sample,) in one} == {("set", True)}
    assert len({sample[2] for (sample,) in one}) == 4


@pytest.mark.cuda
@pytest.mark.parametrize("workers", [0, 1])
def test_batches_are_pinned(workers):
    loader = ResumableLoader(DataLoader(range(4), pin_memory=True, num_workers=workers))
    assert [batch.is_pinned() for batch in loader] == [True] * 4


def test_an_iterator_follows_a_restore():
    events, states = run(make(seed=1))
    batches = iter(loader := make(seed=2, num_workers=2, persistent_workers=True))
    next(batches)
    loader.load_state_dict(states[5])
    assert list(batches) == events[6:9]


class Broken(Noisy):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        if index == 5:
            raise OSError("A damaged file")
        return sample


@pytest.mark.parametrize("workers", [0, 2])
def test_an_iterator_goes_on_after_an_error_and_a_resume_does_the_same(workers):
    batches = iter(loader := make(Broken(), num_workers=workers, collate_fn=list))
    next(batches)
    with pytest.raises(OSError, match="A damaged file"):
        next(batches)
    at_error = stored(loader)
    assert indices([next(batches)]) == [8, 9, 10, 11]
    after, rest = stored(loader), list(batches)

    (resumed := make(Broken(), num_workers=workers, collate_fn=list)).load_state_dict(after)
    assert list(resumed) == rest
    (repaired := make(num_workers=workers)).load_state_dict(at_error)
    assert indices(repaired) == list(range(4, 14))


def ranks(size, states=(), length=53, batch_size=3, seed=0, **options):
    loaders = []
    for rank in range(size):
        sampler = DistributedSampler(range(length), size, rank, **options)
        loaders.append(make(Noisy(length), sampler=sampler, batch_size=batch_size, seed=seed))
        if states:
            loaders[-1].load_state_dict(states[rank if rank < len(states) else 0])
    return loaders


@both_modes
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("sizes", [(2, 3), (4, 1), (1, 4), (2, 3, 3), (3, 2, 5)], ids=str)
def test_other_numbers_of_ranks_finish_the_epoch(sizes, drop_last, seed):
    seen, states = [], ()
    for size in sizes[:-1]:
        loaders = ranks(size, states, drop_last=drop_last, seed=seed)
        seen += [index for loader in loaders for index in indices(islice(loader, 2))]
        states = [stored(loader) for loader in loaders]
    size = sizes[-1]
    loaders = ranks(size, states, batch_size=3 if size == sizes[-2] else 2, drop_last=drop_last)
    rests = [indices(loader) for loader in loaders]
    assert len({len(rest) for rest in rests}) == 1
    counts = Counter(seen + [index for rest in rests for index in rest])
    lost, repeated = 53 - len(counts), counts.total() - len(counts)
    left = 53 - len(seen)
    assert (lost, repeated) == ((left % size, 0) if drop_last else (0, -left % size))
    (sampler := DistributedSampler(range(53), size, 0, drop_last=drop_last)).set_epoch(1)
    assert indices(loaders[0]) == list(sampler)


def test_ranks_get_other_augmentation():
    first, second = (next(iter(loader))[0][2:] for loader in ranks(2))
    assert not set(first) & set(second)


def test_rank_0s_state_serves_all_ranks_that_have_its_seed():
    loaders = ranks(2)
    list(islice(loaders[0], 2))
    state = stored(loaders[0])
    assert list(ranks(2, [state])[1]) == list(loaders[1])[2:]
    with pytest.warns(UserWarning, match="Rank 1 was given the loader state of rank 0"):
        ranks(2, [state], seed=9)


@pytest.mark.parametrize("torch_seed", [0, 1])
def test_rank_0s_recorded_state_gives_another_rank_its_own_samples(torch_seed):
    torch.manual_seed(0)
    loaders = ranks(2, seed=None)
    list(islice(loaders[0], 2))
    state = stored(loaders[0])
    torch.manual_seed(torch_seed)
    with pytest.warns(UserWarning, match="Rank 1 was given the loader state of rank 0"):
        resumed = ranks(2, [state], seed=None)[1]
    assert indices(resumed) == indices(loaders[1])[6:]


def test_another_kind_of_sampler_restarts_the_epoch_on_other_ranks():
    _, states = run(ranks(2)[0])
    with pytest.warns(UserWarning, match="on 2 ranks, and there are 1.* epoch 1 starts"):
        (loader := make()).load_state_dict(states[12])
    assert (loader.epoch, indices(loader)) == (1, list(range(14)))


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        ({"dataset": Noisy(15)}, {}, "dataset length was 14 and is now 15"),
        ({"batch_size": 2}, {}, "batch size was 4 and is now 2.* loader.epoch = 1"),
        ({"sampler": DistributedSampler(range(14), 1, 0)}, {}, "DistributedSampler was None"),
        ({}, {"version": 3}, "version 2; got version 3"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(options, change, message):
    state, loader = run(make())[1][6] | change, make(**options)
    before = stored(loader)
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(state)
    assert stored(loader) == before


@both_modes
def test_a_changed_order_raises_and_the_epoch_can_be_dropped(seed):
    (loader := make(shuffle=True)).load_state_dict(run(make(seed=seed))[1][1])
    for _ in range(2):
        with pytest.raises(ValueError, match="order for epoch 0 is not the one that was saved"):
            list(loader)
    loader.epoch += 1
    assert sorted(indices(loader)) == list(range(14))


def test_an_order_that_changes_only_late_raises():
    order = list(range(14)) * 20
    loader = make(sampler=order, batch_size=2)
    list(islice(loader, 100))
    (resumed := make(sampler=order[:150] + order[151:], batch_size=2)).load_state_dict(
        stored(loader)
    )
    with pytest.raises(ValueError, match="is not the one that was saved"):
        list(resumed)


@both_modes
def test_going_back_in_one_process_undoes_an_in_place_shuffle(seed):
    events, states = run(loader := make(sampler=InPlaceShuffle(), seed=seed))
    for done in 7, 1:
        loader.load_state_dict(states[done - 1])
        assert run(loader)[0] == events[done:]


def test_workers_that_may_be_out_of_order_are_kept_in_order():
    assert indices(make(num_workers=2, in_order=False)) == list(range(14))


def test_bad_arguments_are_refused():
    for once in iter([1]), (n for n in [1]), iter(DataLoader([1])):
        with pytest.raises(TypeError, match="can be iterated only once"):
            ResumableLoader(once)
    with pytest.raises(TypeError, match="got a NoneType, which can't be iterated over"):
        ResumableLoader(None)
    with pytest.raises(TypeError, match="this list does not hand out one DataLoader's batches"):
        ResumableLoader([1], seed=0)
    with pytest.raises(TypeError, match=r"seed must be an integer, got 0\.5"):
        make(seed=0.5)
    with pytest.raises(ValueError, match="0 or more"):
        make().epoch = -1


@both_modes
def test_a_pickle_names_only_public_paths_and_keeps_the_place(seed):
    batches = iter(loader := ResumableLoader(DataLoader(range(9), 2, shuffle=True), seed=seed))
    next(batches)
    assert private_names_in(pickled := pickle.dumps(loader)) == set()
    rest = list(batches)
    torch.rand(1)
    before = torch.get_rng_state()
    copied = pickle.loads(pickled)
    assert_identical(torch.get_rng_state(), before)
    assert_identical(list(copied), rest)
