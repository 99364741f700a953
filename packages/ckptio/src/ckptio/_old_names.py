"""Stand in for the private modules that pickles from 0.1.0 name.

Such a pickle may hold an `RNGState`, an unused `ExactResume`, a `Verification` or a function, as
among a model's hyperparameters.
"""

import importlib
import sys

import ckptio

_MODULES = "_background", "_exact_resume", "_load", "_location", "_rng", "_save", "_verify"

for _name in _MODULES:
    sys.modules[f"ckptio.{_name}"] = vars(ckptio)[_name] = sys.modules[__name__]


def __getattr__(name: str) -> object:
    if name == "ExactResume":
        return importlib.import_module("ckptio.lightning").ExactResume
    if name not in ckptio.__all__:
        raise AttributeError(name)
    return getattr(ckptio, name)
