"""One command that is run again under `ExactResume`: unchanged, or with the user's changes."""

import contextlib
import shutil

import lightning.pytorch as pl
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptio.lightning import CheckpointIO, ExactResume
from testkit.compare import assert_identical
from testkit.trainers import make_loader, make_model, make_trainer, outcome

pytestmark = [
    pytest.mark.filterwarnings(
        "ignore:.*(many workers|exists and is not empty|GPU available|LeafSpec|set_vital|fork)",
        "ignore:.*(last checkpoint|before the epoch ended)",
    ),
    pytest.mark.compat,
]


class Kill(pl.Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, *args):
        if trainer.global_step == self.step:
            raise InterruptedError


@pytest.fixture
def run(device, tmp_path):
    def run(*callbacks, name="run", stock=False, every=1, hooks=None, loader=None, **options):
        pl.seed_everything(0, verbose=False)
        model = make_model(pl)
        model.register_buffer("average", torch.zeros(()))
        for hook, method in (hooks or {}).items():
            setattr(type(model), hook, method)
        saver = pl.callbacks.ModelCheckpoint(
            tmp_path / name, every_n_train_steps=every, save_last=True
        )
        ours = [] if stock else [ExactResume()]
        plugins = [] if stock else [CheckpointIO(background=True)]
        trainer = make_trainer(
            pl, device, tmp_path, [*callbacks, saver, *ours], plugins=plugins, **options
        )
        training = make_loader(**loader or {"resumable": "noisy"})._loader
        trainer.fit(model, training, make_loader(shuffle=False), ckpt_path="last")
        return trainer

    return run


@given(
    step=st.integers(1, 5),
    every=st.integers(1, 2),
    accumulation=st.integers(1, 3),
    validation=st.integers(1, 4),
    data=st.sampled_from(["noisy", "stream"]),
    workers=st.sampled_from([{}, {"workers": 2}, {"workers": 1, "persistent": True}]),
)
@settings(max_examples=15)
@pytest.mark.slow
def test_stock_added_and_resumed_runs_are_equal(
    step, every, accumulation, validation, data, workers, run, tmp_path
):
    options = {"accumulate_grad_batches": accumulation, "val_check_interval": validation}
    options |= {"every": every, "loader": {"resumable": data} | workers}
    shutil.rmtree(tmp_path, ignore_errors=True)
    expected = outcome(run(name="stock", stock=True, **options))
    assert_identical(outcome(run(name="straight", **options)), expected)
    with pytest.raises(InterruptedError):
        run(Kill(step), **options)
    assert_identical(outcome(run(**options)), expected)


class Anneal(pl.Callback):
    def on_train_epoch_start(self, trainer, module):
        module.network[1].p = 0.1 * (trainer.current_epoch + 1)


def update_average(module, *args):
    module.average.lerp_(module.network[0].weight.detach().sum(), 0.1)


@pytest.mark.parametrize(
    ("callbacks", "hooks"),
    [
        (lambda: [pl.callbacks.GradientAccumulationScheduler({1: 2})], {}),
        (lambda: [Anneal()], {}),
        (list, {"on_train_batch_end": update_average}),
    ],
    ids=["accumulation", "a callback's setting", "the module's hook"],
)
def test_what_hooks_did_before_the_save_is_kept(callbacks, hooks, run):
    expected = outcome(run(*callbacks(), name="stock", stock=True, hooks=hooks))
    with pytest.raises(InterruptedError):
        run(*callbacks(), Kill(5), hooks=hooks)
    assert_identical(outcome(run(*callbacks(), hooks=hooks)), expected)


def test_a_run_that_stopped_early_stays_stopped_until_its_patience_changes(run):
    def steps(patience):
        stopping = pl.callbacks.EarlyStopping("val_loss", min_delta=1e9, patience=patience)
        return run(stopping, every=None, max_epochs=9).global_step

    assert [steps(1), steps(1), steps(1), steps(3), steps(3)] == [8, 8, 8, 16, 16]


def test_weights_that_have_gone_nan_never_replace_the_last_checkpoint(run):
    class Diverge(pl.Callback):
        def on_train_batch_start(self, trainer, module, *args):
            if trainer.global_step == 5:
                module.network[0].weight.data.fill_(torch.nan)

    with pytest.warns(UserWarning, match="Step 6 has NaN in its weights"):
        run(Diverge())
    assert_identical(outcome(run()), outcome(run(name="stock", stock=True)))


def test_another_learning_rate_takes_effect(run):
    def with_rate(rate):
        return {"configure_optimizers": lambda self: torch.optim.SGD(self.parameters(), rate)}

    run(hooks=with_rate(0.1), max_epochs=1)
    resumed = run(hooks=with_rate(0.001), max_epochs=2)
    assert resumed.optimizers[0].param_groups[0]["lr"] == 0.001


def test_lightning_alone_resumes_the_checkpoint(run):
    run(every=None, max_epochs=1)
    with pytest.warns(UserWarning, match="Be aware that when using"):
        assert run(every=None, stock=True).global_step == 12


@pytest.mark.parametrize("every", [None, 3])
def test_another_batch_size_takes_effect(every, device, tmp_path):
    for epochs, batch_size in (1, 4), (3, 2):
        saver = pl.callbacks.ModelCheckpoint(tmp_path, every_n_train_steps=every, save_last=True)
        trainer = make_trainer(pl, device, tmp_path, [ExactResume(), saver], max_epochs=epochs)
        loader = torch.utils.data.DataLoader(torch.ones(16, 4), batch_size, shuffle=True)
        trainer.fit(make_model(pl), loader, loader, ckpt_path="last")
    assert trainer.global_step == (3 + 2 if every else 4) + 8 + 8


@pytest.fixture
def attempt(device, tmp_path):
    """Fit on numbered rows until a step. `events` gets each row, and each validation."""

    class Noting(pl.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            attempt.events += batch[:, 0].int().tolist()

        def on_validation_start(self, trainer, module):
            attempt.events.append("validation")

    def attempt(batch_size, until=None, *, name="run", rows=14, order=None, savers=1, stock=False):
        torch.manual_seed(0)
        data = torch.arange(float(rows)).repeat(4, 1).T
        options = order(data) if order else {"shuffle": True}
        loader = torch.utils.data.DataLoader(data, batch_size, **options)
        callbacks = [*([] if stock else [ExactResume()]), Noting(), Kill(until)]
        for number in range(savers):
            folder = tmp_path / f"{name}-{number}"
            saver = type(f"Saver{number}", (pl.callbacks.ModelCheckpoint,), {})
            callbacks.append(saver(folder, every_n_train_steps=1, save_last=True))
        limits = {"max_epochs": 2, "num_sanity_val_steps": 0}
        trainer = make_trainer(pl, device, tmp_path, callbacks, **limits)
        with contextlib.suppress(InterruptedError):
            trainer.fit(make_model(pl), loader, make_loader(shuffle=False), ckpt_path="last")

    attempt.events = []
    return attempt


ORDERS = {
    "shuffled": None,
    "own generator": lambda data: {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
    "distributed": lambda data: {"sampler": torch.utils.data.DistributedSampler(data, 2, 1)},
}


@pytest.mark.parametrize(
    ("order", "attempts"),
    [
        ("shuffled", [(4, 1), (3, 2), (3, 3), (2, None)]),
        ("shuffled", [(4, 4), (5, None)]),
        ("shuffled", [(1, 1), (8, None)]),
        ("own generator", [(2, 3), (5, None)]),
        ("distributed", [(2, 1), (3, None)]),
    ],
)
def test_another_batch_size_goes_on_from_the_same_sample(order, attempts, attempt, recwarn):
    attempt(4, name="straight", order=ORDERS[order])
    expected = attempt.events
    attempt.events = []
    for batch_size, until in attempts:
        attempt(batch_size, until, order=ORDERS[order])
    events = attempt.events
    if attempts[0] == (4, 4):  # The kill came after the validation, which is then repeated.
        events.remove("validation")
    second = expected.index("validation") + 1
    assert events[:second] == expected[:second]
    assert events[second:] != events[:second]
    assert sorted(events[second:-1]) == sorted(expected[second:-1])
    assert not [each for each in recwarn if "ckptio" in each.filename]


def test_another_batch_size_is_refused_if_samples_would_repeat(attempt):
    def order(data):
        return {"sampler": list(range(len(data)))}

    attempt(4, 2, order=order)
    with pytest.raises(ValueError, match=r"batch size was 4 and is now 2.*repeat"):
        attempt(2, order=order)


def test_another_dataset_is_refused_in_mid_epoch_and_the_ways_out_work(attempt):
    attempt(4, 2)
    attempt.events = []
    with pytest.raises(ValueError, match=r"length was 14 and is now 20.*without ExactResume"):
        attempt(4, rows=20)
    assert attempt.events == []
    attempt(4, 3)
    with pytest.warns(UserWarning, match="Be aware that when using"):
        attempt(4, rows=20, stock=True)
    assert sorted(attempt.events[-21:-1]) == list(range(20))


def test_another_dataset_takes_effect_after_an_epochs_last_batch(attempt):
    attempt(4, 4)
    attempt.events = []
    attempt(4, rows=20)
    assert sorted(each for each in attempt.events if each != "validation") == list(range(20))


def test_a_loader_state_of_a_later_release_is_refused(attempt, tmp_path):
    attempt(4, 2)
    for file in (tmp_path / "run-0").glob("*.ckpt"):
        checkpoint = torch.load(file)
        checkpoint["callbacks"]["ckptio.ExactResume"]["ranks"][0]["loaders"][0]["version"] = 99
        torch.save(checkpoint, file)
    with pytest.raises(ValueError, match=r"version 99.*upgrade"):
        attempt(4)


def test_every_folder_of_checkpoints_gets_a_witness(attempt, tmp_path):
    attempt(4, 2, savers=3)
    assert len(list(tmp_path.glob("run-*/.ckptio/witness-1-*"))) == 3


def test_a_stateful_loader_that_has_gained_a_generator_is_refused(device, tmp_path):
    def fit(epochs, **options):
        saver = pl.callbacks.ModelCheckpoint(tmp_path, save_last=True)
        trainer = make_trainer(pl, device, tmp_path, [ExactResume(), saver], max_epochs=epochs)
        loader = make_loader(stateful=True, **options)
        trainer.fit(make_model(pl), loader, make_loader(shuffle=False), ckpt_path="last")

    fit(1)
    with pytest.raises(ValueError, match=r"draw from \d generators, and had"):
        fit(2, generator=True)
