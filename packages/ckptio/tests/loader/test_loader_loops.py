"""What `epoch` and `position` say in each shape of loop, and what a look at a batch costs."""

import gc
import multiprocessing
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from ckptio import ResumableLoader

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:This DataLoader will create")


def bare(**options):
    torch.manual_seed(0)
    return DataLoader(range(12), 2, shuffle=True, collate_fn=list, **options)


def resumed_at(position):
    """Return a loader that was restored at a batch of epoch 0, and the run that it goes on with."""
    batches = iter(loader := ResumableLoader(bare()))
    list(islice(batches, position))
    state = loader.state_dict()
    rest = [list(batches), list(loader)]
    (resumed := ResumableLoader(bare())).load_state_dict(state)
    return resumed, rest


def test_attributes_are_the_bare_loaders():
    sampler = DistributedSampler(range(12), 2, 1)
    loader = ResumableLoader(inner := DataLoader(range(12), 2, sampler=sampler))
    assert (len(loader), len(loader.dataset), loader.batch_size) == (3, 12, 2)
    assert isinstance(loader.sampler, DistributedSampler)
    assert (len(loader.sampler), loader.sampler.rank) == (6, 1)
    assert list(loader.sampler) == list(sampler)
    loader.collate_fn = sum
    assert inner.collate_fn is sum
    loader.sampler.set_epoch(4)
    assert list(loader) == list(inner)
    assert (sampler.epoch, loader.epoch) == (4, 5)
    with pytest.raises(AttributeError, match="colour"):
        _ = loader.colour


def test_the_loop_after_a_break_starts_an_epoch_and_adding_one_skips_none():
    loader, seen = ResumableLoader(bare()), []
    for adds_one in False, True, False:
        for position, _ in enumerate(loader, loader.position):
            if position == 2:
                seen.append((loader.epoch, loader.position))
                break
        assert (loader.epoch, loader.position) == (seen[-1][0], 0)
        if adds_one:
            loader.epoch += 1
    assert seen == [(0, 3), (1, 3), (2, 3)]


def orders(wrap, epochs, *, rebuilds, saved=None):
    """Return each epoch's order in a script that calls `set_epoch` itself, counting from 1."""
    sampler, loader, found = DistributedSampler(range(12), 1, 0), None, []
    for epoch in epochs:
        sampler.set_epoch(epoch + 1)
        if rebuilds or loader is None:
            loader = wrap(DataLoader(range(12), 2, sampler=sampler, collate_fn=list))
        if saved and not found:
            loader.load_state_dict(saved)
        batches = iter(loader)
        found.append(
            [list(islice(batches, 2)), getattr(loader, "state_dict", dict)(), list(batches)]
        )
    return found


@pytest.mark.parametrize("rebuilds", [False, True])
def test_a_script_that_calls_set_epoch_keeps_its_own_numbers(rebuilds):
    expected = [first + rest for first, _, rest in orders(lambda x: x, range(3), rebuilds=rebuilds)]
    wrapped = orders(ResumableLoader, range(3), rebuilds=rebuilds)
    assert [first + rest for first, _, rest in wrapped] == expected
    resumed = orders(ResumableLoader, range(1, 3), rebuilds=rebuilds, saved=wrapped[1][1])
    assert [first + rest for first, _, rest in resumed] == [expected[1][2:], expected[2]]


def test_a_save_after_a_break_goes_on_with_the_next_batch():
    expected = list(bare())
    loader = ResumableLoader(bare())
    for position, _ in enumerate(loader):
        if position == 2:
            break
    state = loader.state_dict()
    (resumed := ResumableLoader(bare())).load_state_dict(state)
    assert list(enumerate(resumed, resumed.position)) == list(enumerate(expected))[3:]


def test_a_capped_validation_is_over_once_training_has_gone_on():
    validation = ResumableLoader(bare())
    list(islice(validation, 2))
    for _ in ResumableLoader(bare()):
        torch.optim.SGD([torch.ones(1)]).step()
    state, expected = validation.state_dict(), list(islice(validation, 2))
    (resumed := ResumableLoader(bare())).load_state_dict(state)
    assert (resumed.position, list(islice(resumed, 2)), resumed.epoch) == (0, expected, 1)


def test_a_look_in_the_first_run_costs_no_epoch():
    loader = ResumableLoader(bare())
    next(iter(loader))
    kept = iter(loader)
    next(kept)
    assert [loader.epoch for _ in loader] == [0] * 6
    assert loader.epoch == 1


def look_at_once(loader):
    assert next(iter(loader))


def look_in_two_lines(loader):
    batches = iter(loader)
    assert next(batches)


@pytest.mark.parametrize(
    ("look", "position"),
    [(look_at_once, 2), (look_at_once, 5), (look_at_once, 6), (look_in_two_lines, 5)],
)
def test_looks_after_a_restore_leave_no_trace(look, position):
    loader, rest = resumed_at(position)
    look(loader)
    look(loader)
    assert (loader.epoch, loader.position) == (0, position)
    assert [list(loader), list(loader)] == rest


def test_a_single_batch_that_is_trained_on_is_no_look():
    loader, _ = resumed_at(2)
    batches = iter(loader)
    next(batches)
    torch.optim.SGD([torch.ones(1)]).step()
    del batches
    assert [loader.epoch for _ in loader] == [1] * 6


def test_a_run_that_takes_each_batch_by_a_look_resumes():
    loader = ResumableLoader(bare())
    next(iter(loader))
    state = loader.state_dict()
    expected = [next(iter(loader)) for _ in range(3)]
    (resumed := ResumableLoader(bare())).load_state_dict(state)
    assert [next(iter(resumed)) for _ in range(3)] == expected


@pytest.mark.parametrize("passes", [0, 1])
def test_the_looks_of_a_run_that_has_trained_since_the_restore_are_its_own(passes):
    def looks(loader):
        torch.optim.SGD([torch.ones(1)]).step()
        return [next(iter(loader)) for _ in range(3)]

    loader = ResumableLoader(bare())
    for _ in range(passes):
        list(loader)
    state, expected = loader.state_dict(), looks(loader)
    (resumed := ResumableLoader(bare())).load_state_dict(state)
    assert looks(resumed) == expected


def nested(loader, save=lambda: None):
    for batch in loader:
        inner = list(loader)
        save()
        yield batch, inner


def zipped(loader, save=lambda: None):
    for pair in zip(loader, loader, strict=False):
        save()
        yield pair


@pytest.mark.parametrize("loop", [nested, zipped])
def test_two_loops_over_one_loader_are_the_bare_loaders_and_resume(loop):
    expected, states = list(loop(bare())), []
    loader = ResumableLoader(bare())
    assert list(loop(loader, lambda: states.append(loader.state_dict()))) == expected
    assert loader.epoch == 1
    (resumed := ResumableLoader(bare())).load_state_dict(states[1])
    assert list(loop(resumed)) == expected[2:]


def test_an_iterator_that_is_left_in_a_variable_does_not_hold_the_epoch_back():
    stale = iter(loader := ResumableLoader(bare()))
    next(stale)
    next(stale)
    assert [{loader.epoch for _ in loader} for _ in range(3)] == [{1}, {2}, {3}]


def test_a_loop_whose_persistent_workers_were_taken_over_raises():
    with pytest.raises(RuntimeError, match="Another loop has started"):
        list(nested(ResumableLoader(bare(num_workers=1, persistent_workers=True))))


@pytest.mark.parametrize("is_persistent", [False, True])
def test_workers_end_when_the_bare_loaders_would(is_persistent):
    def workers():
        return len(set(multiprocessing.active_children()) - others)

    gc.collect()
    others = set(multiprocessing.active_children())
    gc.disable()
    try:
        loader = ResumableLoader(bare(num_workers=2, persistent_workers=is_persistent))
        list(loader)
        list(islice(loader, 2))
        assert workers() == 2 * is_persistent
        del loader
        assert workers() == 0
    finally:
        gc.enable()
