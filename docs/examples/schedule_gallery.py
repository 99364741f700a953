"""Draw each schedule: `python schedule_gallery.py [FILE]`. It makes docs/images/schedules.svg."""

import sys

import matplotlib
from matplotlib.figure import Figure

import schedcb

LOSSES = [max(0.3, 0.8**epoch) for epoch in range(20)]
GALLERY = {
    'StepLR("25%", 0.5)': schedcb.StepLR("25%", 0.5),
    'MultiStepLR(["50%", "75%"], 0.3)': schedcb.MultiStepLR(["50%", "75%"], 0.3),
    "ExponentialLR(0.85)": schedcb.ExponentialLR(0.85),
    'ConstantLR(0.3, "5ep")': schedcb.ConstantLR(0.3, "5ep"),
    'LinearLR(1, 0.1, "80%")': schedcb.LinearLR(1, 0.1, "80%"),
    'PolynomialLR("100%", 2)': schedcb.PolynomialLR("100%", 2),
    "LambdaLR(lambda n: 1 / (n + 1))": schedcb.LambdaLR(lambda n: 1 / (n + 1)),
    "MultiplicativeLR(lambda n: 1 - n / 50)": schedcb.MultiplicativeLR(lambda n: 1 - n / 50),
    "CosineAnnealingLR()": schedcb.CosineAnnealingLR(),
    'CosineAnnealingLR(warmup="10%",\ninterval="step")': schedcb.CosineAnnealingLR(
        warmup="10%", interval="step"
    ),
    'CosineAnnealingWarmRestarts("3ep", 2,\ninterval="step")': schedcb.CosineAnnealingWarmRestarts(
        "3ep", 2, interval="step"
    ),
    'CyclicLR(0.1, 1, "2ep")': schedcb.CyclicLR(0.1, 1, "2ep"),
    "OneCycleLR(1)": schedcb.OneCycleLR(1),
    'ReduceLROnPlateau("min", 0.5, 3)': schedcb.ReduceLROnPlateau("min", 0.5, 3),
    'WarmupStableDecay("20%", warmup="10%")': schedcb.WarmupStableDecay("20%", warmup="10%"),
    'InverseSqrt(warmup="10%")': schedcb.InverseSqrt(warmup="10%"),
    "SequentialLR([LinearLR(),\nCosineAnnealingLR()], [5])": schedcb.SequentialLR(
        [schedcb.LinearLR(), schedcb.CosineAnnealingLR()], [5]
    ),
    "ChainedScheduler([ExponentialLR(0.95),\nStepLR(10, 0.5)])": schedcb.ChainedScheduler(
        [schedcb.ExponentialLR(0.95), schedcb.StepLR(10, 0.5)]
    ),
}

# Text stays text, and the same picture gives the same file.
with matplotlib.rc_context({"font.size": 8, "svg.fonttype": "none", "svg.hashsalt": "schedcb"}):
    figure = Figure(figsize=(9, 10), layout="constrained")
    grid = figure.subplots(6, 3, sharex=True, sharey=True)
    for axes, (title, schedule) in zip(grid.flat, GALLERY.items(), strict=True):
        schedcb.plot(schedule, initial=1.0, steps_per_epoch=10, metrics=LOSSES, ax=axes)
        axes.set_title(title, fontsize=8)
        axes.spines[["top", "right"]].set_visible(False)
        axes.label_outer()
    figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "schedules.svg", metadata={"Date": None})
