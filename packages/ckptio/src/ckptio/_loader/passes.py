"""One loop over a loader, as the script sees it."""

import dataclasses

from ckptio._loader.looks import Look, training
from ckptio._loader.source import Loop, Record


class Clock:
    """Tells which loops run side by side, as in a `zip`, over all loaders of the process.

    Attributes:
        now: How many batches were handed out.
        ended: When the loop that has just ended began, until another batch is handed out.
    """

    now = 0
    ended: int | None = None


@dataclasses.dataclass(eq=False)
class Pass:
    """A loop, and what the script has done with it.

    Attributes:
        saved: Its record, if it comes from a restore. It has no `loop` until a batch is asked for.
        is_held: Whether an iterator gives its batches.
        dropped_at: The clock and `training` when that iterator went, as after a `break`.
        is_aside: Whether another loop has started since it last gave a batch.
        has_returned: Whether it has gone on after such a loop.
        taken: How many batches the iterator has given.
        before: The state to go back to if it is only a look after a restore.
    """

    saved: Record | None = None
    loop: Loop | None = None
    is_held: bool = False
    dropped_at: tuple[int, int] | None = None
    is_aside: bool = False
    has_returned: bool = False
    is_finished: bool = False
    taken: int = 0
    began: int = 0
    look: Look | None = None
    before: Record | None = None

    @classmethod
    def restored(cls, record: Record) -> "Pass":
        return cls(record, dropped_at=(-1, -1) if record.get("is_left") else None)

    def record(self) -> Record:
        record = self.loop.record() if self.loop else self.saved or {}
        return record | {"is_left": self._is_left()}

    def drop(self) -> None:
        self.is_held = False
        self.dropped_at = (Clock.now, training())
        if self.loop:
            self.loop.release()

    def _is_left(self) -> bool:
        """Tell whether training has gone on with other batches, so the `break` was no stop."""
        if self.dropped_at is None:
            return False
        return self.dropped_at[0] != Clock.now and self.dropped_at[1] != training()

    @property
    def is_dropped(self) -> bool:
        return self.dropped_at is not None

    @property
    def is_certain_look(self) -> bool:
        return self.look is not None and self.look.is_certain

    def number(self, name: str) -> int:
        return int(getattr(self.loop, name) if self.loop else (self.saved or {})[name])

    @property
    def is_look(self) -> bool:
        return self.taken == 1 and bool(self.look)

    @property
    def is_running(self) -> bool:
        """Whether it will go on after a loop inside it. An iterator in a variable may be stale."""
        return self.has_returned or (self.look is not None and not self.look.is_by_hand)

    @property
    def is_an_epoch(self) -> bool:
        return not self.is_look and bool(self.taken or self.saved)
