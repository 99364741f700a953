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
        names = _names_on_line(caller.f_code, caller.f_lineno)
        self.is_certain = is_certain_look(caller)
        self.is_by_hand = self._is_possible = "next" in names
        self._hook = register_optimizer_step_post_hook(self._trained) if self else None

    def __bool__(self) -> bool:
        return self._is_possible

    def stop_watching(self) -> None:
        if self._hook is not None:
            self._hook.remove()

    def _trained(self, *_: object) -> None:
        self._is_possible = False


def is_certain_look(caller: FrameType) -> bool:
    return {"next", "iter"} <= _names_on_line(caller.f_code, caller.f_lineno)


@functools.lru_cache(maxsize=64)
def _names_on_line(code: CodeType, line: int) -> frozenset[object]:
    spans = [range(start, end) for start, end, number in code.co_lines() if number == line]
    return frozenset(
        each.argval
        for each in dis.get_instructions(code)
        if each.opcode in dis.hasname and any(each.offset in span for span in spans)
    )
