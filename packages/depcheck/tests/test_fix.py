"""The advice works when it is typed, and reaches the user through errors and the command."""

import asyncio
import dataclasses
import inspect
import json
import os
import pickle
import shutil
import subprocess
import sys
import typing

import pytest

import depcheck
from depcheck import MissingDependencyError, require, requires

ABSENT = "no-such-package>=1"


def type_in(env, command):
    subprocess.run(command, shell=True, check=True, cwd=env.work, env=env.variables)
    assert not os.listdir(env.work)  # An unquoted ">" would have made a file.


def test_the_fix_mends_what_is_missing_old_or_broken(either_env):
    env = either_env
    env.add("scikit-learn", "1.0", {"sklearn/__init__.py": ""})
    new = {"requires": ["part; extra == 'all'"], "extras": ["all"]}
    env.offer("scikit-learn", "1.4", {"sklearn/__init__.py": "", "sklearn/core.py": ""}, **new)
    env.offer("part")
    wanted = "sklearn[all]>=1.4,<2; python_version > '3'"
    type_in(env, env.ask(f"check({wanted!r}).fix"))
    assert env.facts(wanted, "part") == [(None, "1.4"), (None, "1.0")]
    shutil.rmtree(env.site / "sklearn")
    type_in(env, env.ask("check('sklearn').fix"))
    assert env.ask("facts('sklearn.core'), check('sklearn').fix") == ((None, "1.4"), None)


def test_the_fix_names_the_distribution_and_never_the_module(env):
    names = {
        "sklearn": "scikit-learn",
        "cv2": "opencv-python",
        "PIL.Image": "pillow",
        "google.protobuf": "protobuf",
        "ray.tune": "ray",
        "zope.interface": "zope-interface",
        "google.auth.transport": "google-auth",
        "azure.storage.blob.aio": "azure-storage-blob",
    }
    env.add("sklearn", "0.0", {}, requires=["scikit-learn"])  # The placeholder on the index.
    fixes = env.ask(f"[check(name).fix for name in {[*names]}]")
    assert [fix.partition(" -m pip install ")[2] for fix in fixes] == [*names.values()]
    assert env.ask("check('_private').fix, check('google').fix") == (None, None)
    for _ in "without the namespace", "with it":
        assert env.ask("failure(import_object, 'google.protobuf')")[1].endswith(" protobuf\n")
        env.add("google-auth", files={"google/auth/__init__.py": ""})


def test_a_name_that_may_be_only_an_import_name_gets_no_command(env):
    env.add("needy", files={"needy.py": "import apex"})
    env.add("clip", info={"direct_url.json": '{"url": "file:///src/clip", "dir_info": {}}'})
    unnamed, named = env.ask("""
        def advice(use):
            return failure(use)[1].partition(" -m pip install ")[2].strip("'\\"\\n")

        unnamed = [
            advice(lambda: lazy_import("apex").amp),
            advice(lambda: lazy_import("clip.newer").x),
            advice(lambda: import_object("apex.amp")),
            advice(lambda: require("apex")),
            advice(lambda: require("apex.amp>=1")),
            advice(lambda: require("google.colab")),
            check("needy", deep=True).fix or "",
        ]
        named = [
            advice(lambda: lazy_import("apex", install_hint="mylib[fast]").amp),
            advice(lambda: lazy_import("acme", requirement="acme").x),
            advice(lambda: require("acme>=1")),
            advice(lambda: lazy_import("matplotlib.pyplot").plot),
        ]
        unnamed, named
    """)
    assert unnamed == [""] * 7
    assert named == ["mylib[fast]", "acme", "acme>=1", "matplotlib"]


def test_the_fix_uses_the_environments_installer(env, env_without_pip):
    env_without_pip.variables["PATH"] = ""
    assert "-m ensurepip && " in env_without_pip.ask("check('a>=1').fix")
    env.add("by-pip", info={"INSTALLER": "pip\n"})
    env.add("by-conda", info={"INSTALLER": "conda\n"})
    (env.prefix / "conda-meta").mkdir()
    fixes = env.ask("[check(r).fix for r in ('torch>=2', 'by-conda>1', 'by-pip>1', 'ray[tune]')]")
    assert [fix.startswith("conda install --prefix") for fix in fixes] == [True, True, False, False]
    assert "pytorch>=2" in fixes[0]
    (env.prefix / "conda-meta").rmdir()
    with (env.prefix / "pyvenv.cfg").open("a") as settings:
        settings.write("uv = 0.9.0\n")
    assert env.ask("check('a>=1').fix").startswith("uv pip install --python ")


def test_windows_gets_double_quotes(env):
    fix = env.ask("""
        status = check("absent>=1")
        status.fix
        sys.platform, sys.executable = "win32", r"C:\\Program Files\\python.exe"
        status.fix
    """)
    assert fix == r'"C:\Program Files\python.exe" -m pip install "absent>=1"'


def test_require_names_the_feature_and_the_fix():
    assert require("pytest>=1").version == pytest.__version__
    with pytest.raises(ModuleNotFoundError, match=f"^Plotting needs {ABSENT}, but ") as caught:
        require(ABSENT, feature="Plotting")
    assert str(caught.value).endswith(depcheck.check(ABSENT).fix)
    with pytest.raises(MissingDependencyError, match=r"mylib\[plots\].?$") as caught:
        require("pytest<1", install_hint="mylib[plots]")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (str(copy), copy.status.reason) == (str(caught.value), "wrong-version")
    assert copy.status.version == pytest.__version__


def function(x):
    return x


async def coroutine(x):
    return x


def generator(x):
    return (yield x)


async def async_generator(x):
    yield x


async def first(iterator):
    return [each async for each in iterator].pop()


@pytest.mark.parametrize(
    ("target", "run"),
    [
        (function, lambda value: value),
        (coroutine, asyncio.run),
        (generator, next),
        (async_generator, lambda iterator: asyncio.run(first(iterator))),
    ],
)
def test_requires_keeps_a_functions_kind_and_raises_on_use(target, run):
    working, failing = requires("pytest", "os")(target), requires("pytest", ABSENT)(target)
    assert run(working(x=7)) == 7
    with pytest.raises(MissingDependencyError, match=f"^{target.__name__} needs {ABSENT}"):
        run(failing(7))
    for probe in (
        inspect.iscoroutinefunction,
        inspect.isgeneratorfunction,
        inspect.isasyncgenfunction,
        inspect.signature,
    ):
        assert probe(failing) == probe(target)


def test_requires_guards_classes_in_place(monkeypatch):
    need = requires("gate", feature="The model")

    class Base:
        def __init__(self, x):
            self.x = x

        @need
        @classmethod
        def make(cls, x):
            return Base(x)

    @need
    class Own(Base):
        def __init__(self, x):
            self.x = x

    @need
    class Inheriting(Base):
        pass

    class Child(Inheriting):
        pass

    @dataclasses.dataclass
    @need
    class Data:
        x: int

    @need
    class Row(typing.NamedTuple):
        x: int

    makers = Base.make, Own, Inheriting, Child, Data, Row
    for make in makers:
        with pytest.raises(MissingDependencyError, match=r"^The model needs gate"):
            make(1)
    assert Base(1).x == 1
    monkeypatch.setitem(sys.modules, "gate", type(sys)("gate"))
    assert [make(3).x for make in makers] == [3] * 6
    assert type(Child(1)) is Child
    assert str(inspect.signature(Inheriting)) == "(x)"
    with pytest.raises(TypeError, match="takes no arguments"):
        need(type("Empty", (), {}))(1)


def test_requires_refuses_mistakes_at_once():
    with pytest.raises(ValueError, match="is not a requirement"):
        requires("numpy>>2")
    with pytest.raises(TypeError, match="one or more requirements"):
        requires(function)
    with pytest.raises(TypeError, match="below the others"):
        requires("os")(property(function))


def test_the_command_prints_a_table_or_json(env):
    env.add("ray", "2.43", requires=["a; extra == 'x'", "b>=2; extra == 'x'"], extras=["x"])
    env.add("a", "1.0", {"a.py": "print('noise')"})
    done = env.run("-m", "depcheck", "ray[x]", "os", "c; os_name == ''")
    assert done.returncode == 1
    assert done.stdout.splitlines()[:6] == [
        "REQUIREMENT       VERSION  STATUS",
        "ray[x]            2.43     missing",
        "  a               1.0      ok",
        "  b>=2            -        missing",
        "os                -        ok",
        "c; os_name == ''  -        not needed",
    ]
    ray, a = json.loads(env.run("-m", "depcheck", "--json", "--deep", "ray[x]", "a").stdout)
    assert done.stdout.endswith(f"b is not installed. Run: {ray['fix']}\n")
    assert [each["holds"] for each in (ray, *ray["requirements"], a)] == [False, True, False, True]
    assert env.run("-m", "depcheck", "ray>=2", "a").returncode == 0
    refused = env.run("-m", "depcheck", "a>>1")
    assert (refused.returncode, "is not a requirement" in refused.stderr) == (2, True)


def test_the_command_shows_no_password_and_no_control_character(env):
    (env.add("a") / "METADATA").write_text("Name: a\nVersion: 1\x1b[2J\n")
    arguments = "a>=2", "b @ https://me:hunter2@127.0.0.1/b.whl?token=hunter2"
    for more in [], ["--json"], ["c @ https://me:hunter2@127.0.0.1/ c"]:
        done = env.run("-m", "depcheck", *arguments, *more)
        assert "****@127.0.0.1" in (output := done.stdout + done.stderr)
        assert "hunter2" not in output
        assert "\x1b" not in output


def test_python_is_the_running_interpreter(env):
    env.add("python", "0.1")
    version = ".".join(map(str, sys.version_info[:3]))
    assert env.facts("python>=3.10", "Python<3") == [(None, version), ("wrong-version", version)]
    assert env.ask("str(check('python<3'))") == f"python<3 is needed, but this is Python {version}."


@pytest.mark.parametrize("is_installed", [False, True])
def test_the_fix_for_pkg_resources_is_a_setuptools_that_has_it(env, is_installed):
    env.offer("setuptools", "81.0", {"setuptools/__init__.py": "", "pkg_resources/__init__.py": ""})
    env.offer("setuptools", "83.0")
    if is_installed:
        env.add("setuptools", "82.0")
    type_in(env, env.ask("check('pkg_resources').fix"))
    assert env.facts("pkg_resources") == [(None, "81.0")]


@pytest.mark.parametrize(
    ("name", "folder"), [("oddpkg", "oddpkg-lab_1.3.0"), ("odd-pkg", "odd-pkg-lab_1.3.0")]
)
def test_the_name_comes_from_the_metadata_if_the_folder_leaves_it_open(env, name, folder):
    info = env.add(name, "lab_1.3.0")
    info.rename(info.with_name(f"{folder}.dist-info"))
    assert env.ask(f"check('{name}>=1').fix").strip("'\"")[-len(name) - 3 :] == f"{name}>=1"
    assert env.facts(name, "odd") == [(None, "lab_1.3.0"), ("missing", None)]
