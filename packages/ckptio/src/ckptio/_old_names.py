"""Keep pickles from 0.1.0 loadable. They name private modules that have since moved.

This module stands in for each of those. `_exact_resume` and `_lightning_io` do the same for
`ckptio.lightning`, and are real files so that they import Lightning only when a pickle needs it.
"""

import sys
from types import SimpleNamespace
from typing import Any

import ckptio

# The parts of a pickled manager. `upgraded_manager` only reads their attributes.
Folder = Note = Ranks = Retention = StopFlag = Team = Url = SimpleNamespace

for _name in (
    *("_background", "_errors", "_load", "_location", "_rng", "_save", "_verify"),
    *("_folder", "_ranks", "_retention", "_signals", "_step"),
):
    sys.modules[f"ckptio.{_name}"] = vars(ckptio)[_name] = sys.modules[__name__]


def upgraded_manager(state: dict[str, Any]) -> dict[str, Any]:
    """Convert the attributes of a manager that 0.1.0 pickled."""
    parts = "_folder", "_retention", "_team", "_ranks", "_stop", "_notes", "_folder_is_clear"
    folder, retention, team, *_ = (state.pop(name, None) for name in parts)
    state["_latest"] = {"metrics": state.pop("_metrics")}
    state["_settings"] = vars(retention) | {
        "directory": getattr(folder.location, "text", folder.location),
        "storage_options": getattr(folder.location, "options", None),
        "per_rank": team._per_rank,
        "weights_only": team._weights_only,
    }
    return state


def __getattr__(name: str) -> object:
    if name not in ckptio.__all__:
        raise AttributeError(name)
    return getattr(ckptio, name)
