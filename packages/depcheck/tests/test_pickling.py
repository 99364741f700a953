"""A pickle of a public object names only public paths, and the object works once it is loaded."""

import copy
import pickle
import sys

import pytest

import depcheck
from depcheck import compat
from testkit.stored import private_names_in
from testkit.wheels import write_files


def round_trip(value):
    assert not private_names_in(pickled := pickle.dumps(value))
    return pickle.loads(pickled)


def described(status):
    below = [described(each) for each in status.requirements]
    return status.requirement, status.reason, status.version, status.fix, str(status), below


@pytest.mark.parametrize("name", depcheck.__all__)
def test_each_export_is_pickled_under_its_public_name(name):
    exported = getattr(depcheck, name)
    assert exported.__module__ == "depcheck"
    assert round_trip(exported) is exported


def test_each_export_of_compat_is_pickled_under_its_public_name():
    exported = [getattr(compat, name) for name in compat.__all__]
    pickled = pickle.dumps(exported)
    # PaddleNLP's name has the underscore, and it is in `__all__`.
    assert private_names_in(pickled) == {"depcheck.compat._is_package_available"}
    assert pickle.loads(pickled) == exported


@pytest.fixture
def _tool(modules):
    metadata = "Name: tool\nVersion: 1.5\nRequires-Dist: no-such-part; extra == 'all'\n"
    code = "class Local(Exception):\n  def __reduce__(self): 1 / 0\nraise Local('no driver')"
    info = {"tool-1.5.dist-info/METADATA": metadata, "tool-1.5.dist-info/RECORD": "tool.py,,"}
    modules({"tool.py": code, "vendored/__init__.py": "__version__ = '3'", **info})


@pytest.mark.usefixtures("_tool")
@pytest.mark.parametrize("deep", [False, True])
@pytest.mark.parametrize(
    "requirement",
    ["tool", "tool>=2", "tool[all]", "vendored", "vendored>3", "os", "no", "no; os_name == ''"],
)
def test_a_status_says_the_same_after_pickling(requirement, deep):
    status = depcheck.check(requirement, deep=deep)
    unread = round_trip(status)
    expected = described(status)
    for each in unread, round_trip(status), round_trip(unread), copy.deepcopy(status):
        assert (described(each), each.cause) == (expected, None)


@pytest.mark.usefixtures("_tool")
def test_a_shallow_copy_keeps_the_cause():
    status = depcheck.check("tool", deep=True)
    assert str(status.cause) == "no driver"
    assert copy.copy(status).cause is status.cause


def test_the_fix_of_a_pickled_status_still_knows_an_editable_install(env, tmp_path):
    project = write_files(tmp_path / "project", {"README": ""})
    origin = f'{{"url": "{project.as_uri()}", "dir_info": {{"editable": true}}}}'
    env.add("tool", files={}, info={"direct_url.json": origin})
    before, after = env.ask("""
        import pickle
        check("tool").fix, pickle.loads(pickle.dumps(check("tool"))).fix
    """)
    assert "--editable" in before
    assert after == before


@pytest.mark.usefixtures("_tool")
def test_an_error_keeps_its_message_name_and_status():
    with pytest.raises(depcheck.MissingDependencyError) as caught:
        _ = depcheck.lazy_import("tool", requirement="tool>=2").x
    error, loaded = caught.value, round_trip(caught.value)
    assert (str(loaded), loaded.name) == (str(error), error.name)
    assert described(loaded.status) == described(error.status)


@pytest.mark.parametrize("clone", [round_trip, copy.copy, copy.deepcopy])
def test_a_lazy_module_stays_lazy_and_keeps_its_requirement_and_origin(modules, clone):
    modules({"heavy/__init__.py": "__version__ = '1'"})
    heavy = clone(depcheck.lazy_import("heavy"))
    too_old = clone(depcheck.lazy_import("heavy", requirement="heavy>=2"))
    line = sys._getframe().f_lineno - 1
    assert "heavy" not in sys.modules
    with pytest.raises(ImportError, match=f"test_pickling.py:{line} needs heavy>=2"):
        _ = too_old.__version__
    assert heavy.__version__ == clone(heavy).__version__ == "1"


@pytest.mark.parametrize("clone", [round_trip, copy.copy, copy.deepcopy])
def test_a_swap_still_swaps(modules, clone):
    modules({"ops.py": "op, fast = 'op', 'fast'"})
    ops = depcheck.import_object("ops")
    with (swap := depcheck.swap_attributes("ops", {"op": "fast"})):
        cloned = clone(swap)
    with cloned:
        assert ops.op == "fast"
    assert ops.op == "op"


def test_a_decorated_function_that_is_pickled_by_value(modules):
    cloudpickle = pytest.importorskip("cloudpickle")
    modules({"ops.py": "op, fast = 'op', 'fast'"})

    @depcheck.requires("pytest")
    @depcheck.swap_attributes("ops", {"op": "fast"})
    def read():
        return depcheck.import_object("ops.op")

    assert not private_names_in(pickled := cloudpickle.dumps(read))
    assert pickle.loads(pickled)() == "fast"
