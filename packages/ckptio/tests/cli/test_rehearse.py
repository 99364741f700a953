"""What `ckptio rehearse` says of correct scripts, and of the same scripts with one fault each.

These runs are forked from a process that has imported torch, which saves seconds for each.
test_rehearse_processes.py starts them as the command does.
"""

import json
import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path

import pytest
import torch

import ckptio
from ckptio._cli import main
from ckptio._rehearse import fingerprints, libraries, probe, runs
from testkit.bench import extra_memory
from testkit.zoo import ZOO

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs process groups")
SCRIPTS = Path(__file__).with_name("scripts")


def run_script(command, environment, log, folder):
    os.setsid()
    os.chdir(folder)
    os.environ.update(environment)
    tempfile.tempdir = None  # The fork server has cached its own.
    with log.open("wb") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    multiprocessing.current_process().name, sys.argv = "MainProcess", command[1:]
    multiprocessing.set_start_method("fork", force=True)
    probe.install()
    runpy.run_path(os.path.abspath(command[1]), run_name="__main__")


class Forked:
    """As much of a `Popen` as a rehearsal uses."""

    def __init__(self, *arguments):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch._dynamo", probe.__name__, "numpy", "pytest"])
        self._process = context.Process(target=run_script, args=(*arguments, os.getcwd()))
        self._process.start()
        self.pid, self.wait = self._process.pid, self._process.join

    def poll(self):
        return self._process.exitcode


@pytest.fixture
def rehearse(tmp_path, monkeypatch, capsys):
    """Rehearse a script after replacing some of its text. Return the status and the message."""
    pytest.importorskip("numpy")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runs, "start", Forked)

    def rehearse(script, edits, *options):
        text = (SCRIPTS / f"{script}.py").read_text()
        for old, new in edits.items():
            assert old in text
            text = text.replace(old, new)
        Path("train.py").write_text(text)
        status = main(["rehearse", *options, "train.py"])
        assert os.listdir() == ["train.py"]
        output = capsys.readouterr()
        print(output.out or output.err)
        return status, output.out or output.err

    return rehearse


def cases(**by_name):
    return pytest.mark.parametrize(("script", "edits", "says"), by_name.values(), ids=list(by_name))


NO_EMA = {'state["ema"] = ema\n': ""}
NO_SCHEDULER = {'state["scheduler"] = scheduler\n': ""}
SCHEDULER = "scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1000"
PLAIN_LOADER = {
    "        self.loader = ckptio.ResumableLoader(self.loader)\n": "",
    '        self.state["loader"] = self.loader\n': "",
}
SAVE = "    manager.save(step, state)\n"
RESTORE = "done = manager.restore(state) or 0\n"


@cases(
    timers_logs_and_caches=("flat", {}, "even without a kill: `clock`."),
    locals_and_a_closure=("epochs", {}, "killed after steps 1, 2, 3, and the same up to step 4."),
    random_workers=("trainer", {"num_workers=0": "num_workers=2"}, "saves: `self.losses`."),
    draws_only_at_start_up=("bare", {}, "up to step 4.\n"),
    what_comes_along=("flat", NO_SCHEDULER | {'state["scaler"] = scaler\n': ""}, "exact"),
    accumulation=("trainer", {"self.step % 4 == 0": "self.step in (2, 5, 8, 10)"}, "exact"),
    rebuilt_scheduler=(
        "flat",
        NO_SCHEDULER | {RESTORE: f"{RESTORE}{SCHEDULER}, last_epoch=done - 1)\n"},
        "exact",
    ),
    saves_by_the_clock_with_a_mirror=(
        "bare",
        {
            '"run")': '"run", save_every="10min", mirror="mirror", frozen_once=True)',
            SAVE: f"    if manager.should_save(step):\n    {SAVE}",
            "done + 1, 9": "done + 1, 30",
        },
        "after steps 3, 6, 9,",
    ),
    saves_before_each_step=(
        "bare",
        {SAVE: "", "done + 1, 9):\n": f"done, 9):\n{SAVE}"},
        "after steps 0, 1, 2,",
    ),
    restores_only_if_there_are_steps=(
        "bare",
        {"restore(state) or 0": "restore(state) if manager.steps() else 0"},
        "exact",
    ),
    clock_that_ticks_after_two_runs=(
        "bare",
        {
            RESTORE: f"{RESTORE}import os, tempfile\n"
            "ticks = os.path.join(tempfile.gettempdir(), 'ticks')\n"
            "with open(ticks, 'a') as file: file.write('.')\n"
            "state['date'] = 'Friday' if os.path.getsize(ticks) > 2 else 'Thursday'\n"
        },
        "even without a kill: `date`.",
    ),
    two_managers=(
        "bare",
        {
            RESTORE: f"{RESTORE}other = ckptio.CheckpointManager('other')\n"
            "other.restore({'inputs': inputs})\n",
            SAVE: f"{SAVE}    other.save(step, {{'inputs': inputs.mul_(0.5)}})\n"
            "    assert ckptio.CheckpointManager('./run/').steps()[-1] == step\n",
        },
        "exact",
    ),
    huge_and_cyclic_values=(
        "bare",
        {
            RESTORE: f"{RESTORE}huge = torch.zeros(1).expand(10**6, 10**6)\n"
            "wide = [[[0] * 10**4] * 10**4] * 10**4\nwide.append(wide)\n"
        },
        "exact",
    ),
)
@pytest.mark.slow
def test_a_correct_script_is_exact(rehearse, script, edits, says):
    status, output = rehearse(script, edits)
    assert (status, output[:6]) == (0, "exact:")
    assert says in output


@cases(
    ema=(
        "flat",
        NO_EMA,
        "`ema.updates` was 20 at step 20, and is 0 after the restore. Add `ema` to the state.",
    ),
    ema_made_after_the_restore=(
        "flat",
        NO_EMA
        | {
            "ema, evaluated = EMA(model), ": "evaluated = ",
            RESTORE: f"{RESTORE}ema = EMA(model)\n",
        },
        "`ema.updates` is 20 at step 40, and should be 40. Create `ema` before the restore",
    ),
    average_in_a_closure=(
        "epochs",
        {"update_average, averages =": "update_average, _ =", "state |= averages": "del _"},
        "Add `update_average.average` to the state.",
    ),
    optimizer=("flat", {'state["optimizer"] = optimizer\n': ""}, "Add `optimizer` to the state."),
    counter=(
        "flat",
        {'samples = state["samples"]\n': ""},
        "`samples` was 160 at step 20, and is 0",
    ),
    global_generators=("bare", {"inputs * step": "inputs * torch.rand(())"}, "RNGState()` to the"),
    numpy_generator=("flat", {"RNGState(noise)": "RNGState()"}, "Add `noise` to the"),
    loaders_generator=("epochs", {"RNGState(order)": "RNGState()"}, "Add `order` to the"),
    seed_after_the_restore=(
        "flat",
        {RESTORE: f"{RESTORE}torch.manual_seed(1)\n"},
        "torch's generator differs at step 40. It was right after the restore",
    ),
    position_in_the_epoch=("trainer", PLAIN_LOADER, "Wrap it in `ckptio.ResumableLoader`"),
    loader=(
        "trainer",
        {'        self.state["loader"] = self.loader\n': ""},
        "Add `self.loader` to the state.",
    ),
    attribute_outside_the_state_dict=(
        "trainer",
        {"_extra_state": "_calls"},
        "`self.model.calls` was 4 at step 4, and is 0 after the restore. `self.model` is in",
    ),
    load_that_drops_a_value=(
        "flat",
        {'state["shadow"], state["updates"]': 'state["shadow"], 0'},
        "It is saved, so check that `restore` gets `ema`",
    ),
)
@pytest.mark.slow
def test_an_omission_is_named_as_the_first_cause(rehearse, script, edits, says):
    status, output = rehearse(script, edits)
    assert (status, output[:10]) == (1, "not exact:")
    assert says in output.partition("Likely cause:\n")[2].splitlines()[0]


@cases(
    repeated_step=("bare", {"done + 1": "max(done, 1)"}, "trains and saves step 1 again"),
    step_starts_over=("bare", {"done + 1": "2 * done + 1"}, "the next save is step 3, not step 2"),
    early_end=("bare", {"done + 1, 9": "done + 1, 0 if done else 9"}, "ends before step 2"),
    one_bit_of_a_large_tensor=(
        "bare",
        {
            RESTORE: f"{RESTORE}state['big'] = torch.zeros(3, 2_000_001)\n"
            "state['big'][2, -2] = -0.0 if done else 0.0\n"
        },
        "after a kill at step 1, step 2 differs in `big`.",
    ),
)
@pytest.mark.slow
def test_a_resume_that_goes_astray_is_not_exact(rehearse, script, edits, says):
    status, output = rehearse(script, edits)
    assert status == 1
    assert says in output


@cases(
    no_seed=("bare", {"manual_seed(0)": "seed()"}, "differ before training starts, so set a seed"),
    one_generator_without_a_seed=(
        "flat",
        {"default_rng(0)": "default_rng()"},
        "It draws from `noise` without a seed.",
    ),
    clock=(
        "bare",
        {"inputs * step": "__import__('time').time() % 1"},
        "differ at step 1, in `weight`.\nTry `torch.use_deterministic_algorithms(True)`",
    ),
    no_save=("bare", {SAVE: "print('all done')\n"}, "never saves with a CheckpointManager.\nIts"),
    one_save=("bare", {"1, 9": "1, 2"}, "saves nothing after step 1"),
    no_restore=("bare", {"manager.restore(state) or 0": "0"}, "never calls `restore`"),
    new_folder_each_time=(
        "bare",
        {'"run"': "f\"run-{__import__('os').getpid()}\""},
        "Give it the same folder each time.",
    ),
    crash=("bare", {SAVE: "    raise OSError('\\x1b[2J')\n"}, "  | OSError: \\x1b[2J\n"),
    crash_on_resume=("bare", {RESTORE: f"{RESTORE}assert not done\n"}, "when it was resumed"),
    meant_for_torchrun=(
        "bare",
        {RESTORE: "torch.distributed.init_process_group('gloo')\n"},
        "rehearse it as a single rank",
    ),
)
@pytest.mark.slow
def test_a_script_that_cannot_be_judged_gets_its_own_message(rehearse, script, edits, says):
    status, output = rehearse(script, edits)
    assert status == 2
    assert says in output


@pytest.mark.slow
def test_more_saves_find_a_fault_that_shows_later(rehearse):
    edits = {RESTORE: f"{RESTORE}seen = 0\n", "inputs * step": "inputs + ((seen := seen + 1) > 5)"}
    status, output = rehearse("bare", edits)
    assert status == 0
    assert "Not restored, with no effect on these saves: `seen`." in output
    status, output = rehearse("bare", edits, "--saves", "6")
    assert status == 1
    assert "`seen` is 1 at step 6, and should be 6" in output


@pytest.mark.parametrize("name", ZOO)
def test_a_fingerprint_is_the_same_after_a_save_and_a_load(name, tmp_path):
    ckptio.save(state := {"entry": ZOO[name]("cpu")}, tmp_path / "file.pt", durable=False)
    loaded = torch.load(tmp_path / "file.pt", weights_only=False)
    assert fingerprints.of_state(loaded) == fingerprints.of_state(state) != {}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the kernel's high-water mark")
def test_a_fingerprint_takes_bounded_memory():
    weights = torch.ones(10_000, 10_000)  # 400 MB
    state = {"whole": weights, "transposed": weights.t(), "one row": weights.view(1, -1)}
    assert extra_memory(lambda: fingerprints.of_state(state)) < 100e6


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ([], "Name the script"),
        (["\x1b.py"], "no script \\x1b.py"),
        (["--saves=1", __file__], "least 2"),
    ],
)
def test_bad_arguments_are_refused(capsys, arguments, says):
    assert main(["rehearse", *arguments]) == 2
    assert says in capsys.readouterr().err


OWN_SCRIPT = """
import torch, ckptio
{setup}
torch.manual_seed(0)
model = torch.nn.Linear(1, 1)
with ckptio.CheckpointManager("run") as manager:
    for step in range((manager.restore(state := {{"model": model}}) or 0) + 1, 9):
        {update}
        manager.save(step, state)
"""


def verdict_on(setup, update, capsys):
    Path("train.py").write_text(OWN_SCRIPT.format(setup=setup, update=update))
    return main(["rehearse", "train.py"]), "".join(capsys.readouterr())


@pytest.mark.slow
def test_weights_that_never_change_give_no_verdict(rehearse, capsys):
    status, text = verdict_on("", "model.bias.data += step > 6", capsys)
    assert status == 2
    assert "no weight has changed up to step 4" in text


@pytest.mark.slow
@pytest.mark.parametrize(
    "setup",
    [
        "class Annealer:\n    count = 0\nannealer = Annealer()",
        "class Base:\n    __slots__ = ('count',)\nclass Annealer(Base):\n    __slots__ = ()\n"
        "annealer = Annealer()\nannealer.count = 0",
    ],
    ids=["class attribute", "inherited slot"],
)
def test_a_value_outside_an_objects_dict_is_found(rehearse, capsys, setup):
    status, text = verdict_on(
        setup, "annealer.count += 1; model.bias.data += annealer.count", capsys
    )
    assert status == 1
    assert "`annealer.count` was 1 at step 1, and is 0 after the restore" in text


def test_layered_environments_and_editable_installs_are_libraries(tmp_path, monkeypatch):
    for name in "library", "project":
        (info := tmp_path / "site" / f"{name}-1.dist-info").mkdir(parents=True)
        origin = {"url": (tmp_path / name).as_uri(), "dir_info": {"editable": True}}
        (info / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setattr(sys, "argv", [str(tmp_path / "project" / "train.py")])
    monkeypatch.setattr(libraries, "_folders", libraries._folders.__wrapped__)
    files = "library/a.py", "base/site-packages/torch/a.py", "project/src/a.py"
    assert [libraries.is_library(str(tmp_path / each)) for each in files] == [True, True, False]
