"""`lazy_import` and `import_object`."""

import importlib
import inspect
import os
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import depcheck
from depcheck import MissingDependencyError, import_object, lazy_import


def test_the_import_waits_for_the_first_use(modules):
    modules({"heavy/__init__.py": "", "heavy/part.py": "'Doc.'\nx = 1\n__version__ = '2'"})
    part = pickle.loads(pickle.dumps(lazy_import("heavy.part")))
    assert (repr(part), inspect.ismodule(part)) == ("<lazy module 'heavy.part'>", True)
    assert inspect.unwrap(part) is part
    assert "heavy" not in sys.modules
    assert (part.x, part.__version__, part.__doc__, "x" in dir(part)) == (1, "2", "Doc.", True)
    real = sys.modules["heavy.part"]
    with mock.patch.object(part, "x", 5):
        assert real.x == 5
    assert real.x == 1
    del part.x
    assert not hasattr(real, "x")


def test_a_missing_package_raises_at_each_use_until_it_is_there(modules):
    late = lazy_import("late.sub")
    for _ in range(2):
        with pytest.raises(
            MissingDependencyError, match=r"test_lazy.py:\d+ needs .* no module late.sub.$"
        ):
            _ = late.x
    assert "late" not in sys.modules
    modules({"late/__init__.py": "", "late/sub.py": "x = 1"})
    assert late.x == 1


def test_the_requirement_is_checked_before_any_code_runs(env):
    env.add("PyYAML", "5.0", {"yaml/__init__.py": "x = 1"})
    (kind, text), is_imported, x = env.ask("""
        error = failure(lambda: lazy_import("yaml", requirement="PyYAML>=6").x)
        error, "yaml" in sys.modules, lazy_import("yaml", requirement="PyYAML>=5").x
    """)
    assert (kind, is_imported, x) == ("MissingDependencyError", False, 1)
    assert "PyYAML 5.0 is installed" in text


def test_an_empty_folder_is_missing_and_the_users_own_module_is_not(env):
    (env.work / "wandb").mkdir()
    (env.work / "mine.py").write_text("x = 1")
    assert env.ask("""
        kind, _ = failure(lambda: lazy_import("wandb").init)
        kind, import_object("wandb", default=0), lazy_import("mine").x, import_object("mine.x")
    """) == ("MissingDependencyError", 0, 1, 1)


@pytest.mark.parametrize("ending", ["last = 2", "raise OSError('halfway')"])
def test_threads_never_see_a_half_built_module(modules, ending):
    # The module uses its own stand-in, and then gives the other threads every chance to.
    code = "import shared, time\nfirst = 1\nshared.runs.append(shared.lazy.first)\ntime.sleep(0.02)"
    modules({"shared.py": "runs = []", "slow.py": f"{code}\n{ending}"})
    shared, barrier = importlib.import_module("shared"), threading.Barrier(8)
    shared.lazy = lazy_import("slow")

    def use(_):
        barrier.wait()
        try:
            return shared.lazy.last
        except OSError as error:
            return str(error)

    with ThreadPoolExecutor(8) as pool:
        results = set(pool.map(use, range(8)))
    assert (results, len(shared.runs)) == (({2}, 1) if "last" in ending else ({"halfway"}, 8))


def test_threads_that_need_each_others_modules_do_not_deadlock(env):
    meet = "import __main__ as main\nx = 1\nmain.barrier.wait()\n"
    files = {"a.py": f"{meet}y = main.b.x", "b.py": f"{meet}y = main.a.x"}
    env.add("both", files=files)
    assert env.ask("""
        import faulthandler, threading
        from concurrent.futures import ThreadPoolExecutor
        faulthandler.dump_traceback_later(60, exit=True)
        a, b, barrier = lazy_import("a"), lazy_import("b"), threading.Barrier(2)
        list(ThreadPoolExecutor(2).map(lambda module: module.y, [a, b]))
    """) == [1, 1]


@pytest.fixture
def _package(modules):
    dynamic = """
        def __getattr__(name):
            if name == "buggy":
                return "".no_such_method
            raise AttributeError(name)
    """
    modules(
        {
            "pkg/__init__.py": "from pkg.same import same",
            "pkg/same.py": "same = 'function'\nother = 2",
            "pkg/mod.py": "class Class:\n  field = None",
            "pkg/needy.py": "import no_such_dependency",
            "pkg/typo.py": "from pkg.mod import nothing",
            "pkg/faulty.py": "''.no_such_method",
            "pkg/proud.py": "raise ModuleNotFoundError('no GPU', name='pkg.proud')",
            "pkg/dynamic.py": dynamic,
        }
    )


@pytest.mark.usefixtures("_package")
def test_import_object_finds_modules_and_attributes():
    assert import_object("pkg.mod") is sys.modules["pkg.mod"]
    assert import_object("pkg.mod.Class.field", default=1) is None
    assert (import_object("pkg.same"), import_object("pkg.same.other")) == ("function", 2)
    assert import_object("os.path.join") is os.path.join


@pytest.mark.usefixtures("_package")
@pytest.mark.parametrize(
    "name", ["nope", "nope.a.b", "pkg.no.a", "pkg.mod.no", "pkg.mod.Class.no.x", "pkg.dynamic.no"]
)
def test_the_default_stands_for_what_is_absent(name):
    assert import_object(name, default=None) is None
    with pytest.raises(ImportError, match=name):
        import_object(name)


@pytest.mark.usefixtures("_package")
@pytest.mark.parametrize(
    ("name", "error", "match"),
    [
        ("pkg.needy.x", ModuleNotFoundError, "no_such_dependency"),
        ("pkg.needy", ModuleNotFoundError, "no_such_dependency"),
        ("pkg.typo.x", ImportError, "cannot import name 'nothing'"),
        ("pkg.faulty", AttributeError, "no_such_method"),
        ("pkg.proud.x", ModuleNotFoundError, "no GPU"),
        ("pkg.dynamic.buggy", AttributeError, "no_such_method"),
    ],
)
def test_a_failure_inside_a_module_is_raised(name, error, match):
    with pytest.raises(error, match=match):
        import_object(name, default=None)


@pytest.mark.parametrize("function", [lazy_import, import_object])
@pytest.mark.parametrize("name", ["", ".a", "a..b", "a-b", "a>=1"])
def test_a_malformed_name_raises_at_once(function, name):
    with pytest.raises(ValueError, match="not an absolute import name"):
        function(name)


def test_every_public_name_is_listed_and_loads():
    assert all(callable(getattr(depcheck, name)) for name in depcheck.__all__)
    assert set(depcheck.__all__) <= set(dir(depcheck))
    assert not hasattr(depcheck, "nothing")
