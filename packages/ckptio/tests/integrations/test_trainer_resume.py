"""A prepared Trainer trains as a stock one, and resumes bit for bit."""

import shutil
import signal

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("accelerate")
pytest.importorskip("transformers")

import transformers

from ckptio.transformers import prepare_trainer
from testkit.compare import assert_identical, differences
from testkit.finetuning import Plain, Rows, Stream, make_model, make_trainer, on, outcome

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*fork", "error::UserWarning:ckptio"),
    pytest.mark.slow,
    pytest.mark.compat,
]


@pytest.fixture
def train(tmp_path, device):
    def train(resume=None, *, name="run", stock=False, signals=(), **options):
        options |= {key: options[key]() for key in ("callbacks", "data") if key in options}
        trainer = make_trainer(tmp_path / name, device, **options)
        if not stock:
            prepare_trainer(trainer, stop_signals=signals)
        torch.rand(1 if resume else 0)  # What happens before a resume must not matter.
        step = isinstance(resume, int) and resume is not True
        trainer.train(str(tmp_path / "run" / f"checkpoint-{resume}") if step else resume)
        return trainer

    return train


def lora():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, lora_dropout=0.2, target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(make_model(), config)


def added_adapter():
    peft = pytest.importorskip("peft")
    model = make_model()
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))
    return model


def lora_with_statistics():
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(Plain(), peft.LoraConfig(r=1, target_modules=["layers.1"]))


class OwnIteration(torch.utils.data.DataLoader):
    def __iter__(self):
        return super().__iter__()


class OwnLoader(transformers.Trainer):
    def get_train_dataloader(self):
        return OwnIteration(self.train_dataset, 2, shuffle=True, collate_fn=self.data_collator)


def experts():
    """A model whose weights `save_pretrained` stores under other names."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 32}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 2}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, **heads))


def drawing():
    def draw(state, control):
        torch.rand(1)

    events = "train_begin", "epoch_begin", "step_begin", "step_end", "epoch_end", "save"
    return [on(**dict.fromkeys(events, draw))]


def short_epochs():
    def stop(state, control):
        control.should_epoch_stop = state.global_step == 3

    return [on(step_end=stop)]


PLATEAU = {
    "lr_scheduler_type": "reduce_lr_on_plateau",
    "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.9},
    "metric_for_best_model": "loss",
}
CASES = {
    "random batches": ({}, [1, 6, 7, 8, 14]),
    "workers": ({"dataloader_num_workers": 2}, [3, 7]),
    "persistent workers": (
        {"dataloader_num_workers": 1, "dataloader_persistent_workers": True},
        [3, 7, 9],
    ),
    "accumulation": ({"gradient_accumulation_steps": 3}, [1, 2, 3, 4]),
    "evaluation after each epoch": ({"eval_strategy": "epoch", **PLATEAU}, [6, 7, 14]),
    "evaluation by steps": ({"eval_strategy": "steps", "eval_on_start": True}, [2, 3, 7]),
    "saves after each epoch": ({"eval_strategy": "epoch", "save_strategy": "epoch"}, [7, 14]),
    "max_steps in mid-epoch": ({"max_steps": 9, "eval_strategy": "epoch"}, [8, 9]),
    "callbacks that draw": ({"callbacks": drawing}, [3, 7]),
    "callbacks that draw, by epoch": ({"callbacks": drawing, "save_strategy": "epoch"}, [7]),
    "a callback that ends an epoch": ({"callbacks": short_epochs}, [3, 5]),
    "grouped by length": ({"train_sampling_strategy": "group_by_length"}, [3, 9]),
    "stream": ({"data": Stream, "max_steps": 16}, [3, 7, 9]),
    "stream, workers": ({"data": Stream, "max_steps": 16, "dataloader_num_workers": 1}, [3, 9]),
    "peft": ({"model": lora}, [3]),
    "peft, batch norm": ({"model": lora_with_statistics, "remove_unused_columns": False}, [3]),
    "add_adapter": ({"model": added_adapter}, [3]),
    "a loader of its own": ({"kind": OwnLoader}, [3, 9]),
    "renamed weights": ({"model": experts}, [3]),
    "plain module": ({"model": Plain}, [3]),
    "bfloat16": ({"model": lambda: make_model().bfloat16(), "optim": "adafactor"}, [3]),
    "Seq2SeqTrainer": ({"kind": transformers.Seq2SeqTrainer}, [3]),
}


@pytest.mark.parametrize("case", CASES)
def test_a_resume_equals_the_uninterrupted_run(case, train):
    options, steps = CASES[case]
    expected = outcome(train(**options))
    options = options | ({} if "save_strategy" in options else {"save_steps": 99})
    for step in steps:
        assert differences(outcome(train(step, name="again", **options)), expected) == [], step


@given(
    accumulation=st.integers(1, 3),
    evaluation=st.sampled_from([{}, {"eval_strategy": "epoch"}, {"eval_strategy": "steps"}]),
    eval_steps=st.integers(1, 4),
    data=st.sampled_from([Stream, lambda: Rows(is_random=True)]),
    workers=st.integers(0, 1),
    step=st.integers(1, 8),
)
@settings(max_examples=8)
def test_stock_prepared_and_resumed_runs_are_equal(
    accumulation, evaluation, eval_steps, data, workers, step, train, tmp_path
):
    options = evaluation | {"gradient_accumulation_steps": accumulation, "eval_steps": eval_steps}
    options |= {"data": data, "dataloader_num_workers": workers, "max_steps": 9}
    shutil.rmtree(tmp_path)
    expected = outcome(train(name="stock", stock=True, save_strategy="no", **options))
    assert_identical(outcome(train(name="straight", save_steps=step, **options)), expected)
    with pytest.raises(KeyboardInterrupt):
        train(callbacks=stopping_at(step + 1, interrupt), save_steps=step, **options)
    assert_identical(outcome(train(True, save_steps=step, **options)), expected)


def test_only_the_last_few_skipped_batches_are_loaded_again(train):
    first, second = Rows(count=80), Rows(count=80)
    train(data=lambda: first, save_steps=35, max_steps=40)
    train(35, name="again", data=lambda: second, max_steps=40)
    assert 10 <= len(second.loaded) <= 30
    assert second.loaded == first.loaded[-len(second.loaded) :]


@pytest.mark.parametrize(
    "options", [{}, {"gradient_accumulation_steps": 2, "eval_strategy": "epoch"}]
)
def test_with_fixed_batches_it_trains_as_the_stock_trainer_and_resumes_its_folders(options, train):
    options = options | {"is_random": False, "logging_steps": 1}
    expected = outcome(train(stock=True, **options))
    for resume in None, 2, expected["step"] // 2:
        assert_identical(outcome(train(resume, name="ours", **options, save_steps=99)), expected)


def test_the_stock_trainer_resumes_its_folders(train):
    expected = outcome(train(is_random=False))["weights"]
    assert_identical(outcome(train(3, name="b", stock=True, is_random=False))["weights"], expected)


def test_the_stock_trainer_is_not_exact_and_its_folders_are_unchecked(train, caplog):
    expected = outcome(train(stock=True))["weights"]
    assert differences(outcome(train(3, name="b", stock=True))["weights"], expected)
    with caplog.at_level("INFO", "ckptio"):
        assert train(3, name="c").state.global_step == 14
    assert "from step 3 is unchecked" in caplog.text


class Annealing(transformers.Trainer):
    count = 0

    def compute_loss(self, *args, **kwargs):
        self.count += 1
        return super().compute_loss(*args, **kwargs) / self.count


def test_a_resume_is_compared_with_the_old_run(train, caplog):
    train(save_steps=5)
    with caplog.at_level("INFO", "ckptio"):
        train(5, name="again")
    assert "from step 5 is identical to the old run in its next 3 steps" in caplog.text
    train(kind=Annealing, save_steps=5, max_grad_norm=0)
    with pytest.warns(UserWarning, match="from step 5 is not the old run.*the gradients differ"):
        train(5, name="annealing", kind=Annealing, max_grad_norm=0)


def interrupt(control):
    raise KeyboardInterrupt


def stopping_at(step, stop):
    return lambda: [on(step_end=lambda state, control: state.global_step == step and stop(control))]


@pytest.mark.parametrize("step", [3, 7])
@pytest.mark.parametrize("strategy", ["epoch", "best", "no"])
def test_a_stop_signal_saves_and_the_same_command_goes_on(step, strategy, train):
    options = {"save_strategy": strategy, "eval_strategy": "epoch", **PLATEAU}
    options |= {"save_total_limit": 1, "signals": signal.SIGUSR1}
    send = stopping_at(step, lambda control: signal.raise_signal(signal.SIGUSR1))
    handler = signal.getsignal(signal.SIGUSR1)
    assert train(True, callbacks=send, **options).state.global_step == step
    assert signal.getsignal(signal.SIGUSR1) is handler
    expected = outcome(train(True, name="straight", **options))
    assert_identical(outcome(train(True, **options)), expected)


def test_a_run_that_a_callback_stopped_goes_on_as_if_it_had_not(train):
    options = {"save_strategy": "epoch", "eval_strategy": "epoch"}
    stop = stopping_at(3, lambda control: setattr(control, "should_training_stop", True))
    train(callbacks=stop, **options)
    expected = outcome(train(name="straight", **options))["weights"]
    assert_identical(outcome(train(True, **options))["weights"], expected)


def test_early_stopping_keeps_its_count_and_its_verdict(train, tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    options["callbacks"] = lambda: [transformers.EarlyStoppingCallback(3, 10.0)]
    expected = outcome(train(**options))
    assert expected["step"] == 4
    assert_identical(outcome(train(True, **options)), expected)
    shutil.rmtree(tmp_path / "run" / "checkpoint-4")
    assert_identical(outcome(train(True, **options)), expected)


class OwnLoop(transformers.Trainer):
    _run_epoch = transformers.Trainer._run_epoch


def test_a_class_with_its_own_loop_resumes_as_the_stock_trainer(train):
    options = {"kind": OwnLoop, "is_random": False, "eval_strategy": "epoch", "logging_steps": 1}
    expected = outcome(train(**options))
    assert_identical(outcome(train(9, name="again", **options)), expected)


class Recording(transformers.Trainer):
    def training_step(self, model, inputs, *args):
        self.seen = [*getattr(self, "seen", []), *inputs["labels"][:, 0].tolist()]
        return super().training_step(model, inputs, *args)


@pytest.mark.parametrize("step", [2, 7, 9])
@pytest.mark.parametrize(
    "change", [{"per_device_train_batch_size": 3}, {"gradient_accumulation_steps": 3}], ids=str
)
def test_another_batch_size_goes_on_from_the_same_sample(change, step, train):
    options = {"kind": Recording, "is_random": False}
    samples = train(**options).seen
    changed = train(step, name="again", **options, **change)
    assert changed.seen == samples[2 * step - (step >= 7) :]
    assert changed.state.global_step == changed.state.max_steps


def test_the_run_with_another_batch_size_resumes_exactly_too(train, tmp_path):
    train(max_steps=2)
    expected = outcome(train(True, per_device_train_batch_size=3))
    for step in range(4, expected["step"] + 1):
        shutil.rmtree(tmp_path / "run" / f"checkpoint-{step}")
    assert_identical(outcome(train(True, per_device_train_batch_size=3)), expected)


def test_another_learning_rate_takes_effect(train):
    train(max_steps=2, lr_scheduler_type="constant")
    resumed = train(True, max_steps=4, lr_scheduler_type="constant", learning_rate=0.5)
    assert {group["lr"] for group in resumed.optimizer.param_groups} == {0.5}


def larger():
    (model := Plain()).extra = torch.nn.Buffer(torch.ones(1))
    return model


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        ({"save_only_model": True}, {}, "has no optimizer"),
        ({}, {"data": lambda: Rows(count=15)}, "length was 13 and is now 15"),
        ({"model": Plain}, {"model": larger}, r"no weights for \['extra'\]"),
    ],
)
def test_what_is_not_the_same_run_is_refused_with_a_way_out(first, second, reason, train):
    train(max_steps=3, **first)
    with pytest.raises(ValueError, match=f"{reason}.*from_pretrained"):
        train(True, max_steps=9, **second)


def test_ignore_data_skip_starts_the_epoch_again(train):
    first, second = Rows(), Rows()
    train(data=lambda: first)
    train(10, name="again", data=lambda: second, ignore_data_skip=True)
    assert second.loaded[:8] == first.loaded[13 : 13 + 8]
    train(10, name="longer", data=lambda: Rows(count=15), ignore_data_skip=True)
