"""The commands and examples that the manual gives do what it says."""

import re
import shutil
from pathlib import Path

import pytest

from testkit.kill import run_python

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *ROOT.glob("packages/*/README.md"), *ROOT.glob("docs/*.md")]


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def test_the_demo_survives_its_kills():
    output = run_python(ROOT / "docs/examples/demo.py")
    assert output.count("SIGKILL") == 2
    assert "equal, bit for bit" in output
    assert re.search(r"load: ckptio [\d.]+ s, torch [\d.]+ s", output)


def test_the_demo_fails_when_the_random_state_is_not_restored(tmp_path):
    shutil.copytree(ROOT / "docs/examples", tmp_path, dirs_exist_ok=True)
    script = tmp_path / "train_digits.py"
    script.write_text(script.read_text().replace(', "rng": ckptio.RNGState()', ""))
    with pytest.raises(RuntimeError, match=r"status 1(.|\n)*The final weights differ"):
        run_python(tmp_path / "demo.py")


@pytest.mark.parametrize(
    "page", [*filter(python_blocks, PAGES)], ids=lambda page: str(page.relative_to(ROOT))
)
def test_a_pages_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.py").write_text("\n".join([*python_blocks(page), "print('reached the end')"]))
    assert "reached the end" in run_python("page.py")


def test_tests_cuda_without_a_gpu_fails_before_it_installs_anything(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    shutil.copy(ROOT / "noxfile.py", tmp_path)
    with pytest.raises(RuntimeError, match="needs an NVIDIA GPU"):
        run_python("-S", tmp_path / "noxfile.py", "-s", "tests-cuda")
    assert not (tmp_path / ".nox").exists()


def test_each_package_carries_the_licence():
    for package in ROOT.glob("packages/*/pyproject.toml"):
        assert package.with_name("LICENSE").read_bytes() == (ROOT / "LICENSE").read_bytes()


@pytest.mark.parametrize(
    ("script", "sign"), [("range_test.py", "unchanged: True"), ("loss_spike.py", "step 125: loss")]
)
def test_a_rollback_example_ends_with_a_good_model(script, sign):
    output = run_python(ROOT / "docs/examples" / script)
    assert sign in output
    assert float(re.search(r"accuracy ([\d.]+)%", output)[1]) > 85
