"""What a library's author adds: install hints, a mark for tests, and a block for bug reports."""

import pickle
import platform
import subprocess
import sys

import pytest

import depcheck
from depcheck.testing import needs


@pytest.mark.parametrize(
    ("name", "requirement"), [("no_such_logger", None), ("pytest", "pytest<1")]
)
def test_a_lazy_import_gives_the_install_hint(name, requirement):
    module = depcheck.lazy_import(name, requirement=requirement, install_hint="mylib[log]")
    for each in module, pickle.loads(pickle.dumps(module)):
        with pytest.raises(depcheck.MissingDependencyError, match=r"install .mylib\[log\].$"):
            _ = each.init


SUITE = """
import pytest
from depcheck.testing import needs

@needs("pytest>=1", "os")
def test_runs(): ...

@needs("pytest", "no-such-ray>=2.43")
class TestSkipped:
    def test_fails(self): assert False

@pytest.mark.parametrize("x", [1, pytest.param(0, marks=needs("pytest<1"))])
def test_some(x): assert x
"""


def test_needs_skips_with_the_reason_and_is_no_plugin(tmp_path):
    (tmp_path / "test_it.py").write_text(SUITE)
    options = "--strict-markers", "-rs", "--disable-plugin-autoload"
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options], cwd=tmp_path, capture_output=True, text=True
    )
    assert "2 passed, 2 skipped" in done.stdout
    assert "no-such-ray>=2.43 is needed, but no-such-ray is not installed. Run: " in done.stdout
    with pytest.raises(TypeError, match="one or more requirements"):
        needs(print)


def test_a_report_has_every_version_or_absence_and_nothing_private(env):
    requires = [
        "base>=1",
        "windows-only; os_name == 'none'",
        "plotter>=3; extra == 'plots'",
        "plotter>=3; extra == 'all'",
        "my-lib[plots]; extra == 'all'",
        "inner @ https://me:hunter2@127.0.0.1/hunter2/inner.zip ; extra == 'log'",
        f"outer[x] @ {env.work.as_uri()}/outer ; extra == 'log'",
    ]
    env.add("my-lib", "0.3", {"mylib.py": "raise SystemExit"}, requires=requires)
    env.add("base", "1.2")
    env.add("outer", requires=[f"part @ {env.work.as_uri()}/part ; extra == 'x'"])
    (env.work / "base.py").touch()  # The explanation of this would name the folder.
    done = env.run("-m", "depcheck", "--report", "my-lib")
    assert done.returncode == 0
    assert done.stdout.split()[:2] == ["Python", platform.python_version()]
    assert platform.system() in done.stdout.replace("macOS", "Darwin")
    assert done.stdout.split("\n\n")[1].splitlines() == [
        "REQUIREMENT   VERSION  STATUS   NEEDED BY",
        "my-lib        0.3      ok",
        "base>=1       1.2      broken   my-lib",
        "windows-only  -        -        another platform or Python",
        "plotter>=3    -        missing  [plots] [all]",
        "inner         -        missing  [log]",
        "outer[x]      1.0      missing  [log]",
        "  part        -        missing  [log]",
    ]
    assert env.ask("report('mylib')") == done.stdout.rstrip("\n")


def test_a_report_on_what_is_not_installed_says_so(env):
    done = env.run("-m", "depcheck", "--report", "absent")
    assert (done.returncode, done.stdout.split()[-3:]) == (1, ["absent", "-", "missing"])
    with pytest.raises(ValueError, match="a distribution's name"):
        depcheck.report("pytest>=1")
