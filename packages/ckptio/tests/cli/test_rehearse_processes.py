"""`ckptio rehearse` with real interpreters: how the script is run, and what is left behind."""

import contextlib
import json
import os
import signal
import tempfile
from pathlib import Path

import pytest

from ckptio._cli import main
from testkit.kill import Child
from testkit.waiting import wait_until

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs process groups")

WITH_WORKERS = """
import os, pickle, time
import torch, ckptio

class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        open(f"pid-{os.getpid()}", "w").close()
        return torch.rand(2)

if __name__ == "__main__":
    torch.manual_seed(0)
    loader = torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context=START)
    state = {"sum": torch.zeros(1, 2), "loader": ckptio.ResumableLoader(loader)}
    manager = pickle.loads(pickle.dumps(ckptio.CheckpointManager("run")))
    remote = ckptio.CheckpointManager(URL, storage_options={"timeout": 1})
    step = manager.restore(state) or 0
    remote.restore({})
    for batch in state["loader"]:
        open(f"pid-{os.getpid()}", "w").close()
        time.sleep(PAUSE)
        step += 1
        state["sum"] += batch
        manager.save(step, state)
        remote.save(step, {})
"""

WITH_RANKS = """
import os, torch, ckptio

def train(rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
    store = f"file://{os.getcwd()}/store"
    torch.distributed.init_process_group("gloo", store, world_size=2, rank=rank)
    ckptio.CheckpointManager("run", process_group=torch.distributed.group.WORLD).save(1, {})

if __name__ == "__main__":
    torch.multiprocessing.spawn(train, nprocs=2)
"""


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """The system's temporary folder. Its path is short, because workers put sockets there."""
    monkeypatch.chdir(tmp_path)
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("TMPDIR", folder)
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield Path(folder)


def process_ids():
    return [int(path.name.removeprefix("pid-")) for path in Path().glob("pid-*")]


def survivors():
    psutil = pytest.importorskip("psutil")

    def is_alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    with contextlib.suppress(TimeoutError):  # An orphaned worker would give up by itself after 5 s.
        wait_until(lambda: not any(map(is_alive, process_ids())), seconds=2)
    return list(filter(is_alive, process_ids()))


def test_the_script_starts_as_python_would_start_it(tmp_path, monkeypatch, capsys):
    Path("code").mkdir()
    Path("code/sitecustomize.py").write_text("import sys; sys.customized = True")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "code"))
    Path("code/train.py").write_text(
        "import json, sys\n"
        "seen = __name__, sys.argv, sys.path, sys.customized, 'torch' in sys.modules\n"
        "with open('seen', 'a') as file: print(json.dumps(seen), file=file)\n"
    )
    command = ["code/train.py", "--", "--help", "--saves", "-h", "a b", "--ver"]
    with Child(*command) as plain:
        assert plain.wait() == 0
    assert main(["rehearse", "--saves", "2", *command]) == 2
    assert "never saves" in capsys.readouterr().err
    expected, found = map(json.loads, Path("seen").read_text().splitlines())
    assert found == expected


def test_children_do_not_outlive_a_crash(scratch, capsys):
    Path("train.py").write_text(
        "import subprocess, sys\n"
        "child = subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(60)'])\n"
        "open(f'pid-{child.pid}', 'w').close()\n"
        "sys.exit('no data')\n"
    )
    assert main(["rehearse", "train.py"]) == 2
    assert "exit status 1.\nIts last output:\n  | no data\n" in capsys.readouterr().err
    assert (len(process_ids()), survivors(), os.listdir(scratch)) == (1, [], [])


@pytest.mark.slow
def test_the_real_folders_are_left_alone_and_spawned_workers_work(scratch, web, capsys):
    Path("run").mkdir()
    Path("run/step-000009.pt").write_text("Reading this would fail.")
    url = f"{web.url}/run"
    Path("train.py").write_text(f"START, PAUSE, URL = 'spawn', 0, {url!r}{WITH_WORKERS}")
    assert main(["rehearse", "--saves", "2", "train.py"]) == 0, capsys.readouterr()
    assert os.listdir("run") == ["step-000009.pt"]
    assert not web.requests
    assert (len(process_ids()), survivors(), os.listdir(scratch)) == (8, [], [])


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
@pytest.mark.slow
def test_an_interrupt_leaves_no_process_and_no_folder(scratch, name):
    Path("train.py").write_text(f"START, PAUSE, URL = 'fork', 60, 'other'{WITH_WORKERS}")
    number = getattr(signal, name)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell may ignore it.
    with Child("-m", "ckptio", "rehearse", "train.py") as command:
        signal.signal(signal.SIGINT, previous)
        command.wait_until(lambda: len(process_ids()) == 2)
        command.send(number)
        assert command.wait() == 128 + number
        assert "Traceback" not in command.output
    assert (survivors(), os.listdir(scratch)) == ([], [])


@pytest.mark.slow
def test_a_script_that_spawns_ranks_is_told_so_and_its_folder_is_not_made(capsys):
    Path("train.py").write_text(WITH_RANKS)
    assert main(["rehearse", "train.py"]) == 2
    assert "The script runs on 2 ranks" in capsys.readouterr().err
    assert not Path("run").exists()
