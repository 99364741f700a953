"""Every code block of the manual is run, or else checked against what it names."""

import json
import re
import shlex
import subprocess
import sys

import pytest
import torch
from nox.project import load_toml
from packaging.requirements import Requirement

import ckptio
from testkit.kill import run_python, run_ranks
from testkit.manual import PAGES, ROOT, blocks_in, code_blocks

# What a page needs if it has this word, and a stock GPU image may lack.
OPTIONAL = {name: name for name in ("matplotlib", "poutyne", "sklearn", "torchdata")}
OPTIONAL |= {"tunecb": "ray", "plot(": "matplotlib", "transformers": "accelerate"}
OPTIONAL |= {"accelerate": "accelerate"}


def pages_with(language):
    pages = [page for page in PAGES if blocks_in(language, page)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def provide_bucket(request):
    request.getfixturevalue("s3").client().makedirs("bucket", exist_ok=True)


def test_each_block_is_of_a_kind_that_is_tested_or_is_marked_as_text():
    kinds = {language for page in PAGES for language, _ in code_blocks(page)}
    assert kinds == {"json", "python", "sh", "text", "yaml"}


@pages_with("yaml")
@pytest.mark.slow
def test_lightning_cli_builds_a_pages_yaml(page, tmp_path, monkeypatch):
    for name in "jsonargparse", "ray":
        pytest.importorskip(name)
    from lightning.pytorch.cli import LightningCLI
    from lightning.pytorch.demos.boring_classes import BoringModel

    monkeypatch.setattr("sys.argv", ["train.py"])
    for block in blocks_in("yaml", page):
        (config := tmp_path / "run.yaml").write_text(block)
        options = {
            "args": ["--config", str(config)],
            "run": False,
            "seed_everything_default": False,
        }
        built = {
            type(each).__name__ for each in LightningCLI(BoringModel, **options).trainer.callbacks
        }
        assert {"ScheduleCallback", "TuneReportCheckpointCallback"} <= built


@pages_with("python")
@pytest.mark.slow
def test_a_pages_python_runs(page, tmp_path, request):
    code = "\n".join([*blocks_in("python", page), "print('reached the end')"])
    for name in OPTIONAL:
        if name in code:
            pytest.importorskip(OPTIONAL[name])
    if "s3://" in code:
        provide_bucket(request)
    if "group.WORLD" in code:
        lines = "from testkit import kill", "kill.join_ranks()", code, "kill.leave_ranks()"
        (tmp_path / "page.py").write_text("\n".join(lines))
        outputs = run_ranks(2, "page.py")
    else:
        (tmp_path / "page.py").write_text(code)
        outputs = [run_python("page.py")]
    assert all("reached the end" in output for output in outputs)


@pages_with("sh")
@pytest.mark.slow
def test_a_pages_commands_work(page, request):
    for line in "".join(blocks_in("sh", page)).splitlines():
        match shlex.split(line, comments=True):
            case ["ckptio", *arguments]:
                run_ckptio(arguments, request)
            case ["depcheck", *arguments] | ["python", "-m", "depcheck", *arguments]:
                assert status_of("-m", "depcheck", *arguments) in (0, 1)
            case ["nox", *arguments] | ["python3", "noxfile.py", *arguments]:
                assert status_of(ROOT / "noxfile.py", "--list", *arguments) == 0
            case ["pip", "install", target]:
                check_install_target(target)
            case words:
                assert not words, f"No test knows the command {line!r}."


@pages_with("json")
def test_a_pages_json_parses(page):
    assert all(json.loads(text) for text in blocks_in("json", page))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_pages_links_and_install_lines_lead_somewhere(page):
    text = page.read_text("utf-8")
    targets = re.findall(r"\]\((?!https:)([^)#\s]+)", re.sub(r"(?s)```.*?```|`.*?`", "", text))
    assert [target for target in targets if not (page.parent / target).exists()] == []
    for target in re.findall(r"`pip install (\S*\./packages/\S+)`", text):
        check_install_target(*shlex.split(target))


def status_of(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    return done.returncode


def run_ckptio(arguments, request):
    provide_bucket(request)
    names = "runs/a/step-000400.pt", "s3://bucket/last.ckpt", "last.ckpt", "before.pt", "after.pt"
    for name in names:
        ckptio.save({"state_dict": {"weight": torch.ones(3)}}, name, durable=False)
    assert status_of("-m", "ckptio", *arguments) == 0


def check_install_target(target):
    """Check a folder of the checkout or a git URL, and the extras that are asked of it."""
    if " @ git+" in target:
        requirement, folder = Requirement(target), target.partition("#subdirectory=")[2]
    else:
        requirement, folder = Requirement(target.rpartition("/")[2]), target.partition("[")[0]
    project = load_toml(ROOT / folder / "pyproject.toml")["project"]
    assert requirement.name == (project["name"] if requirement.url else folder.split("/")[-1])
    assert requirement.extras <= set(project.get("optional-dependencies", {}))
