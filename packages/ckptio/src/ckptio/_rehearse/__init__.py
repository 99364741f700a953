"""`ckptio rehearse`: kill a training script, resume it, and name what it forgot to save.

In the command's process, `rehearsal` orders the `runs`, and `causes` explains a difference. In the
script's process, `bootstrap` installs the `probe`, which takes `fingerprints` of the saved state
and of the script's `variables`. The two sides exchange `records`.
"""

from ckptio._rehearse.rehearsal import rehearse
from ckptio._rehearse.runs import RehearsalError

__all__ = ["RehearsalError", "rehearse"]
