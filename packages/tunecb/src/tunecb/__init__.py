"""Lightning trials on Ray Tune that report truly, resume by themselves and take PBT's changes."""

from tunecb._callbacks import TuneReportCallback, TuneReportCheckpointCallback
from tunecb._hooks import TuneCallback

__all__ = ["TuneCallback", "TuneReportCallback", "TuneReportCheckpointCallback"]

__version__ = "0.1.0"
