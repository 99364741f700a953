"""ResumableLoader over map-style datasets. The oracle is the run that was never interrupted."""

import io
import pickle
import random
from collections import Counter
from functools import partial
from itertools import count, islice

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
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


def stored(loader):
    torch.save(loader.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def run(loader, epochs=3):
    """Return each batch and each end of an epoch, and the state just after each."""
    events, states = [], []
    while loader.epoch < epochs:
        for batch in loader:
            events.append(batch)
            states.append(stored(loader))
        events.append("end")
        states.append(stored(loader))
    return events, states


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


@pytest.mark.parametrize("options", ORDERS.values(), ids=ORDERS)
def test_resumes_exactly_after_every_batch_and_every_epoch(options):
    events, states = run(make(**options()))
    for done, state in enumerate(states, 1):
        torch.manual_seed(done)
        (loader := make(**options())).load_state_dict(state)
        assert run(loader) == (events[done:], states[done:])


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
def test_workers_change_no_batch(workers):
    events, states = run(make(shuffle=True))
    (loader := make(shuffle=True, **workers)).load_state_dict(states[1])
    assert run(loader)[0] == events[2:]


def test_each_epoch_has_every_sample_once_in_a_new_order_with_new_draws():
    loader = make(shuffle=True)
    epochs = [list(loader) for _ in range(3)]
    assert [sorted(indices(epoch)) for epoch in epochs] == [list(range(14))] * 3
    assert len({tuple(indices(epoch)) for epoch in epochs}) == 3
    assert [len(epoch) for epoch in epochs] == [len(loader)] * 3 == [4] * 3
    samples = [sample for epoch in epochs for batch in epoch for sample in batch]
    assert [sample[1] for sample in samples] == [0] * 14 + [1] * 14 + [2] * 14
    draws = [draw for sample in samples for draw in sample[2:]]
    assert len(set(draws)) >= len(draws) - 1  # torch's have only 24 bits.


def test_the_seed_is_torchs_unless_one_is_given():
    torch.manual_seed(5)
    assert list(make(shuffle=True)) == list(make(shuffle=True, seed=5)) != list(make(seed=6))


def test_a_batch_sampler_that_refills_one_list_gives_different_batches():
    assert len({tuple(indices([batch])) for batch in make(batch_sampler=Refilling(), seed=0)}) > 2


@pytest.mark.parametrize("workers", [0, 1])
def test_loading_leaves_the_training_loops_generators_alone(workers):
    generator = torch.Generator().manual_seed(1)
    rng = ckptio.RNGState(generator, MODULE_RNG)
    before = rng.state_dict()
    run(make(shuffle=True, generator=generator, num_workers=workers), 2)
    assert_identical(rng.state_dict(), before)


def test_the_training_loops_draws_change_no_batch():
    loader = make(sampler=RandomSampler(range(14), True, 400), seed=0)
    disturbed = [(batch, Jitter()())[0] for batch in loader]
    assert disturbed == list(make(sampler=RandomSampler(range(14), True, 400), seed=0))


def test_ranks_with_equal_sampler_generators_keep_equal_orders():
    orders = []
    for rank in range(2):
        torch.manual_seed(rank)
        orders.append(indices(make(shuffle=True, generator=torch.Generator().manual_seed(3))))
    assert orders[0] == orders[1]


def test_an_endless_sampler_resumes_without_loading_what_it_skips():
    class Endless:
        def __iter__(self):
            return (random.randrange(14) for _ in count())

    loader = make(sampler=Endless())
    list(islice(loader, 100))
    (resumed := make(dataset := Noisy(), sampler=Endless(), collate_fn=list)).load_state_dict(
        stored(loader)
    )
    assert indices(islice(resumed, 50)) == indices(islice(loader, 50))
    assert dataset.loads == 50 * 4


def test_set_epoch_reaches_what_a_subset_and_a_batch_sampler_wrap():
    sampler = DistributedSampler(range(8), 1, 0)
    loader = make(Subset(Noisy(), range(8)), batch_sampler=BatchSampler(sampler, 8, False))
    loader.epoch = 7
    (batch,) = loader
    (expected := DistributedSampler(range(8), 1, 0)).set_epoch(7)
    assert [sample[:2] for sample in batch] == [[index, 7] for index in expected]


def test_a_large_dataset_does_not_hide_its_generators():
    datasets = Noisy(), Noisy()
    for dataset in datasets:
        dataset.boxes = [[[[box], [box]] for box in range(100)] for _ in range(200)]
    assert list(make(datasets[0], seed=0)) == list(make(datasets[1], seed=0))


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
def test_worker_info_has_the_users_dataset_and_the_batchs_seed():
    options = {"worker_init_fn": partial(configure, "set"), "collate_fn": list, "batch_size": 1}
    one, two = (list(make(Configured(4), num_workers=n, **options)) for n in (1, 2))
    assert one == two
    assert {sample[:2] for (sample,) in one} == {("set", True)}
    assert len({sample[2] for (sample,) in one}) == 4


@pytest.mark.cuda
@pytest.mark.parametrize("workers", [0, 1])
def test_batches_are_pinned(workers):
    loader = ResumableLoader(DataLoader(range(4), pin_memory=True, num_workers=workers))
    assert [batch.is_pinned() for batch in loader] == [True] * 4


def test_a_loop_after_a_break_goes_on_and_setting_the_epoch_skips_the_rest():
    whole, loader = make(shuffle=True), make(shuffle=True, num_workers=1)
    first, second, third = list(whole), list(whole), list(whole)
    assert [next(iter(loader)) for _ in range(3)] + list(loader) == first
    assert next(iter(loader)) == second[0]
    loader.epoch = 1
    assert next(iter(loader)) == second[1]
    loader.epoch += 1
    assert list(loader) == third


def test_an_iterator_follows_a_restore():
    events, states = run(make(seed=1))
    batches = iter(loader := make(seed=2, num_workers=2, persistent_workers=True))
    next(batches)
    loader.load_state_dict(states[5])
    assert list(batches) == events[6:9]


def test_nested_loops_are_refused():
    with pytest.raises(RuntimeError, match="only one position"):
        [list(loader) for loader in [make()] for _ in loader]


def test_a_batch_that_failed_is_loaded_again():
    loader = make(dataset := Noisy(), seed=0)
    first = next(batches := iter(loader))
    transform = dataset.transforms.pop()
    with pytest.raises(IndexError):
        next(batches)
    dataset.transforms.append(transform)
    assert [first, *loader] == list(make(seed=0))


def ranks(size, states=(), length=53, batch_size=3, **options):
    loaders = []
    for rank in range(size):
        sampler = DistributedSampler(range(length), size, rank, **options)
        loaders.append(make(Noisy(length), sampler=sampler, batch_size=batch_size, seed=0))
        if states:
            loaders[-1].load_state_dict(states[rank if rank < len(states) else 0])
    return loaders


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("sizes", [(2, 3), (4, 1), (1, 4), (2, 3, 3), (3, 2, 5)], ids=str)
def test_other_numbers_of_ranks_finish_the_epoch(sizes, drop_last):
    seen, states = [], ()
    for size in sizes[:-1]:
        loaders = ranks(size, states, drop_last=drop_last)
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
    list(islice(zip(*loaders, strict=True), 2))
    state = stored(loaders[0])
    assert list(ranks(2, [state])[1]) == list(loaders[1])
    with pytest.warns(UserWarning, match="Rank 1 was given the loader state of rank 0"):
        ranks(2, [state | {"seed": 9}])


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
        ({}, {"version": 2}, "version 1; got version 2"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(options, change, message):
    loader = make(**options)
    before = stored(loader)
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(run(make())[1][6] | change)
    assert stored(loader) == before


def test_a_changed_order_is_reported():
    (loader := make(shuffle=True)).load_state_dict(run(make())[1][1])
    with pytest.warns(UserWarning, match="order for epoch 0 is not the one that was saved"):
        list(loader)


def test_what_cannot_be_resumed_is_refused():
    class Prefetching(DataLoader):
        def __iter__(self):
            return super().__iter__()

    for loader in [1, 2], Prefetching([1, 2]):
        with pytest.raises(TypeError, match="takes a plain torch DataLoader"):
            ResumableLoader(loader)
    with pytest.raises(TypeError, match="DataPipe"):
        ResumableLoader(DataLoader(torch.utils.data.datapipes.iter.IterableWrapper([1])))
    with pytest.raises(ValueError, match="in_order=False"):
        make(num_workers=1, in_order=False)
    with pytest.raises(TypeError, match=r"seed must be an integer, got 0\.5"):
        make(seed=0.5)
    with pytest.raises(ValueError, match="0 or more"):
        make().epoch = -1


def test_a_pickle_names_only_public_paths_and_keeps_the_place():
    next(iter(loader := ResumableLoader(DataLoader(range(9), 2, shuffle=True))))
    assert private_names_in(pickled := pickle.dumps(loader)) == set()
    assert_identical(list(pickle.loads(pickled)), list(loader))
