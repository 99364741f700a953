"""Order the runs of a rehearsal, compare them, and give the verdict."""

import contextlib
import itertools
import os
import signal
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ckptio._rehearse.causes import Resume, contrast, listed
from ckptio._rehearse.records import Call, Kind, Report, differing
from ckptio._rehearse.runs import RehearsalError, Run, Runner


class Verdict(NamedTuple):
    """Whether every resume was exact, and the lines that say so or say why not."""

    is_exact: bool
    lines: list[str]


def rehearse(command: Sequence[str], *, steps: int, progress: Callable[[str], None]) -> Verdict:
    """Judge `python COMMAND...` by the first `steps` steps that it saves.

    Raises:
        RehearsalError: If the script crashes, isn't deterministic, or never saves or restores.
    """
    if os.name != "posix":
        raise RehearsalError("A rehearsal needs process groups, which Windows lacks. Use WSL.")
    with _exiting_on_signals(), tempfile.TemporaryDirectory(prefix="ckptio-") as scratch:
        return _Rehearsal(Runner(command, Path(scratch)), steps, progress).judge()


class _Rehearsal:
    def __init__(self, runner: Runner, steps: int, progress: Callable[[str], None]) -> None:
        self._runner = runner
        self._steps = steps
        self._progress = progress
        self._saved_noise: dict[str, Kind] = {}
        self._variable_noise: set[str] = set()
        self._harmless: list[str] = []
        progress(f"Running straight through, until it has saved {steps} steps.")
        self._straight, tail = runner.straight(steps)
        self._saves = self._straight.saves
        if not self._saves:
            raise RehearsalError("The script never saves with a CheckpointManager.", *tail)

    def judge(self) -> Verdict:
        kills = _kill_points(self._straight)
        self._learn_noise()
        self._progress(f"Running until step {self._saves[kills[0] - 1].step}, to kill it there.")
        self._runner.killed(kills[0], resumes=False)
        for start, stop in itertools.pairwise([*kills, len(self._saves)]):
            self._progress(f"Resuming from step {self._saves[start - 1].step}.")
            run = self._runner.killed(stop - start, resumes=True)
            if lines := self._compare(run, start, stop):
                return Verdict(False, lines)
        self._require_training()
        steps = ", ".join(str(self._saves[kill - 1].step) for kill in kills)
        killed = f"killed after {'steps' if len(kills) > 1 else 'step'} {steps}"
        lines = [f"exact: {killed}, and the same up to step {self._saves[-1].step}."]
        if noise := [n for n, kind in self._saved_noise.items() if kind is not Kind.GENERATOR]:
            lines += [f"Not compared, because they differ even without a kill: {listed(noise)}."]
        if self._harmless:
            lines += [f"Not restored, with no effect on these saves: {listed(self._harmless)}."]
        return Verdict(True, lines)

    def _require_training(self) -> None:
        weights = {(save.folder, save.weights) for save in self._saves if save.weights is not None}
        if weights and len(weights) == len({folder for folder, _ in weights}):
            raise RehearsalError(
                f"There is no verdict: no weight has changed up to step {self._saves[-1].step}. "
                "Pass a larger --saves, or have the script start to learn sooner."
            )

    def _learn_noise(self) -> None:
        """Run straight through again. What differs is noise, unless it is a saved tensor."""
        self._progress("Running straight through again, to see what differs anyway.")
        again = self._runner.straight(self._steps).report
        steps = [[save.step for save in report.saves] for report in (self._straight, again)]
        if steps[0] != steps[1]:
            raise RehearsalError(
                f"The script is not deterministic: one run saved the steps {steps[0]}, and the "
                f"next {steps[1]}. If it saves by the clock, have it save by step for a rehearsal."
            )
        for first, second in zip(self._saves, again.saves, strict=True):
            names = differing(first.saved, second.saved)
            if tensors := [name for name in names if first.saved[name].kind is Kind.TENSOR]:
                raise RehearsalError(
                    f"The script is not deterministic: two runs without a kill differ at step "
                    f"{first.step}, in {listed(first.saved[name].owner for name in tensors)}.",
                    _source_of_randomness(self._straight, again, tensors),
                )
            self._saved_noise |= {name: first.saved[name].kind for name in names}
            self._variable_noise.update(differing(first.variables, second.variables))

    def _compare(self, run: Run, start: int, stop: int) -> list[str]:
        """Return what is wrong with a run that should have made the saves `start` to `stop`."""
        history = self._saves[:start]
        killed = self._saves[start - 1]
        restored = _require_restore(run, killed)
        heading = f"not exact: after a kill at step {killed.step},"
        if _repeats_a_step(run.report, history):
            return [
                f"{heading} the resumed run trains and saves step {killed.step} again.",
                "`restore` returns the step that is done. Go on with the one after it.",
            ]
        for expected, found in itertools.zip_longest(self._saves[start:stop], run.report.saves):
            if found is None:
                return [f"{heading} the resumed run ends before step {expected.step}.", *run.tail]
            resume = Resume(history, restored, expected, found, self._variable_noise)
            if (found.folder, found.step) != (expected.folder, expected.step):
                actual = _label(found, expected)
                right = _label(expected, found)
                causes = resume.explain([each for each in resume.likely_causes() if each.is_lost])
                return [f"{heading} the next save is {actual}, not {right}.", *causes]
            if names := self._saved_differences(expected, found):
                entries = listed(expected.saved[name].owner for name in names)
                first = min(names, key=lambda name: not expected.saved[name].text)
                return [
                    f"{heading} step {expected.step} differs in {entries}.",
                    contrast(first, expected.step, expected.saved, found.saved),
                    *resume.explain(resume.likely_causes()),
                ]
            if unsaved := resume.unsaved_training_state():
                return [
                    f"{heading} what is saved at step {expected.step} is right, but training "
                    "state outside the checkpoint is not.",
                    *resume.explain(unsaved),
                ]
            self._harmless += [each.subject for each in resume.not_restored()]
        return []

    def _saved_differences(self, expected: Call, found: Call) -> list[str]:
        names = [n for n in differing(expected.saved, found.saved) if n not in self._saved_noise]
        if names and all(expected.saved[name].kind is not Kind.TENSOR for name in names):
            self._learn_noise()  # A coarse clock, such as a date, may have moved on only now.
        return [name for name in names if name not in self._saved_noise]


def _kill_points(straight: Report) -> list[int]:
    """Return the numbers of saves after which to kill a run.

    That is each time that the script has finished saving a step in the folder that it resumes from.
    """
    counts = Counter(save.folder for save in straight.saves)
    restored = [call.folder for call in straight.restores if call.folder in counts]
    folder = restored[0] if restored else max(counts, key=counts.__getitem__)
    kills = []
    done = 0
    for _, saves in itertools.groupby(straight.saves, lambda save: save.step):
        folders = [save.folder for save in saves]
        done += len(folders)
        if folder in folders and done < len(straight.saves):
            kills.append(done)
    if not kills:
        raise RehearsalError(
            f"The script saves nothing after step {straight.saves[-1].step}, so a resumed run "
            "can't be compared. Have it save at least two steps."
        )
    return kills


def _require_restore(run: Run, killed: Call) -> Call:
    if run.report.restored:
        return run.report.restored
    if not run.report.restores:
        raise RehearsalError(
            "The script never calls `restore`, so after a kill it starts over. Call "
            "`manager.restore(state)` before the loop, or pass the argument that makes it resume.",
            *run.tail,
        )
    raise RehearsalError(
        f"The script saved in {killed.folder}, but its next run looked for a checkpoint in "
        f"{run.report.restores[-1].folder}. Give it the same folder each time."
    )


def _repeats_a_step(resumed: Report, history: list[Call]) -> bool:
    """Tell whether the restored step was saved again with other tensors."""
    originals = {(save.folder, save.step): save.saved for save in history}
    return any(
        original[name].kind is Kind.TENSOR
        for repeat in resumed.repeats
        if (original := originals.get((repeat.folder, repeat.step)))
        for name in differing(original, repeat.saved)
    )


def _source_of_randomness(first: Report, second: Report, tensors: list[str]) -> str:
    """Name the generators that differ between two straight runs, or else suspect the kernels."""
    start, other = ((run.restores or run.saves)[0].variables for run in (first, second))
    end = first.saves[-1].variables
    unseeded = [name for name in differing(start, other) if start[name].kind is Kind.GENERATOR]
    if first.restores and set(tensors) & set(differing(start, other)):
        return (
            "They differ before training starts, so set a seed first, as with "
            f"`torch.manual_seed(0)`. Without a seed: {listed(unseeded) or 'no known generator'}."
        )
    if drawn := [name for name in unseeded if start[name] != end.get(name)]:
        return f"It draws from {listed(drawn)} without a seed. Set one at the start."
    also = f" Also seed {listed(unseeded)}, if it draws from them." if unseeded else ""
    return (
        "Try `torch.use_deterministic_algorithms(True)`, and look for data that depends on the "
        f"clock, on the order of a set, or on files that an earlier run wrote.{also}"
    )


def _label(save: Call, other: Call) -> str:
    return f"step {save.step}" + (f" in {save.folder}" if save.folder != other.folder else "")


@contextlib.contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """Turn the signals that would end this process into an exit, so that it cleans up."""
    numbers = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
    handled = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    previous = {each: signal.signal(each, lambda n, _: sys.exit(128 + n)) for each in handled}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
