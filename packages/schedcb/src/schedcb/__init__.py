"""Every PyTorch learning-rate scheduler as a callback that resumes exactly."""

import torch as _torch

from schedcb._additions import InverseSqrt, WarmupStableDecay
from schedcb._composites import ChainedScheduler, SequentialLR
from schedcb._config import from_config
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
    "from_config",
    "plot",
    "simulate",
]

__version__ = "0.3.0"

# Make pickles name `schedcb.StepLR`, whichever file defines it. Pickles from 0.1.0 name the private
# modules imported above, so each of them must go on providing its names.
for _name in __all__:
    _value = globals()[_name]
    if isinstance(_value, type):
        # `safe_globals([StepLR])` allows only the new name, so allow the old one here. Building a
        # schedule calls no function that it is given.
        _torch.serialization.add_safe_globals([(_value, f"{_value.__module__}.{_name}")])
    _value.__module__ = __name__
del _name, _value
