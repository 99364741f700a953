"""`Costs`: add up what a manager's saves take, and log each of them."""

import dataclasses
import logging
import time

_logger = logging.getLogger("ckptio")


@dataclasses.dataclass
class Pause:
    """The time for which one call of `save` holds up training."""

    began: float = dataclasses.field(default_factory=time.monotonic)
    ended: float | None = None

    def seconds(self) -> float:
        return (self.ended or time.monotonic()) - self.began


@dataclasses.dataclass
class Costs:
    """The fields are the keys of `CheckpointManager.stats`."""

    saves: int = 0
    bytes: int = 0
    pause_seconds: float = 0.0
    write_seconds: float = 0.0

    def end(self, pause: Pause) -> None:
        pause.ended = time.monotonic()
        self.pause_seconds += pause.seconds()

    def add_save(self, size: int, seconds: float) -> None:
        self.saves += 1
        self.bytes += size
        self.write_seconds += seconds


def log_save(step: int, place: object, size: int, pause: Pause, seconds: float) -> None:
    text = "Saved step %d to %s: %.1f MB, with a pause of %.3f s and a write of %.3f s."
    _logger.info(text, step, place, size / 1e6, pause.seconds(), seconds)
