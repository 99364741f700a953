"""Lengths in tokens. The oracle is the same schedule in steps."""

import itertools

import pytest
import yaml

from schedcb import (
    ChainedScheduler,
    CosineAnnealingLR,
    ExponentialLR,
    InverseSqrt,
    LinearLR,
    MultiStepLR,
    OneCycleLR,
    ReduceLROnPlateau,
    SequentialLR,
    StepLR,
    WarmupStableDecay,
    from_config,
    simulate,
)

PLANS = {
    "the whole run": (
        lambda **o: CosineAnnealingLR(warmup="500M tokens", total_steps="2B tokens", **o),
        lambda: CosineAnnealingLR(20, warmup=5, interval="step"),
    ),
    "a decay": (
        lambda **o: WarmupStableDecay("0.4b Tokens", total_steps="1.5e9 tokens", **o),
        lambda: WarmupStableDecay(4, total_steps=15),
    ),
    "rounded": (
        lambda **o: MultiStepLR(["1 token", "240000K tokens", "0.00026T tokens"], **o),
        lambda: MultiStepLR([1, 2, 3], interval="step"),
    ),
    "a cycle": (
        lambda **o: OneCycleLR(1.0, "1B tokens", warmup="50%", **o),
        lambda: OneCycleLR(1.0, 10, warmup=5),
    ),
    "a timescale": (
        lambda **o: InverseSqrt(warmup="300M tokens", **o),
        lambda: InverseSqrt(warmup=3),
    ),
    "phases": (
        lambda **o: SequentialLR(
            [LinearLR(total_iters="300M tokens"), CosineAnnealingLR()], ["300M tokens"], **o
        ),
        lambda: SequentialLR([LinearLR(total_iters=3), CosineAnnealingLR()], [3], interval="step"),
    ),
    "whole epochs": (
        lambda **o: StepLR("1B tokens", interval="epoch", **o),
        lambda: StepLR(2),
    ),
    "only the warm-up": (
        lambda **o: ExponentialLR(0.5, warmup="300M tokens", **o),
        lambda: ExponentialLR(0.5, warmup=3),
    ),
}


@pytest.mark.parametrize(("in_tokens", "in_steps"), PLANS.values(), ids=PLANS)
def test_any_length_may_be_in_tokens_also_in_a_config(in_tokens, in_steps):
    schedule = in_tokens(tokens_per_step="1e8")
    expected = simulate(in_steps(), initial=1.0, total_steps=20, steps_per_epoch=5)
    text = yaml.safe_dump(schedule.config())
    assert " tokens" in text
    for each in schedule, from_config(yaml.safe_load(text)):
        assert simulate(each, initial=1.0, total_steps="2B tokens", steps_per_epoch=5) == expected


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: StepLR("2B tokens"), "step_size='2B tokens' needs.*tokens_per_step="),
        (lambda: StepLR(1, total_steps="2B tokens"), "total_steps='2B tokens' needs"),
        (lambda: StepLR("2G tokens", tokens_per_step=8), "such as '2B tokens'"),
        (lambda: StepLR("0 tokens", tokens_per_step=8), "step_size must be at least 1"),
        (lambda: StepLR("0.5 tokens", tokens_per_step=8), "step_size must be a whole number"),
        (lambda: StepLR(1, tokens_per_step=0), "tokens_per_step must be at least 1"),
        (lambda: StepLR("8 tokens", tokens_per_step=8, interval="epoch"), "ends inside an epoch"),
        (lambda: ChainedScheduler([StepLR(1, tokens_per_step=8)]), "has tokens_per_step="),
    ],
)
def test_a_length_that_cannot_be_counted_is_named(make, message, rig):
    with pytest.raises((TypeError, ValueError), match=message):
        rig().attach(make())


@pytest.mark.parametrize("order", list(itertools.permutations(["attach", "optimizer", "schedule"])))
@pytest.mark.parametrize(("tokens", "place"), [(200, 3), (50, 12), (100, 6), (140, 4)])
def test_a_resume_with_another_size_of_step_keeps_its_place(tokens, place, order, rig):
    def make(tokens, **options):
        lengths = {"warmup": "1K tokens", "total_steps": "2K tokens"}
        return CosineAnnealingLR(tokens_per_step=tokens, **lengths, **options)

    first, second = rig(), rig()
    saved = first.loop(schedule := first.attach(make(100)), stop=6).save(schedule)
    second.loop(second.restore(make(tokens), saved, order), stop=4)
    assert second.column() == simulate(make(tokens), initial=0.1)[place : place + 4]
    if tokens != 100:
        with pytest.raises(ValueError, match=f"tokens_per_step was 100, now {tokens}"):
            rig().restore(make(tokens, on_change="error"), saved, order)


def test_a_plateau_keeps_its_reductions_and_its_place_in_the_warmup(rig):
    def make(tokens):
        options = {"warmup": "1.6K tokens", "tokens_per_step": tokens}
        return ReduceLROnPlateau(factor=0.5, patience=0, **options)

    first, second = rig(), rig()
    saved = first.loop(schedule := first.attach(make(100)), stop=6).save(schedule)
    second.restore(make(200), saved)
    assert second.values()[0]["lr"] == 0.05 * 4 / 8
