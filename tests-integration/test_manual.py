"""Every code block of the manual is run, or else checked against what it names."""

import doctest
import importlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from nox.project import load_toml
from packaging.requirements import Requirement

import ckptio
from testkit.kill import Child, run_python, run_ranks
from testkit.manual import PAGES, PUBLISHED, ROOT, blocks_in, code_blocks
from testkit.marks import needs_fsdp

# What a page needs if it has this word, and a stock GPU image may lack.
OPTIONAL = {name: name for name in ("matplotlib", "poutyne", "sklearn", "torchdata")}
OPTIONAL |= {"tunecb": "ray", "plot(": "matplotlib", "transformers": "accelerate"}
OPTIONAL |= {"accelerate": "accelerate", "peft": "peft", "webdataset": "webdataset"}
OPTIONAL |= {"gymnasium": "gymnasium"}
INSTALLING, TUTORIAL = ROOT / "docs/installing.md", ROOT / "docs/tutorial.md"
# Not in pytest's own process, where Ray's native code can crash the children that later tests fork.
BESIDE_A_RAY = """
import os, subprocess, sys
from testkit.cluster import local_ray

with local_ray(cpus=1, quiet=True):
    os.environ["RAY_ADDRESS"] = sys.modules["ray"].get_runtime_context().gcs_address
    subprocess.check_call([sys.executable, sys.argv[1]])
"""


def pages_with(language, but=None):
    pages = [page for page in PAGES if blocks_in(language, page) and page != but]
    return pytest.mark.parametrize("page", [case_of(page, language) for page in pages])


def case_of(page, language):
    marks = [needs_fsdp] if "fully_shard" in "".join(blocks_in(language, page)) else []
    return pytest.param(page, marks=marks, id=str(page.relative_to(ROOT)))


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
    if "DistributedDataParallel" in code or "init_process_group" in code:
        lines = "from testkit import kill", "kill.join_ranks()", code, "kill.leave_ranks()"
        (tmp_path / "page.py").write_text("\n".join(lines))
        outputs = run_ranks(2, "page.py")
    else:
        (tmp_path / "page.py").write_text(code)
        starter = ["-c", BESIDE_A_RAY] if 'ray.init("auto")' in code else []
        outputs = [run_python(*starter, "page.py")]
    assert all("reached the end" in output for output in outputs)


@pages_with("sh", but=INSTALLING)
@pytest.mark.slow
def test_a_pages_commands_work(page, request):
    for line in "".join(blocks_in("sh", page)).splitlines():
        match shlex.split(line, comments=True):
            case ["ckptio", *arguments]:
                run_ckptio(arguments, request)
            case ["depcheck", *arguments] | ["python", "-m", "depcheck", *arguments]:
                Path("requirements.txt").write_text("torch>=2.6\n")
                shutil.copy(ROOT / "packages/depcheck/pyproject.toml", ".")
                assert status_of("-m", "depcheck", *arguments) == 0
            case ["nox", *arguments] | ["python3", "noxfile.py", *arguments]:
                assert status_of(ROOT / "noxfile.py", "--list", *arguments) == 0
            case ["pip", "install", target]:
                check_install_target(target)
            case words:
                assert not words, f"No test knows the command {line!r}."


@pytest.mark.slow
def test_the_install_lines_work_as_written(repository, tmp_path):
    subprocess.check_call(["git", "clone", "--quiet", repository, clone := tmp_path / "clone"])
    offline = {"PIP_NO_INDEX": "1", "PIP_NO_DEPS": "1", "PIP_NO_BUILD_ISOLATION": "0"}
    offline["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    for number, block in enumerate(blocks_in("sh", INSTALLING)):
        settings = os.environ | offline | {"PIP_TARGET": str(target := tmp_path / str(number))}
        subprocess.check_call(["bash", "-euc", block], cwd=clone, env=settings)
        (origin,) = target.glob(f"ckptio-{ckptio.__version__}.dist-info/direct_url.json")
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=clone, text=True).strip()
    assert json.loads(origin.read_text())["vcs_info"]["commit_id"] == commit


@pytest.mark.slow
def test_the_tutorial_goes_as_it_says():
    faulty, (warning, verdict, new_state, last_verdict) = (
        blocks_in("python", TUTORIAL)[1],
        blocks_in("text", TUTORIAL),
    )
    fixed = re.sub(r"(?m)^state = .*\n", new_state, faulty)
    Path("train.py").write_text(fixed)
    straight = run_python("train.py").splitlines()[-1]
    for script, shown in (faulty, verdict), (fixed, last_verdict):
        shutil.rmtree("runs")
        Path("train.py").write_text(script)
        with Child("train.py") as child:
            child.kill_when(lambda: "epoch 4 done" in child.output)
        output = run_python("train.py")
        first, *_, last = output.splitlines()
        assert first != "starting after step 0"
        assert (last == straight) == (script == fixed)
        advice = " ".join(warning.partition("Look for")[2].partition("epoch")[0].split())
        assert (advice in output) == (script == faulty)
        command = sys.executable, "-m", "ckptio", "rehearse", "train.py"
        output = subprocess.run(command, capture_output=True, text=True).stdout
        assert shown == f"$ ckptio rehearse train.py\n{output}"


@pytest.mark.slow
def test_the_page_for_library_authors_keeps_its_types():
    pytest.importorskip("mypy")
    (page,) = ROOT.glob("docs/how-to/optional-dependencies.md")
    probes = "reveal_type(plot([]))", "reveal_type(color_of)", "reveal_type(Tokens().format_ticks)"
    Path("mylib.py").write_text("\n".join([*blocks_in("python", page), *probes]))
    output = run_python("-m", "mypy", "--strict", "mylib.py")
    assert "matplotlib.figure.Figure" in output
    assert "Any" not in output


@pytest.mark.parametrize("package", PUBLISHED)
def test_the_docstrings_examples_run(package):
    if package == "tunecb":
        pytest.importorskip("ray")
    top = importlib.import_module(package)
    names = {"torch": torch} | {name: getattr(top, name) for name in top.__all__}
    runner, source = doctest.DocTestRunner(), ROOT / "packages" / package / "src"
    for path in source.rglob("*.py"):
        # Exports name their public module, so doctest's finder would pass over them.
        for text in re.findall(r'(?s)Examples:\n(.*?)(?:"""|\n\n)', path.read_text("utf-8")):
            module = importlib.import_module(
                ".".join(path.relative_to(source).with_suffix("").parts)
            )
            test = doctest.DocTestParser().get_doctest(
                text, names | vars(module), path.name, None, 0
            )
            assert test.examples, path
            runner.run(test)
    assert runner.tries
    assert not runner.failures


@pytest.mark.parametrize("package", PUBLISHED)
def test_a_packages_readme_has_no_link_that_would_break_in_its_wheel(package):
    text = (ROOT / "packages" / package / "README.md").read_text("utf-8")
    headings = {each.lower().replace(" ", "-") for each in re.findall(r"(?m)^#+ (.*)", text)}
    assert set(re.findall(r"\]\((?!https:)#?([^)]+)", text)) <= headings
    pages = re.findall(r"`(docs/\S+)`", text)
    assert pages
    assert [page for page in pages if not (ROOT / page).exists()] == []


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
    """Check a folder of the checkout, and the extras that are asked of it."""
    project = load_toml(ROOT / target.partition("[")[0] / "pyproject.toml")["project"]
    extras = Requirement(target.rpartition("/")[2]).extras
    assert extras <= set(project.get("optional-dependencies", {}))
