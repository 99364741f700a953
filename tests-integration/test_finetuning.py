"""ckptio and schedcb on one Trainer from transformers, in either order."""

import signal

import pytest

pytest.importorskip("accelerate")
pytest.importorskip("transformers")

import ckptio.transformers
import schedcb.transformers
from testkit.compare import assert_identical
from testkit.finetuning import make_trainer, on, outcome

pytestmark = [
    pytest.mark.filterwarnings("error::UserWarning:ckptio", "error::UserWarning:schedcb"),
    pytest.mark.slow,
    pytest.mark.compat,
]


@pytest.mark.parametrize("order", [1, -1], ids=["ckptio first", "schedcb first"])
@pytest.mark.parametrize("strategy", ["epoch", "steps"])
def test_both_resume_bit_for_bit(order, strategy, tmp_path, device):
    def train(name, resume=True, stop_at=None, save_steps=99):
        def stop(state, control):
            if state.global_step == stop_at:
                signal.raise_signal(signal.SIGUSR1)

        options = {"eval_strategy": strategy, "max_steps": 16, "save_steps": save_steps}
        trainer = make_trainer(tmp_path / name, device, callbacks=[on(step_end=stop)], **options)
        schedules = [
            schedcb.ReduceLROnPlateau(factor=0.5, patience=0, threshold=0.9, warmup="25%"),
            schedcb.StepLR(1, param="eps"),
        ]
        steps = [
            lambda: ckptio.transformers.prepare_trainer(trainer, stop_signals=signal.SIGUSR1),
            lambda: [schedcb.transformers.prepare_trainer(trainer, each) for each in schedules],
        ]
        for step in steps[::order]:
            step()
        trainer.train(resume)
        return outcome(trainer)

    expected = train("straight", save_steps=1)
    assert expected["optimizer"]["param_groups"][0]["lr"] < 0.01
    for step in 6, 14:
        assert_identical(train(str(step), f"{tmp_path}/straight/checkpoint-{step}"), expected)
    assert train("stopped", stop_at=9)["step"] == 9
    assert_identical(train("stopped"), expected)


def test_another_learning_rate_takes_effect_under_a_schedule(tmp_path, device):
    for steps, rate in (2, 0.01), (4, 0.5):
        trainer = make_trainer(tmp_path, device, max_steps=steps, learning_rate=rate)
        schedcb.transformers.prepare_trainer(trainer, schedcb.ExponentialLR(0.5, interval="step"))
        ckptio.transformers.prepare_trainer(trainer).train(True)
    assert trainer.optimizer.param_groups[0]["lr"] == 0.5 * 0.5**4
