"""ResumableLoader around loaders that are no plain DataLoader. The oracle is the bare loader."""

import collections
import copy
import gc
import pickle
import random
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from torch.utils.data.datapipes.iter import IterableWrapper

from ckptio import ResumableLoader

from .saving import stored

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:This DataLoader will create")


class Noisy(Dataset):
    def __init__(self):
        self.loaded = set()

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.loaded.add(index)
        return index, torch.rand(()).item()


def plain(**options):
    options.setdefault("shuffle", "sampler" not in options)
    return DataLoader(Noisy(), 2, collate_fn=list, **options)


class Buffering:
    """Holds some batches back, and hands out the oldest or a random one, with noise of its own."""

    def __init__(self, loader, size=1, *, shuffles=False):
        self.loader, self.size, self.shuffles = loader, size, shuffles
        self.rng = random.Random(0)

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        held = []
        for batch in self.loader:
            held.append([*batch, (-1, self.rng.random())])
            if len(held) > self.size:
                yield held.pop(self.rng.randrange(len(held)) * self.shuffles)
        yield from held


class Repeating:
    """Is a sampler without an end."""

    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


class OneIterator(DataLoader):
    """Starts its workers once, and cuts their batches into epochs."""

    def __init__(self, *, is_lazy=False, **options):
        super().__init__(Noisy(), 2, shuffle=True, collate_fn=list, **options)
        vars(self)["batch_sampler"] = Repeating(self.batch_sampler)
        self.batches = None if is_lazy else super().__iter__()

    def __len__(self):
        return 20

    def __iter__(self):
        if self.batches is None:
            self.batches = super().__iter__()
        return islice(self.batches, 20)


class Counting(Buffering):
    """Asks for as many batches as there are, and never for one more."""

    def __iter__(self):
        batches = iter(self.loader)
        for _ in range(len(self)):
            yield next(batches)


class FixedSteps:
    """Has epochs of 13 steps, whatever the length of its DataLoader."""

    def __init__(self, loader):
        self.loader, self.batches = loader, iter(())

    def __iter__(self):
        for _ in range(13):
            if (batch := next(self.batches, None)) is None:
                self.batches = iter(self.loader)
                batch = next(self.batches)
            yield batch


class OwnIterator:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        self.batches = iter(self.loader)
        return self

    def __next__(self):
        return next(self.batches)


class Paired:
    def __init__(self, *loaders):
        self.loaders = loaders

    def __iter__(self):
        return zip(*self.loaders, strict=False)


class Minibatches:
    """Has no DataLoader, as is usual in reinforcement learning."""

    def __iter__(self):
        return (indices.tolist() for indices in torch.randperm(40).split(3))


PERSISTENT = {"num_workers": 2, "persistent_workers": True}
KINDS = {
    "a list": lambda: list(range(9)),
    "no DataLoader": Minibatches,
    "a DataPipe": lambda: DataLoader(IterableWrapper(range(30)).shuffle(), 2, collate_fn=list),
    "one ahead": lambda: Buffering(plain()),
    "three ahead": lambda: Buffering(plain(), 3),
    "one ahead of workers": lambda: Buffering(plain(**PERSISTENT)),
    "shuffling batches": lambda: Buffering(plain(), 4, shuffles=True),
    "one iterator": OneIterator,
    "one iterator with workers": lambda: OneIterator(num_workers=2),
    "one iterator, made late": lambda: Buffering(OneIterator(is_lazy=True, num_workers=2)),
    "counting": lambda: Counting(plain()),
    "fixed steps": lambda: FixedSteps(plain()),
    "fixed steps with workers": lambda: FixedSteps(plain(**PERSISTENT)),
    "its own iterator": lambda: OwnIterator(plain()),
    "two DataLoaders": lambda: Paired(plain(), plain(num_workers=1)),
}


def built(kind):
    torch.manual_seed(0)
    return kind()


def train(loader, states=None, first_epoch=0):
    events = []

    def note(event):
        events.append((event, torch.rand(()).item()))
        if states is not None:
            states.append(stored(loader))

    for _ in range(first_epoch, 3):
        for batch in loader:
            note(batch)
        note("end")
    return events


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_gives_the_bare_loaders_batches_and_resumes(kind):
    expected, states = train(built(kind)), []
    assert train(ResumableLoader(built(kind)), states) == expected
    epoch = len(states) // 3
    for done in 1, epoch - 1, epoch, epoch + 7, 2 * epoch, 2 * epoch + 2:
        (loader := ResumableLoader(built(kind))).load_state_dict(states[done - 1])
        assert train(loader, first_epoch=loader.epoch) == expected[done:], done


def test_a_loader_may_hold_a_queue_that_another_thread_changes():
    """Another thread gets its turn when a collection runs, so a collector's hook plays it."""

    def change(phase, info):
        bare.queue.rotate()

    bare = Buffering(plain())
    bare.queue = collections.deque(range(5000))
    bare.queue.append(random.Random(0))
    gc.callbacks.append(change)
    try:
        loader = ResumableLoader(bare)
    finally:
        gc.callbacks.remove(change)
    assert len(list(loader)) == len(plain())


@pytest.mark.parametrize("kind", ["one ahead", "one iterator", "fixed steps"])
@pytest.mark.parametrize("done", [5, 20, 21, 30])
@pytest.mark.parametrize("looks_first", [False, True])
def test_a_look_before_or_after_a_restore_leaves_no_trace(kind, done, looks_first):
    next(iter(loader := ResumableLoader(built(KINDS[kind]))))
    expected = train(loader, states := [])
    loader = ResumableLoader(built(KINDS[kind]))
    if looks_first:
        next(iter(loader))
    loader.load_state_dict(states[done - 1])
    if not looks_first:
        next(iter(loader))
    assert train(loader, first_epoch=loader.epoch) == expected[done:]


@pytest.mark.parametrize("seed", [None, 0])
def test_a_prefetcher_loads_only_a_few_of_the_batches_that_it_skips(seed):
    expected = train(ResumableLoader(Buffering(plain()), seed=seed), states := [])
    (loader := ResumableLoader(Buffering(plain()))).load_state_dict(states[17])
    assert list(loader)[:1] == [expected[18][0]]
    assert len(loader.loader.dataset.loaded) <= (2 + 4) * 2


def samples(batches):
    return [index for batch in batches for index, _ in batch if index >= 0]


def test_a_prefetcher_resumes_on_other_workers():
    batches = iter(loader := ResumableLoader(Buffering(plain(num_workers=2))))
    list(islice(batches, 9))
    state, rest = stored(loader), list(batches)
    (resumed := ResumableLoader(Buffering(plain(num_workers=1)))).load_state_dict(state)
    assert samples(resumed) == samples(rest)


def test_prefetchers_divide_the_rest_among_other_ranks():
    def ranks(size):
        samplers = [DistributedSampler(range(40), size, rank) for rank in range(size)]
        return [ResumableLoader(Buffering(plain(sampler=each))) for each in samplers]

    first, seen = ranks(2), []
    for loader in first:
        seen += samples(islice(loader, 4))
    for loader in ranks(3):
        loader.load_state_dict(stored(first[0]))
        seen += samples(loader)
    assert sorted(seen) == list(range(40))


def test_attributes_can_be_set_and_the_loader_is_left_as_it_was():
    inner = plain()
    before = dict(vars(inner))
    loader = ResumableLoader(outer := Buffering(inner))
    loader.size = 2
    batches = iter(loader)
    next(batches)
    for copied in copy.deepcopy(outer), pickle.loads(pickle.dumps(outer)):
        assert len(list(copied)) == 20
    assert len(list(batches)) == 19
    assert (outer.size, vars(inner)) == (2, before)


def test_a_state_of_another_kind_of_loader_is_refused():
    state = ResumableLoader(plain()).state_dict()
    with pytest.raises(ValueError, match="its kind was a DataLoader over a map-style dataset and"):
        ResumableLoader(Buffering(plain())).load_state_dict(state)


class OnDevice(Buffering):
    def __iter__(self):
        ahead = []
        for batch in self.loader:
            ahead.append(torch.tensor(batch, device="cuda") + torch.rand((), device="cuda"))
            if len(ahead) > 1:
                yield ahead.pop(0)
        yield from ahead


@pytest.mark.cuda
def test_a_prefetchers_noise_on_the_gpu_resumes():
    def steps(batches):
        return [(batch + torch.rand((), device="cuda")).tolist() for batch in batches]

    torch.zeros(1, device="cuda")
    batches = iter(loader := ResumableLoader(OnDevice(plain())))
    steps(islice(batches, 9))
    state, on_gpu, rest = stored(loader), torch.cuda.get_rng_state(), steps(batches)
    (resumed := ResumableLoader(OnDevice(plain()))).load_state_dict(state)
    torch.cuda.set_rng_state(on_gpu)
    assert steps(resumed) == rest
