"""ResumableLoader over iterable datasets. The oracle is the run that was never interrupted."""

import pickle
import random
from itertools import count, islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import ckptio
from testkit.compare import assert_identical

from .saving import both_modes, run, stored

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:This DataLoader will create")


def shard(items):
    """Return this worker's items. Worker 0 has the fewest, and so ends first."""
    info = get_worker_info()
    if info is None or info.num_workers == 1:
        return items
    edges = [len(items) * n**2 // info.num_workers**2 for n in (info.id, info.id + 1)]
    return items[slice(*edges)]


class Plain(IterableDataset):
    def __iter__(self):
        return iter(shard(range(23)))


class Shuffled(IterableDataset):
    """All workers shuffle alike with an unseeded generator, and then take their shares."""

    def __init__(self):
        self.rng = random.Random()

    def __iter__(self):
        for index in shard(self.rng.sample(range(23), 23)):
            yield index, random.random(), np.random.rand(), torch.rand(()).item()


class Counting(IterableDataset):
    """Has an exact state, which includes an epoch that it counts itself."""

    def __init__(self, length=23):
        self.length, self.done, self.passes, self.fetched = length, 0, 0, set()

    def __iter__(self):
        for index in shard(range(self.length))[self.done :]:
            self.done += 1
            self.fetched.add(index)
            yield index, self.passes, random.random()
        self.done, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"done": self.done, "passes": self.passes}

    def load_state_dict(self, state):
        self.done, self.passes = state["done"], state["passes"]


class Buffered(IterableDataset):
    """Has a state that leaves its buffer out."""

    def __init__(self):
        self.source, self.buffer = Counting(), []

    def __iter__(self):
        for index, *_ in self.source:
            self.buffer.append(index)
            if len(self.buffer) > 3:
                yield self.buffer.pop(0)
        while self.buffer:
            yield self.buffer.pop(0)

    def state_dict(self):
        return self.source.state_dict()

    def load_state_dict(self, state):
        self.source.load_state_dict(state)


class Unloadable(Counting):
    """Has a state that `weights_only` refuses."""

    def set_epoch(self, epoch):
        self.passes = epoch

    def state_dict(self):
        return super().state_dict() | {"array": np.ones(2)}


class Demanding(Counting):
    def state_dict(self, num_samples_yielded):
        return super().state_dict()


class Lines(IterableDataset):
    """Has nothing to load a state into until a pass has begun."""

    def __iter__(self):
        self.cursor = {"line": 0}
        return self

    def __next__(self):
        if self.cursor["line"] == 23:
            raise StopIteration
        self.cursor["line"] += 1
        return self.cursor["line"]

    def state_dict(self):
        return dict(self.cursor)

    def load_state_dict(self, state):
        self.cursor.update(state)


class Nested(IterableDataset):
    """Keeps its place in a dict."""

    def __init__(self):
        self.place = {"done": 0}

    def __iter__(self):
        while self.place["done"] < 23:
            self.place["done"] += 1
            yield self.place["done"]

    def state_dict(self):
        return dict(self.place)

    def load_state_dict(self, state):
        self.place = dict(state)


def masking(samples):
    return samples, random.random()


def make(dataset, seed=None, **options):
    options = {"batch_size": 2, "collate_fn": masking} | options
    return ckptio.ResumableLoader(DataLoader(dataset, **options), seed=seed)


def assert_resumes(build, every=1):
    events, states = run(build(), 2)
    for done, state in list(enumerate(states, 1))[::every]:
        torch.manual_seed(done)
        (loader := build()).load_state_dict(state)
        assert run(loader, 2)[0] == events[done:]
    return events


@both_modes
@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.parametrize("dataset", [Shuffled, Counting, Buffered, Unloadable, Demanding, Lines])
@pytest.mark.slow
def test_resumes_exactly_after_every_batch_and_every_epoch(dataset, batch_size, seed):
    assert_resumes(lambda: make(dataset(), seed, batch_size=batch_size))


@pytest.mark.slow
@pytest.mark.parametrize("dataset", [Shuffled, Counting, Buffered])
@both_modes
def test_resumes_exactly_with_workers_that_end_at_different_times(dataset, seed):
    assert_resumes(lambda: make(dataset(), seed, num_workers=3, persistent_workers=True), every=3)


@pytest.mark.slow
def test_spawned_workers_give_the_batches_of_forked_ones():
    events, states = run(make(Shuffled(), num_workers=2), 1)
    loader = make(Shuffled(), num_workers=2, multiprocessing_context="spawn")
    loader.load_state_dict(states[2])
    assert run(loader, 1)[0] == events[3:]


@pytest.mark.parametrize(("workers", "drop_last"), [(0, False), (0, True), (3, False), (3, True)])
def test_batches_come_as_from_the_plain_loader(workers, drop_last):
    loader = DataLoader(Plain(), 2, num_workers=workers, drop_last=drop_last)
    assert_identical(list(ckptio.ResumableLoader(loader)), list(loader))


def test_with_a_seed_workers_share_a_shuffle_and_each_epoch_has_a_new_one():
    loader = make(Shuffled(), 0, num_workers=2)
    first, second = ([sample for samples, _ in loader for sample in samples] for _ in range(2))
    assert sorted(sample[0] for sample in first) == list(range(23))
    assert [sample[0] for sample in first] != [sample[0] for sample in second]
    assert len({sample[1] for sample in first + second}) == 46


def test_with_a_seed_loading_leaves_the_training_loops_generators_alone():
    rng = ckptio.RNGState((dataset := Shuffled()).rng)
    before = rng.state_dict()
    run(make(dataset, 0))
    assert_identical(rng.state_dict(), before)


@both_modes
def test_an_exact_state_spares_the_replay(seed):
    events, states = run(make(Counting(1000), seed), 1)
    (resumed := make(dataset := Counting(1000))).load_state_dict(states[399])
    assert list(resumed) == events[400:-1]
    assert len(dataset.fetched) <= (17 + 100) * 2


@both_modes
@pytest.mark.parametrize("dataset", [Counting, Nested])
@pytest.mark.parametrize("taken", [0, 1, 2, 10])
def test_going_back_in_one_process(dataset, taken, seed):
    batches = iter(loader := make(dataset(), seed))
    list(islice(batches, taken))
    state, rest = stored(loader), list(batches)
    loader.load_state_dict(state)
    assert list(loader) == rest


def test_a_replay_leaves_alone_what_the_training_loop_has_set():
    class Annotated(Plain):
        def __init__(self):
            self.step, self.trainer = 0, SimpleNamespace(epoch=0)

    batches = iter(loader := make(dataset := Annotated()))
    list(islice(batches, 3))
    dataset.step = 3
    resumed = make(dataset := Annotated())
    dataset.trainer.epoch = 5
    resumed.load_state_dict(stored(loader))
    assert len(list(resumed)) == 9
    assert (dataset.step, dataset.trainer.epoch) == (3, 5)


def test_a_long_stream_whose_noise_the_training_loop_shares_resumes_from_a_small_state():
    class Endless(IterableDataset):
        def __iter__(self):
            return ((index, random.random()) for index in count())

    def train(loader, steps):
        return [(batch, random.random()) for batch in islice(loader, steps)]

    batches = iter(loader := make(Endless()))
    train(batches, 3000)
    state, rest = stored(loader), train(batches, 5)
    assert len(pickle.dumps(state)) < 3_000_000
    (resumed := make(Endless())).load_state_dict(state)
    assert train(resumed, 5) == rest


@pytest.mark.parametrize("workers", [0, 1])
def test_changed_data_raises_and_the_epoch_can_be_dropped(workers):
    (loader := make(Plain(), num_workers=workers)).load_state_dict(run(make(Shuffled()))[1][3])
    with pytest.raises(ValueError, match="gave other batches than before the save"):
        list(loader)
    loader.epoch += 1
    assert [sample for samples, _ in loader for sample in samples] == list(range(23))


def test_another_number_of_workers_is_refused_except_between_epochs():
    _, states = run(make(Plain()))
    loader = make(Plain(), num_workers=2)
    with pytest.raises(ValueError, match=r"number of workers .* was 1 and is now 2"):
        loader.load_state_dict(states[3])
    loader.load_state_dict(states[12])
    assert sorted(sample for samples, _ in loader for sample in samples) == list(range(23))


@pytest.fixture
def hugging_face():
    if torch.__version__ < "2.10":
        pytest.skip("the oldest environment has no datasets")
    return pytest.importorskip("datasets").Dataset.from_dict({"n": list(range(80))})


@pytest.mark.slow
@pytest.mark.compat
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("buffer", [0, 10])
@both_modes
def test_a_hugging_face_stream_loses_no_batch(hugging_face, workers, buffer, seed):
    def build():
        dataset = hugging_face.to_iterable_dataset(num_shards=4)
        dataset = dataset.shuffle(seed=1, buffer_size=buffer) if buffer else dataset
        next(iter(dataset))  # A look at the data, which changes the dataset's state.
        return make(dataset, seed, num_workers=workers)

    events = assert_resumes(build, every=13)
    assert sorted(row["n"] for rows, _ in events[:40] for row in rows) == list(range(80))


@pytest.mark.slow
@pytest.mark.compat
def test_a_hugging_face_stream_skips_by_its_state_and_can_go_back(hugging_face):
    loads = []

    def build():
        return make(hugging_face.to_iterable_dataset().map(lambda row: loads.append(1) or row))

    events, states = run(build(), 1)
    (loader := build()).load_state_dict(states[35])
    loads.clear()
    assert run(loader, 1)[0] == events[36:]
    assert len(loads) < 60  # Of 80. A stream that reaches many objects gives its state less often.
    loader.epoch = 0
    assert [rows for rows, _ in loader] == [rows for rows, _ in events[:-1]]


@pytest.mark.slow
@pytest.mark.compat
@both_modes
def test_a_hugging_face_stream_keeps_its_validation_rows_out(hugging_face, seed):
    shuffled = hugging_face.to_iterable_dataset(num_shards=4).shuffle(seed=1, buffer_size=30)
    training = [row["n"] for rows, _ in make(shuffled.skip(20), seed) for row in rows]
    assert sorted(training + [row["n"] for row in shuffled.take(20)]) == list(range(80))


@pytest.mark.slow
@pytest.mark.compat
@both_modes
def test_a_hugging_face_shuffle_without_a_seed_is_reported(hugging_face, seed):
    first, second = (make(hugging_face.to_iterable_dataset().shuffle(), seed) for _ in range(2))
    with pytest.warns(UserWarning, match="Pass a fixed seed= to shuffle"):
        second.load_state_dict(stored(first))
