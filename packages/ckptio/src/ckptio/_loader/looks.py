"""Tell a look at one batch, as by `next(iter(loader))`, from a loop that has one batch to give.

Both call `iter` once and `next` once, so only the calling line and the optimizer can tell.
"""

import dis
import functools
from types import CodeType, FrameType

from torch.optim.optimizer import register_optimizer_step_post_hook


class Look:
    """The first `next` of an iterator. It is true while that seems to be only a look.

    Attributes:
        is_by_hand: Whether the line calls `next`, as a `for` statement does not.
        is_certain: Whether the line is `next(iter(...))`, which can't do without a batch.
    """

    def __init__(self, caller: FrameType) -> None:
        self.is_by_hand = "next" in _names_on_line(caller.f_code, caller.f_lineno)
        self.is_certain = is_certain_look(caller)
        self._training = training() if self.is_by_hand else None

    def __bool__(self) -> bool:
        return self.is_by_hand and self._training == training()


def is_certain_look(caller: FrameType) -> bool:
    return {"next", "iter"} <= _names_on_line(caller.f_code, caller.f_lineno)


def training() -> int:
    """Return a number that changes if any optimizer has stepped since the last call."""
    steps = _steps()
    steps.count += steps.has_stepped
    steps.has_stepped = False
    return steps.count


class _Steps:
    """The hook stays and reads nothing, so a compiled `step` is not compiled again and again."""

    def __init__(self) -> None:
        self.count = 0
        self.has_stepped = False
        register_optimizer_step_post_hook(self._note)

    def _note(self, *_: object) -> None:
        self.has_stepped = True


_steps = functools.cache(_Steps)


@functools.lru_cache(maxsize=64)
def _names_on_line(code: CodeType, line: int) -> frozenset[object]:
    spans = [range(start, end) for start, end, number in code.co_lines() if number == line]
    return frozenset(
        each.argval
        for each in dis.get_instructions(code)
        if each.opcode in dis.hasname and any(each.offset in span for span in spans)
    )
