"""One command that is run again under `ExactResume`: unchanged, or with the user's changes."""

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
    assert trainer.global_step == (8 if every else 4) + 8 + 8
