"""Pickles from 0.1.0 name this module. See `_old_names`."""

from ckptio.lightning import ExactResume

__all__ = ["ExactResume"]
