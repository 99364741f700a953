"""Lightning callbacks for Ray Tune that report metrics, resume trials and apply PBT's changes."""

import torch as _torch

from tunecb._callbacks import TuneReportCallback, TuneReportCheckpointCallback
from tunecb._hooks import TuneCallback

__all__ = ["TuneCallback", "TuneReportCallback", "TuneReportCheckpointCallback"]

__version__ = "0.3.0"

# Pickles then name `tunecb.TuneCallback`, whichever private module defines it.
TuneCallback.__module__ = __name__
TuneReportCallback.__module__ = TuneReportCheckpointCallback.__module__ = __name__

# `safe_globals([TuneCallback])` allows only that public name, but files from 0.1.0 have the names
# below. Allowing them is safe: building a callback only checks and stores its arguments.
_torch.serialization.add_safe_globals(
    [
        (TuneCallback, "tunecb._hooks.TuneCallback"),
        (TuneReportCallback, "tunecb._callbacks.TuneReportCallback"),
        (TuneReportCheckpointCallback, "tunecb._callbacks.TuneReportCheckpointCallback"),
    ]
)
