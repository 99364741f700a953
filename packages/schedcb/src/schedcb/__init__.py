"""Every PyTorch learning-rate scheduler as a callback that resumes exactly."""

from schedcb._additions import InverseSqrt, WarmupStableDecay
from schedcb._composites import ChainedScheduler, SequentialLR
from schedcb._plot import plot
from schedcb._schedule import Schedule
from schedcb._schedulers import (
    ConstantLR,
    CosineAnnealingLR,
    CosineAnnealingWarmRestarts,
    CyclicLR,
    ExponentialLR,
    LambdaLR,
    LinearLR,
    MultiplicativeLR,
    MultiStepLR,
    OneCycleLR,
    PolynomialLR,
    ReduceLROnPlateau,
    StepLR,
)
from schedcb._simulate import simulate

__all__ = [
    "ChainedScheduler",
    "ConstantLR",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "CyclicLR",
    "ExponentialLR",
    "InverseSqrt",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "MultiplicativeLR",
    "OneCycleLR",
    "PolynomialLR",
    "ReduceLROnPlateau",
    "Schedule",
    "SequentialLR",
    "StepLR",
    "WarmupStableDecay",
    "plot",
    "simulate",
]

__version__ = "0.1.0"
