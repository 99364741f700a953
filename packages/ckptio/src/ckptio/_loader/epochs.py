"""Count a loader's epochs, from the loops that a script starts, ends and drops."""

from collections.abc import Iterable
from types import FrameType
from typing import Any

from ckptio._loader.looks import Look, training
from ckptio._loader.passes import Clock, Pass
from ckptio._loader.source import Record, Source


class Epochs:
    """The loops over a source that have not ended, oldest first.

    Attributes:
        restarts: How often a restore or a new `epoch` has replaced them. Iterators then follow.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self.restarts = 0
        self._passes: list[Pass] = []
        self._next_epoch = 0
        # What `training` gave at a restore, until a loop begins.
        self._restored_at: int | None = None
        # Whether the run looks at batches as it goes, so that a resumed run's look is one of those.
        self._keeps_looking = False
        self._has_just_looked = False

    @property
    def epoch(self) -> int:
        current = self._current()
        return current[0].number("epoch") if current else self._next_epoch

    @property
    def position(self) -> int:
        current = self._current()
        if current and current[0].is_dropped:  # Only a look after a restore leaves a loop open.
            saved = current[0].saved if current[0].is_look else None
            return saved["position"] if saved else 0
        return current[0].number("position") if current else 0

    def go_to(self, epoch: int) -> None:
        """Make the next loop start this epoch, unless one is in it."""
        self.source.renumber()
        if epoch == self.epoch:
            self._settle_looks(each for each in self._current() if each.is_dropped)
            if not any(each.is_dropped for each in self._passes):
                return
        for each in self._passes:
            self._finish(each)
        self._replace([])
        self._next_epoch = epoch

    def state(self) -> Record:
        loops = [each.record() for each in self._current()]
        return {
            "epoch": self.epoch,
            "position": loops[0]["position"] if loops else 0,
            "loops": loops,
            "source": self.source.state(),
            "keeps_looking": self._keeps_looking,
            "has_just_looked": self._has_just_looked,
        }

    def load(self, state: Record) -> None:
        self._replace([Pass.restored(record) for record in state["loops"]])
        self.source.load(state["source"])
        self._next_epoch = state["epoch"]
        self._keeps_looking = state["keeps_looking"]
        self._has_just_looked = state["has_just_looked"]
        self._restored_at = training() if state["epoch"] or state["loops"] else None

    def look_again(self) -> list[Any]:
        """Return a batch for a look after a restore, if the source can't go back after one."""
        return self.source.earlier_look() if self._undoes_look() else []

    def begin(self) -> Pass:
        """Return the loop for a new iterator: a restored one, or that of the next epoch."""
        self._settle_looks(self._current())
        waiting = self._waiting()
        before = self.state() if self._undoes_look() else None
        begun = waiting[0] if waiting else self._start()
        begun.is_held = True
        begun.began = Clock.now
        begun.before = before
        self._restored_at = None
        return begun

    def fetch(self, one: Pass, caller: FrameType) -> Any:
        if one not in self._passes or (one.is_aside and not self.source.allows_overlap):
            raise RuntimeError(
                "Another loop has started over this ResumableLoader, and has taken over its "
                "persistent workers or its iterator. Give the other loop a loader of its own."
            )
        if one.look is None:
            one.look = Look(caller)
            self._make_ready(one)
        elif one.taken == 1:
            one.before = None
        if one.is_aside:
            self._return_to(one)
        self._has_just_looked = False
        try:
            batch = next(one.loop)  # type: ignore[arg-type]
        except StopIteration:
            if not (one.before and one.saved and one.is_certain_look):
                self._end(one)
                Clock.ended = one.began
                raise
        else:
            one.taken += 1
            Clock.now = Clock.now + 1
            Clock.ended = None
            return batch
        self._roll_over(one)
        return self.fetch(one, caller)

    def drop(self, one: Pass) -> None:
        """Note that the iterator is gone. The loop's place stays, as the script may now save."""
        if one not in self._passes:
            return
        one.drop()
        if one.is_aside:
            self._remove(one)
        elif Clock.ended == one.began and (one.taken or one.saved) and not one.is_certain_look:
            self._end(one)  # `zip` has stopped at the end of another loader.
        elif one.is_look and (one.is_certain_look or self._outer()):
            self._settle_look(one)
        elif self._outer():
            self._end(one)

    def _current(self) -> list[Pass]:
        return [each for each in self._passes if not each.is_aside]

    def _waiting(self) -> list[Pass]:
        return [each for each in self._passes if not (each.is_held or each.is_dropped)]

    def _undoes_look(self) -> bool:
        """Tell whether a look now would be one that the resumed run has made at its start."""
        if self._restored_at is None:
            return False
        is_in_step = self._keeps_looking or self._has_just_looked or self._restored_at != training()
        return bool(self._waiting()) or not is_in_step

    def _outer(self) -> Pass | None:
        """Return the loop that goes on when the current one, which ran inside it, is over."""
        outer = [each for each in self._passes if each.is_aside and each.is_running]
        return outer[-1] if outer and self.source.allows_overlap else None

    def _start(self) -> Pass:
        epoch = self.epoch + any(each.is_an_epoch for each in self._current())
        for each in list(self._passes):
            self._set_aside(each)
        self._next_epoch = epoch
        started = Pass(loop=self.source.start(epoch))
        self._passes.append(started)
        return started

    def _make_ready(self, one: Pass) -> None:
        if one.loop and one.loop.is_exposed() and not one.is_finished:
            one.saved = one.loop.record()
            one.loop.release()
            one.loop = None
            self.source.load(self.source.state())
        if one.loop is None:
            try:
                one.loop = self.source.resume(one.record())
            except BaseException:
                one.is_held = False
                self.restarts += 1
                one.look = None
                raise

    def _settle_looks(self, passes: Iterable[Pass]) -> None:
        for each in passes:
            if each.is_look:
                self._settle_look(each)

    def _settle_look(self, one: Pass) -> None:
        """After a restore, leave no trace of it: the run that is resumed had its look long ago."""
        if one.before is not None:
            self.load(one.before)
            return
        outer = self._outer()
        self._next_epoch = one.number("epoch")
        self._keeps_looking |= self._next_epoch > 0 and outer is None
        self._has_just_looked = outer is None
        self._set_aside(one)
        self._return_to(outer)

    def _set_aside(self, one: Pass) -> None:
        self._finish(one)
        one.is_aside = True
        if one.is_dropped:
            self._remove(one)

    def _end(self, one: Pass) -> None:
        self._next_epoch = one.number("epoch") + 1
        self._finish(one)
        self._remove(one)
        if not self._current():
            self._return_to(self._outer())

    def _return_to(self, outer: Pass | None) -> None:
        if outer is None:
            return
        for each in self._current():
            if each.is_dropped:
                self._finish(each)
                self._remove(each)
        if outer.taken:
            outer.has_returned = True
            self.source.return_to(outer.number("told"))
        outer.is_aside = False

    def _roll_over(self, one: Pass) -> None:
        """Let a look at a restored epoch that has no batch left see the next epoch's first."""
        self._finish(one)
        one.loop = self.source.start(one.number("epoch") + 1)
        one.saved = None
        one.is_finished = False

    def _finish(self, one: Pass) -> None:
        if not one.is_finished:
            one.is_finished = True
            if one.loop:
                one.loop.finish()
            else:
                self.source.pass_over(one.record())

    def _remove(self, one: Pass) -> None:
        if one.loop:
            one.loop.release()
        self._passes.remove(one)

    def _replace(self, passes: list[Pass]) -> None:
        self.restarts += 1
        for each in list(self._passes):
            self._remove(each)
        self._passes = passes
