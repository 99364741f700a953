"""Schedules under a real Trainer from transformers."""

import pytest
import torch

pytest.importorskip("accelerate")
pytest.importorskip("transformers")

import schedcb
from schedcb.transformers import prepare_trainer
from testkit.compare import assert_identical
from testkit.finetuning import Rows, Stream, make_model, make_trainer, on

pytestmark = [
    pytest.mark.filterwarnings("error::UserWarning:schedcb"),
    pytest.mark.slow,
    pytest.mark.compat,
]


@pytest.fixture
def train(tmp_path, device):
    def train(*schedules, resume=None, change=lambda trainer: None, **options):
        """Return the Trainer, with the `lr` and `weight_decay` of each step as `used`."""

        def note(state, control):
            group = trainer.optimizer.param_groups[0]
            trainer.used.append((group["lr"], group["weight_decay"]))

        defaults = {"is_random": False, "logging_steps": 1, "weight_decay": 0.1, "save_steps": 99}
        note = on(pre_optimizer_step=note)
        trainer = make_trainer(tmp_path, device, callbacks=[note], **defaults | options)
        trainer.used = []
        change(trainer)
        for schedule in schedules:
            assert prepare_trainer(trainer, schedule) is trainer
        trainer.train(resume and str(tmp_path / f"checkpoint-{resume}"))
        return trainer

    return train


def rates(trainer):
    return [rate for rate, _ in trainer.used]


def torchs(make, steps, *, every=1):
    optimizer = torch.optim.AdamW([torch.zeros(1)], lr=0.01)
    scheduler, values = make(optimizer), []
    for step in range(1, steps + 1):
        values.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        if step % every == 0:
            scheduler.step()
    return values


def plateau(**options):
    return schedcb.ReduceLROnPlateau(factor=0.5, patience=0, threshold=0.9, **options)


@pytest.mark.parametrize(
    ("options", "steps"),
    [({}, 14), ({"gradient_accumulation_steps": 2}, 8), ({"max_steps": 9, "data": Stream()}, 9)],
)
def test_the_length_is_the_trainers_and_the_log_has_each_steps_rate(options, steps, train):
    trainer = train(schedcb.OneCycleLR(0.1), **options)
    expected = torchs(lambda o: torch.optim.lr_scheduler.OneCycleLR(o, 0.1, steps), steps)
    assert rates(trainer) == expected
    assert [e["learning_rate"] for e in trainer.state.log_history if "loss" in e] == expected


@pytest.mark.parametrize("options", [{}, {"max_steps": 14, "data": Stream()}])
def test_an_epoch_schedule_steps_after_each_epoch(options, train):
    expected = torchs(lambda o: torch.optim.lr_scheduler.StepLR(o, 1), 14, every=7)
    assert rates(train(schedcb.StepLR(1), **options)) == expected


@pytest.mark.parametrize("monitor", ["val_loss", "eval_loss", "loss"])
def test_a_plateau_sees_each_evaluation_of_the_training(monitor, train):
    schedule = plateau(monitor=monitor)
    trainer = train(schedule, eval_strategy="steps", eval_steps=4, eval_on_start=True, max_steps=12)
    assert rates(trainer) == [0.01] * 8 + [0.005] * 4
    before = schedule.state_dict()
    trainer.evaluate()
    assert_identical(schedule.state_dict(), before)


def test_a_plateau_finds_its_metric_among_several_datasets_or_raises(train):
    def two(trainer):
        trainer.eval_dataset = {"a": Rows(count=2), "b": Rows(count=3)}

    options = {"eval_strategy": "steps", "eval_steps": 1, "max_steps": 3, "change": two}
    assert rates(train(plateau(monitor="eval_b_loss"), **options)) == [0.01, 0.01, 0.005]
    with pytest.raises(KeyError, match=r"'val_loss'.*eval_a_loss.*eval_b_loss"):
        train(plateau(), **options)


SCHEDULES = {
    "steps": lambda: [schedcb.CosineAnnealingLR(interval="step", warmup="30%")],
    "epochs": lambda: [schedcb.StepLR(1, warmup=3)],
    "plateau": lambda: [plateau(), schedcb.ExponentialLR(0.5, param="weight_decay")],
    "beside the Trainer's": lambda: [schedcb.ExponentialLR(0.5, param="weight_decay")],
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_resume_has_the_same_values(name, train):
    options = {"eval_strategy": "epoch", "max_steps": 16}
    expected = train(*SCHEDULES[name](), save_steps=2, **options).used
    for step in 2, 8, 14:
        assert train(*SCHEDULES[name](), resume=step, **options).used == expected[step:]


def test_a_resume_with_larger_steps_keeps_its_tokens_and_ends_with_the_run(train):
    def make(tokens):
        config = {"name": "WarmupStableDecay", "decay": "400 tokens", "warmup": "600 tokens"}
        return schedcb.from_config(config | {"tokens_per_step": tokens})

    train(make(100), max_steps=4, save_steps=4)
    trainer = train(make(200), resume=4, max_steps=8, gradient_accumulation_steps=2)
    in_steps = schedcb.WarmupStableDecay(2, warmup=3)
    assert rates(trainer) == schedcb.simulate(in_steps, initial=0.01, total_steps=6)[2:]


def test_a_schedule_for_another_value_leaves_the_trainers_learning_rate(train):
    trainer = train(schedcb.ExponentialLR(0.5, param="weight_decay"))
    assert rates(trainer) == rates(train())
    assert [decay for _, decay in trainer.used] == [0.1] * 7 + [0.05] * 7


def test_a_checkpoint_without_the_schedule_warns_and_skips_ahead(train):
    train(save_steps=4)
    with pytest.warns(UserWarning, match="without a saved state for its StepLR"):
        assert rates(train(schedcb.StepLR(1), resume=8)) == [0.001] * 6


@pytest.mark.parametrize("model_init", [None, lambda: make_model()])
def test_a_second_train_starts_the_schedule_again(model_init, train):
    trainer = train(schedcb.StepLR(1), change=lambda t: setattr(t, "model_init", model_init))
    trainer.train()
    assert rates(trainer) == ([0.01] * 7 + [0.001] * 7) * 2


def test_a_trainer_that_has_trained_can_be_prepared(train):
    trainer = train(schedcb.ConstantLR(1.0), change=lambda trainer: trainer.train(), max_steps=2)
    assert rates(trainer)[2:] == [0.01, 0.01]


def test_what_cannot_work_is_refused(train):
    def give_scheduler(trainer):
        trainer.lr_scheduler = torch.optim.lr_scheduler.StepLR(trainer.create_optimizer(), 1)

    with pytest.raises(ValueError, match=r"optimizers=\(optimizer, None\)"):
        train(schedcb.StepLR(1), change=give_scheduler)
    with pytest.raises(ValueError, match="never evaluates"):
        train(plateau())
    with pytest.raises(NotImplementedError, match="DeepSpeed"):
        train(schedcb.StepLR(1), change=lambda t: setattr(t, "is_deepspeed_enabled", True))
    with pytest.raises(TypeError, match="takes a schedule"):
        train("cosine")
    with pytest.raises(TypeError, match="takes a Trainer"):
        prepare_trainer(None, schedcb.StepLR(1))
