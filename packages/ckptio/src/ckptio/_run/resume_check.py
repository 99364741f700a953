"""`ResumeCheck`: store a witness after each save, and judge a resume by the old run's."""

import collections
import contextlib
import functools
import itertools
import logging
import os
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from ckptio._base.errors import printable
from ckptio._format.pickles.pickling import capture
from ckptio._io.jobs import JobQueue
from ckptio._io.load import load_source
from ckptio._io.save import ArchiveWriter
from ckptio._run.journal import Journal, Resume
from ckptio._state.run.tracking import tracker_of
from ckptio._state.witness.judging import DIFFERENT, IDENTICAL, UNCHECKED, Verdict, judge
from ckptio._state.witness.recording import STEPS, VERSION, Recorder, Subject, Witness

_logger = logging.getLogger("ckptio")


def new_token() -> str:
    """Name one save, so that the witness of another save of that step is not taken for its."""
    return os.urandom(8).hex()


class ResumeCheck:
    """One rank's. It sends no message to the others, and no failure of its own reaches the run.

    Each journal has a queue of its own, so that a slow mirror holds up nothing.
    """

    def __init__(self) -> None:
        self._saves = Recorder()
        self._resume = Recorder()
        self._queues = collections.defaultdict[int, JobQueue](JobQueue)
        self._verdict: str | None = None
        self._conclude: Callable[[], None] | None = None  # Judges by the steps so far.
        self._warnings: list[str] = []

    def verdict(self) -> str | None:
        """Return None if the run was not resumed, and "unchecked" until there is a verdict."""
        self.warn()
        return self._verdict

    def after_save(
        self,
        subject: Subject,
        journals: Sequence[Journal],
        name: tuple[int, str, int],
        prepare: Callable[[Journal, int, int], bool] = lambda journal, step, rank: True,
    ) -> None:
        """`name` is the step, its token and the rank. A write is left out if `prepare` says so."""
        written = [0] * len(journals)

        def write(witness: Witness, number: int) -> None:
            is_due = written[number] < len(witness.steps)  # Or an earlier job has written it.
            if is_due and prepare(journals[number], name[0], name[2]):
                data = witness.as_data()
                ArchiveWriter(journals[number].witness(*name), durable=False)(capture(data))
                written[number] = len(data["steps"])

        def on_step(witness: Witness) -> None:
            for number, journal in enumerate(journals):
                self._submit(number, journal, functools.partial(write, witness, number))
            self.warn()

        for journal in journals:
            journal.is_in_use = True
        self._saves.start(Witness(subject, on_step))

    def after_restore(
        self,
        subject: Subject,
        journals: Sequence[Journal],
        name: tuple[int, str, int],
        *,
        ranks: int,
        excuse: str = "",
    ) -> None:
        """With an `excuse`, the user has asked for another run, and nothing is compared."""
        self._saves.stop()
        self._resume.stop()
        self._verdict = UNCHECKED
        old = None if excuse else _read(journals, name)
        step, _, rank = name
        who = f"On rank {rank}, the" if ranks > 1 else "The"

        def report(verdict: Verdict) -> None:
            self._verdict = verdict.kind
            message = printable(f"{who} resume from step {step} {_described(verdict)}")
            if verdict.kind == DIFFERENT:
                self._warnings.append(message)
            else:
                _logger.info("%s", message)
            if rank == 0 or verdict.kind == DIFFERENT:
                resume = Resume(time.time(), step, rank, verdict.kind, verdict.reason)
                for number, journal in enumerate(journals):
                    self._submit(number, journal, functools.partial(journal.add, resume))

        def conclude(witness: Witness, old: dict[str, Any]) -> None:
            self._conclude = None
            self._resume.stop()

            def compare() -> None:
                report(judge(old, witness.as_data(), functools.partial(_name_at, witness)))

            if all(each.gradient.is_on_host for each in witness.steps):
                _attempt(compare)
            else:
                self._submit(0, journals[0], compare)

        def on_step(witness: Witness) -> None:
            is_changed = any(tracker_of(each).is_retuned for each in subject.optimizers)
            if old is None or is_changed:
                self._resume.stop()
                reason = excuse or ("the optimizer's settings have changed" if is_changed else "")
                report(
                    Verdict(UNCHECKED, reason or "the old run has left no record of a next step")
                )
            elif len(witness.steps) < min(len(old["steps"]), STEPS):
                self._conclude = functools.partial(conclude, witness, old)
            else:
                conclude(witness, old)
            self.warn()

        self._conclude = None
        if subject.optimizers:
            self._resume.start(Witness(subject, on_step))
        else:
            _logger.info(
                "%s resume from step %d is unchecked: the state has no optimizer.", who, step
            )

    def warn(self) -> None:
        while self._warnings:
            warnings.warn(self._warnings.pop(0), stacklevel=2)

    def stop(self) -> None:
        """Judge by the steps that there are, and wait for the files. Call `warn` afterwards."""
        self._saves.stop()
        self._resume.stop()
        if self._conclude:
            self._conclude()
        for _ in range(2):  # A comparison adds its verdict's jobs.
            for queue in list(self._queues.values()):
                queue.wait()

    def _submit(self, number: int, journal: Journal, work: Callable[[], None]) -> None:
        self._queues[number].submit(lambda: _attempt(work), journal.folder.child("witness"))


def _attempt(work: Callable[[], None]) -> None:
    try:
        work()
    except Exception:
        _logger.debug("The check of a resume has failed.", exc_info=True)


def _read(journals: Sequence[Journal], name: tuple[int, str, int]) -> dict[str, Any] | None:
    """Return the first witness that can be read."""
    for journal in journals if name[1] else ():
        with contextlib.suppress(Exception), journal.witness(*name).open() as source:
            found: dict[str, Any] = load_source(source, "cpu")
            if found["version"] == VERSION and found["steps"]:
                return found
    return None


def _name_at(witness: Witness, step: int, element: int) -> str:
    sampler = witness.steps[step].sampler
    ends = itertools.accumulate(sampler.counts)
    number = next(number for number, end in enumerate(ends) if element < end)
    named = witness.subject.parameters().items()
    return next((n for n, each in named if id(each) == sampler.ids[number]), f"parameter {number}")


def _described(verdict: Verdict) -> str:
    steps = "its next step" if verdict.step == 1 else f"its next {verdict.step} steps"
    if verdict.kind == DIFFERENT:
        return f"is not the old run. In optimizer step {verdict.step} after it, {verdict.reason}"
    if verdict.kind == UNCHECKED:
        return f"is unchecked: {verdict.reason}."
    if verdict.kind == IDENTICAL:
        return f"is identical to the old run in {steps}."
    return f"is close to the old run in {steps}: {verdict.reason}"
