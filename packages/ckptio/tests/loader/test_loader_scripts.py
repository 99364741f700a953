"""Generated training scripts give the same run bare, wrapped, and stopped and resumed."""

import dataclasses
import io
import random
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    get_worker_info,
)

from ckptio import ResumableLoader

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:This DataLoader will create")

EPOCHS, CAP = 3, 3


def global_draws():
    return [random.random(), np.random.rand(), torch.rand(()).item()]


class Noise:
    """Draws from the global generators, its own, a pair of twins, or one made on first use."""

    def __init__(self, kind):
        self.kind = kind
        self.own = [random.Random(1), np.random.default_rng(2), np.random.RandomState(3)]
        self.twins = [np.random.default_rng(4), np.random.default_rng(4)]
        self.late = None

    def __call__(self):
        if self.kind == "late":
            self.late = self.late or random.Random(random.random())
            return [self.late.random()]
        if self.kind == "global":
            return global_draws()
        return [each.random() for each in getattr(self, self.kind)]


class Samples(Dataset):
    def __init__(self, length, noise):
        self.length, self.noise = length, Noise(noise)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return [index, *self.noise()]


def share(items):
    """Return this worker's items. The first worker has the most."""
    info = get_worker_info()
    return items if info is None else items[info.id :: info.num_workers]


class Shuffled(IterableDataset):
    """Counts its own passes, and has a shuffle buffer that draws as it goes."""

    passes = 0

    def __init__(self, length, noise):
        self.samples = Samples(length, noise)
        self.order = list(range(length))

    def __iter__(self):
        self.passes += 1
        random.Random(self.passes).shuffle(self.order)
        buffer = []
        for index in share(self.order):
            buffer.append(self.samples[index])
            if len(buffer) > 2:
                yield buffer.pop(int(buffer[-1][1] * 3))
        yield from buffer


class Stateful(IterableDataset):
    """Goes on where its last pass has stopped, by a state that is no plain counter."""

    def __init__(self, length, noise):
        self.samples, self.state = Samples(length, noise), {"done": "", "passes": ""}

    def __iter__(self):
        for index in share(range(len(self.samples)))[len(self.state["done"]) :]:
            self.state["done"] += "."
            yield [*self.samples[index], len(self.state["passes"])]
        self.state = {"done": "", "passes": self.state["passes"] + "."}

    def state_dict(self):
        return dict(self.state)

    def load_state_dict(self, state):
        self.state = dict(state)


class InPlaceShuffle:
    def __init__(self, length):
        self.indices = list(range(length))

    def __len__(self):
        return len(self.indices)

    def __iter__(self):
        random.shuffle(self.indices)
        return iter(self.indices)


class DrawsAsItGoes(InPlaceShuffle):
    def __iter__(self):
        left = list(self.indices)
        while left:
            yield left.pop(np.random.randint(len(left)))


class Prefetcher:
    """Is one batch ahead, and adds noise of its own."""

    def __init__(self, loader):
        self.loader = loader

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        ahead = []
        for batch in self.loader:
            ahead.append([*batch, torch.rand(()).item()])
            if len(ahead) > 1:
                yield ahead.pop(0)
        yield from ahead


ORDERS = {
    "sequential": lambda length: {},
    "shuffle": lambda length: {"shuffle": True},
    "generator": lambda length: {"shuffle": True, "generator": torch.Generator().manual_seed(5)},
    "distributed": lambda length: {"sampler": DistributedSampler(range(length), 1, 0)},
    "in place": lambda length: {"sampler": InPlaceShuffle(length)},
    "as it goes": lambda length: {"sampler": DrawsAsItGoes(length)},
}
STREAMS = {"shuffled stream": Shuffled, "stateful stream": Stateful}


@dataclasses.dataclass
class Plan:
    shape: str
    data: str
    noise: str = "global"
    workers: int = 0
    is_persistent: bool = False
    has_prefetcher: bool = False

    def loader(self, length):
        dataset = STREAMS.get(self.data, Samples)(length, self.noise)
        options = {} if self.data in STREAMS else ORDERS[self.data](length)
        options["persistent_workers"] = self.is_persistent and self.workers > 0
        loader = DataLoader(dataset, 2, num_workers=self.workers, collate_fn=list, **options)
        return Prefetcher(loader) if self.has_prefetcher else loader


class Script:
    """One start of a script. It notes what happens, and at each point where it could save."""

    def __init__(self, plan, *, wraps, saved=None):
        random.seed(0)
        np.random.seed(0)
        torch.manual_seed(0)
        self.plan, self.wraps, self.saved = plan, wraps, saved
        self.events, self.checkpoints, self.loaders = [], [], {}
        self.epoch, self.steps = (saved["epoch"], saved["steps"]) if saved else (0, 0)
        getattr(self, plan.shape)()
        self.events.append(global_draws())

    def loader(self, name, length):
        loader = self.plan.loader(length)
        self.loaders[name] = ResumableLoader(loader) if self.wraps else loader
        return self.loaders[name]

    def restore(self):
        for name, loader in self.loaders.items() if self.saved else ():
            loader.load_state_dict(self.saved[name])
        self.saved = None

    def epochs(self):
        """Count the epochs. The bare script tells its samplers, as the wrapper does."""
        while self.epoch < EPOCHS:
            if not self.wraps:
                self.set_epoch(self.epoch)
            yield
            self.epoch += 1
            self.save()

    def set_epoch(self, epoch):
        for loader in self.loaders.values():
            sampler = getattr(loader, "loader", loader).sampler
            if isinstance(sampler, DistributedSampler):
                sampler.set_epoch(epoch)

    def train(self, *batches):
        self.events.append([batches, global_draws()])
        self.steps += 1
        self.save()

    def save(self):
        if self.wraps:
            state = {name: loader.state_dict() for name, loader in self.loaders.items()}
            torch.save(state | {"epoch": self.epoch, "steps": self.steps}, file := io.BytesIO())
            self.checkpoints.append((len(self.events), file.getvalue()))

    def plain(self):
        loader = self.loader("train", 11)
        self.restore()
        for _ in self.epochs():
            for position, batch in enumerate(loader, getattr(loader, "position", 0)):
                self.train(position, batch)

    def zipped(self, lengths=(9, 9)):
        first, second = self.loader("first", lengths[0]), self.loader("second", lengths[1])
        self.restore()
        for _ in self.epochs():
            for batches in zip(first, second, strict=False):
                self.train(*batches)

    def zipped_with_longer(self):
        self.zipped((7, 17))

    def zipped_with_shorter(self):
        self.zipped((17, 7))

    def capped(self):
        loader = self.loader("train", 19)
        self.restore()
        for _ in self.epochs():
            for batch in islice(loader, CAP - getattr(loader, "position", 0)):
                self.train(batch)
            if self.wraps:
                loader.epoch += 1

    def peeking(self):
        loader = self.loader("train", 11)
        self.restore()
        assert next(iter(loader))
        for _ in self.epochs():
            for batch in loader:
                self.train(batch)

    def rebuilding(self):
        loader = self.loader("train", 7)
        self.restore()
        for _ in self.epochs():
            if self.wraps:
                loader.epoch = self.epoch
            else:
                self.set_epoch(self.epoch)
            for batch in loader:
                self.train(batch)
            loader = self.loader("train", 7)

    def keeping_an_iterator(self):
        loader = self.loader("train", 7)
        self.restore()
        batches = iter(loader)
        while self.steps < 11:
            try:
                batch = next(batches)
            except StopIteration:
                self.epoch += 1
                if not self.wraps:
                    self.set_epoch(self.epoch)
                batches = iter(loader)
                batch = next(batches)
            self.train(batch)

    def validating(self):
        loader, validation = self.loader("train", 9), self.loader("validation", 3)
        self.restore()
        for _ in self.epochs():
            for batch in loader:
                if self.steps % 4 == 1:
                    if not self.wraps:
                        self.set_epoch(self.steps // 4)
                    self.events.append(list(validation))
                self.train(batch)


SHAPES = [
    "plain",
    "zipped",
    "zipped_with_longer",
    "zipped_with_shorter",
    "capped",
    "peeking",
    "rebuilding",
    "keeping_an_iterator",
    "validating",
]


def plans(workers):
    return st.builds(
        Plan,
        shape=st.sampled_from(SHAPES),
        data=st.sampled_from([*ORDERS, *STREAMS, *STREAMS]),
        noise=st.sampled_from(["global", "own", "twins", "late"]),
        workers=workers,
        is_persistent=st.booleans(),
        has_prefetcher=st.booleans(),
    )


def loaded(file):
    return torch.load(io.BytesIO(file), weights_only=True)


def check(plan, stops):
    bare, wrapped = Script(plan, wraps=False), Script(plan, wraps=True)
    assert wrapped.events == bare.events
    for stop in stops:
        done, file = wrapped.checkpoints[stop % len(wrapped.checkpoints)]
        resumed = Script(plan, wraps=True, saved=loaded(file))
        assert resumed.events == bare.events[done:], f"stop {stop}"


stops = st.lists(st.integers(0, 100), min_size=3, max_size=3)


@settings(max_examples=60)
@given(plans(st.just(0)), stops)
def test_scripts_without_workers(plan, stops):
    check(plan, stops)


@pytest.mark.slow
@settings(max_examples=8)
@given(plans(st.integers(1, 3)), stops)
@example(Plan("capped", "shuffle", workers=2, is_persistent=True), [2, 3, 4])
@example(Plan("zipped_with_longer", "shuffled stream", workers=3, is_persistent=True), [3, 4, 5])
def test_scripts_with_workers(plan, stops):
    check(plan, stops)
