"""Run by test_signals.py: `python interrupted_runs.py SCENARIO INTERRUPTION FOLDER`.

It repeats a scenario, each time interrupting the main thread at the next call or return in the
code, which is where Python runs signal handlers. If one repetition hangs, it prints all stacks and
exits.
"""

import faulthandler
import itertools
import os
import shutil
import sys
from pathlib import Path

import torch

import ckptio


def state_of(step):
    return {"w": torch.full((40_000,), float(step))}  # Large enough for a checksum thread.


def step_in(path):
    (value,) = torch.load(path)["w"].unique().tolist()
    return value


class Manager:
    background = True

    def __init__(self, folder):
        self.manager = ckptio.CheckpointManager(folder, keep_last=1, background=self.background)
        self.manager.save(1, state_of(1))

    def run(self):
        self.manager.save(2, state_of(2))
        self.manager.steps()
        self.manager.close()

    def save_in_handler(self):
        try:
            self.manager.save(2, state_of(2))
        except ValueError as error:
            if "closed" not in str(error):
                raise
        self.manager.wait()
        assert step_in(self.manager.path(2)) == 2

    def finish(self):
        self.manager.close()
        newest = self.manager.steps()[-1]
        assert step_in(self.manager.path(newest)) == newest
        return newest


class ForegroundManager(Manager):
    background = False


class SaveAsync:
    def __init__(self, folder):
        self.path = folder / "last.pt"
        self.save(1)

    def save(self, step):
        return ckptio.save_async(state_of(step), self.path)

    def run(self):
        future = self.save(2)
        future.done()
        future.result()

    def save_in_handler(self):
        self.save(2).result()
        assert step_in(self.path) == 2

    def finish(self):
        ckptio.release_buffers()
        return step_in(self.path)


class Plugin(SaveAsync):
    def __init__(self, folder):
        from ckptio.lightning import CheckpointIO

        self.plugin = CheckpointIO(background=True)
        super().__init__(folder)

    def save(self, step):
        self.plugin.save_checkpoint(state_of(step), self.path)

    def run(self):
        self.save(2)
        self.plugin.remove_checkpoint(self.path.with_name("old.pt"))
        self.plugin.teardown()

    def save_in_handler(self):
        self.save(2)
        self.plugin.wait()
        assert step_in(self.path) == 2


def ctrl_c(scenario):
    raise KeyboardInterrupt


def handler(scenario):
    scenario.save_in_handler()


def run_interrupted(scenario, interruption, seen):
    """Interrupt the scenario at the first boundary that is new, and tell whether it had one."""
    count = len(seen)

    def on_boundary(frame, event, argument):
        if (place := (frame.f_code, frame.f_lasti, event)) not in seen:
            seen.add(place)
            sys.setprofile(None)
            interruption(scenario)

    try:
        sys.setprofile(on_boundary)
        scenario.run()
        sys.setprofile(None)
    except KeyboardInterrupt:
        pass
    return len(seen) > count


def main(scenario_class, interruption, folder):
    os.fsync = lambda fd: None  # Thousands of syncs would take minutes.
    scenario_class(folder).run()  # Fill the caches, so that each repetition makes the same calls.
    outcomes, seen = set(), set()
    for boundary in itertools.count():
        faulthandler.dump_traceback_later(30, exit=True)
        shutil.rmtree(folder)
        scenario = scenario_class(folder)
        was_interrupted = run_interrupted(scenario, interruption, seen)
        outcomes.add(int(scenario.finish()))
        if not was_interrupted:
            print(f"{boundary} boundaries, ending at the steps {sorted(outcomes)}")
            return


main(globals()[sys.argv[1]], globals()[sys.argv[2]], Path(sys.argv[3]))
