"""The hard cases, each in an environment of its own."""

import importlib.metadata
import json
import os
import py_compile
import shutil
import sys
import zipfile

import pytest

import depcheck
from testkit.wheels import build_wheel, write_files

BOMB = "raise SystemExit('this code ran')"
MISSING = ("missing", None)


def test_import_and_distribution_names_both_work(env):
    env.add("PyYAML", "6.0.1", {"yaml/__init__.py": BOMB, "_yaml/__init__.py": ""})
    env.add("unrelated-name", "3.1", {"odd.py": BOMB})
    assert (
        env.facts("yaml", "PyYAML>=6", "pyyaml", "yaml (>=6, <7)", "_yaml>=6")
        == [(None, "6.0.1")] * 5
    )
    assert env.facts("odd>=3", "Unrelated_Name==3.1", "odd<3", "absent", "absent-too>1") == [
        (None, "3.1"),
        (None, "3.1"),
        ("wrong-version", "3.1"),
        MISSING,
        MISSING,
    ]


def test_an_import_name_wins_and_module_settles_it(env):
    env.add("shape", "1.0", {"shape_impl.py": ""})
    env.add("geometry", "5.0", {"shape/__init__.py": ""})
    assert env.facts("shape>=2") == [(None, "5.0")]
    assert env.facts("shape>=2", module="shape_impl") == [("wrong-version", "1.0")]
    assert env.facts("shape", module="nowhere") == [("missing", "1.0")]


def test_another_distribution_may_provide_the_module(env):
    env.add("opencv-python-headless", "4.9", {"cv2/__init__.py": BOMB})
    assert env.facts("cv2>=4", "opencv-python") == [(None, "4.9"), MISSING]
    assert env.facts("opencv-python>=4", module="cv2") == [(None, "4.9")]
    fix = env.ask("check('opencv-python>=5', module='cv2').fix")
    assert "opencv-python-headless>=5" in fix


@pytest.mark.parametrize("other", ["opencv-python-headless", "unrelated"])
@pytest.mark.parametrize("last", [0, 1])
def test_of_two_providers_the_one_whose_files_are_there_counts(env, other, last):
    providers = [("opencv-python", "3.4"), (other, "4.9")]
    for name, version in providers[1 - last], providers[last]:
        info = env.add(name, version, {"cv2/__init__.py": f"# {version}"})
    os.utime(info, (0, 0))  # Copying an environment loses the order of installs.
    assert env.facts("cv2") == [(None, providers[last][1])]


@pytest.mark.parametrize(("stale", "real"), [("1.0", "2.0"), ("2.0", "1.0")])
@pytest.mark.parametrize("lost", [None, "RECORD", "METADATA"])
def test_a_stale_second_dist_info_is_ignored(env, stale, real, lost):
    info = env.add("twice", stale, {"twice/__init__.py": "", "twice/core.py": f"# {stale}"})
    os.utime(
        env.add("twice", real, {"twice/__init__.py": "", "twice/core.py": f"# {real}"}), (0, 0)
    )
    if lost:
        (info / lost).unlink()
    shutil.copytree(info, env.site / "~wice-9.dist-info")
    assert env.facts(f"twice=={real}", "TWICE") == [(None, real)] * 2


def test_the_copy_that_comes_first_on_the_path_counts(env, tmp_path):
    env.add("layered", "1.0")
    shutil.unpack_archive(build_wheel(tmp_path, "layered", "2.0"), tmp_path / "first", "zip")
    env.variables["PYTHONPATH"] = str(tmp_path / "first")
    assert env.facts("layered", "Layered") == [(None, "2.0")] * 2


def test_namespace_packages(env):
    env.add("protobuf", "5.1", {"google/protobuf/__init__.py": BOMB})
    env.add("google-cloud-storage", "2.7", {"google/cloud/storage/__init__.py": BOMB})
    assert env.facts("google.protobuf>=5", "google.cloud.storage", "google-cloud-storage") == [
        (None, "5.1"),
        (None, "2.7"),
        (None, "2.7"),
    ]
    assert env.facts("google", "google.auth", "google.cloud.x") == [(None, None), MISSING, MISSING]
    assert env.ask("check('google.cloud.bigquery').fix").endswith(" google-cloud-bigquery")


def test_an_old_style_namespace_spans_folders(env, tmp_path):
    extend = "__path__ = __import__('pkgutil').extend_path(__path__, __name__)"
    env.add("space-a", "1.0", {"space/__init__.py": extend, "space/a.py": ""})
    env.add_folder(tmp_path / "more", {"space/__init__.py": extend, "space/b.py": ""})
    assert env.facts("space.a", "space.b", "space.c")[:2] == [(None, "1.0"), (None, None)]
    assert env.ask("is_available('space.c'), __import__('space.b').b.__name__") == (
        False,
        "space.b",
    )


def test_no_parent_runs_and_a_missing_one_is_no_error(env):
    files = {"top/__init__.py": BOMB, "top/mid/__init__.py": BOMB, "top/mid/bare/leaf.py": BOMB}
    env.add("top", "1.0", files)
    assert env.facts(
        "top.mid.bare.leaf>=1", "top.mid.no", "top.mid.bare.leaf.no", "no.such.one"
    ) == [
        (None, "1.0"),
        ("missing", "1.0"),
        ("missing", "1.0"),
        MISSING,
    ]


@pytest.mark.parametrize(
    ("place", "file"),
    [
        ("site", None),
        ("site", "__pycache__/core.cpython-311.pyc"),
        ("work", None),
        ("work", "run/debug.log"),
        ("work", "run/code/train.py"),
    ],
)
def test_a_folder_of_that_name_is_not_the_package(env, place, file):
    folder = getattr(env, place) / "wandb"
    folder.mkdir()
    write_files(folder, {file: ""} if file else {})
    assert (
        env.ask("before = facts('wandb'); import wandb; before, facts('wandb')") == (MISSING,) * 2
    )
    env.add("wandb", "0.19")
    assert env.facts("wandb") == [(None, "0.19")]


def test_the_users_own_file_is_not_the_package(env):
    write_files(env.work, {"yaml.py": BOMB, "datasets/__init__.py": BOMB})
    assert env.facts("yaml", "yaml.cyaml", "datasets") == [MISSING, MISSING, (None, None)]
    env.add("PyYAML", "6.0", {"yaml/__init__.py": ""})
    env.add("datasets", "3.0")
    reasons = [reason for reason, _ in env.facts("yaml", "yaml>=6", "PyYAML", "datasets")]
    assert reasons == ["broken"] * 4
    message, fix = env.ask("str(check('yaml')), check('yaml').fix")
    assert "yaml.py hides" in message
    assert fix is None


def test_the_users_own_file_is_known_beside_a_script_that_runs_from_elsewhere(env, tmp_path):
    script = "import depcheck; print(depcheck.check('yaml').reason)"
    write_files(tmp_path / "app", {"main.py": script, "yaml.py": ""})
    assert env.run(tmp_path / "app/main.py").stdout == "missing\n"


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("raise OSError('libcuda.so is gone')", "OSError: libcuda.so is gone"),
        ("import absent_part", "ModuleNotFoundError: No module named 'absent_part'"),
        ("def", "SyntaxError"),
        ("raise SystemExit(3)", "SystemExit: 3"),
    ],
)
def test_deep_reports_a_broken_install_with_its_cause(env, code, cause):
    env.add("Sick-Dist", "1.0", {"sick/__init__.py": code, "sick/sub.py": ""})
    shallow, deep, message, kind = env.ask("""
        status = check("sick", deep=True)
        deep = [facts(name, deep=True) for name in ("sick", "sick.sub", "sick-dist")]
        facts("sick"), deep, str(status), type(status.cause).__name__
    """)
    assert (shallow, deep) == ((None, "1.0"), [("broken", "1.0")] * 3)
    assert cause in message
    assert cause.startswith(kind)


def test_deep_advises_the_declared_dependency_that_is_missing(env):
    env.add("app", "1.0", {"app.py": "import odd"}, requires=["odd-provider>=2"])
    assert "odd-provider>=2" in env.ask("check('app', deep=True).fix")


def test_deep_imports_nothing_of_a_wrong_version_and_sees_what_only_running_shows(env, tmp_path):
    env.add("old", "1.0", {"old.py": BOMB})
    env.add("six", "1.0", {"six.py": "import sys; sys.modules['six.moves'] = type(sys)('moves')"})
    env.add_folder(tmp_path / "vendor", {"computed.py": "__version__ = '.'.join('25')"})
    assert [reason for reason, _ in env.facts("old>=2", "six.moves", "computed>=2", deep=True)] == [
        "wrong-version",
        None,
        None,
    ]


@pytest.mark.parametrize(
    ("version", "holding", "failing"),
    [
        ("2.13.0+cpu", ["==2.13.0", ">=2.13", "<=2.13.0", "~=2.6"], ["==2.13.0+cu128", ">2.13.0"]),
        ("2.14.0.dev20260101+cu128", [">=2.6", ">=2.14.0.dev0", "==2.14.*"], [">=2.14", "<2.13"]),
        ("2.10.0rc1", [">=2.9", ">=2.10.0rc1"], ["<2.9", "==2.10.0"]),
        ("1!0.1.post2", [">=99"], ["<99"]),
        ("nightly_build", [""], [">=1"]),
    ],
)
def test_versions_follow_pep_440_and_a_nightly_counts(env, version, holding, failing):
    env.add("torch", version, {"torch/__init__.py": "__version__ = '0.0'"})
    assert env.facts(*(f"torch{each}" for each in holding + failing)) == [
        *[(None, version)] * len(holding),
        *[("wrong-version", version)] * len(failing),
    ]


def test_extras_nested_extras_and_their_markers(env):
    requires = [
        "base-only",
        "frames>=2; extra == 'tune'",
        "never; extra == 'tune' and python_version < '3'",
        "server[fast_io]; extra == 'Serve.It'",
        "ray[tune,serve-it,all]; extra == 'all'",
        "frames (>=1.0.*); extra == 'old'",
    ]
    env.add("ray", "2.43", requires=requires, extras=["tune", "Serve.It", "all", "old", "empty"])
    env.add("server", requires=["loop; extra == 'fast-io'"], extras=["fast-io"])
    env.add("not-loop", files={"loop.py": ""})  # A requirement in metadata is a distribution.

    def reasons():
        names = ["tune", "serve_it", "all", "old", "empty", "tun"]
        return [reason for reason, _ in env.facts(*(f"ray[{name}]>=2" for name in names))]

    assert reasons() == [*["missing"] * 4, None, "wrong-version"]
    old = env.add("frames", "1.5")
    assert reasons() == ["wrong-version", "missing", "wrong-version", None, None, "wrong-version"]
    shutil.rmtree(old)
    env.add("frames", "2.0")
    env.add("loop", files={"looping.py": ""})
    assert reasons() == [*[None] * 5, "wrong-version"]
    listed = env.ask("[each.requirement for each in check('ray[tune]').requirements]")
    assert listed == ["frames>=2"]


def test_a_requirement_whose_marker_is_false_holds():
    status = depcheck.check("no-such-package>=1; python_version < '3'")
    assert (bool(status), status.version, status.fix) == (True, None, None)
    assert "not needed" in str(status)
    assert not depcheck.check("no-such-package; python_version >= '3'")


FINDER = """
import importlib.machinery, sys
class Finder:
    def find_spec(name, path=None, target=None):
        if name == "inner":
            return importlib.machinery.PathFinder.find_spec(name, [{source!r}])
sys.meta_path.append(Finder)
"""


@pytest.mark.parametrize("style", ["path", "finder", "develop"])
def test_editable_installs(env, tmp_path, style):
    project = tmp_path / "my project"
    source = write_files(project / "src", {"inner/__init__.py": BOMB, "inner/sub.py": ""})
    origin = json.dumps({"url": project.as_uri(), "dir_info": {"editable": True}})
    if style == "path":
        env.add("outer", "0.3", {"_outer.pth": str(source)}, info={"direct_url.json": origin})
    elif style == "finder":
        files = {"_edit.pth": "import _finder", "_finder.py": FINDER.format(source=str(source))}
        env.add("outer", "0.3", files, info={"direct_url.json": origin, "top_level.txt": "inner"})
    else:
        info = {"PKG-INFO": "Name: outer\nVersion: 0.3", "top_level.txt": "inner"}
        env.add_folder(source, {f"outer.egg-info/{name}": text for name, text in info.items()})
    assert env.facts("inner>=0.3", "inner.sub", "outer==0.3") == [(None, "0.3")] * 3
    shutil.rmtree(source / "inner")
    assert env.facts("outer", "inner") == [("broken", "0.3"), MISSING]
    assert ("--editable" in env.ask("check('outer').fix")) == (style != "develop")


def test_none_in_sys_modules_switches_a_package_off(env):
    env.add("PyYAML", "6.0", {"yaml/__init__.py": "", "yaml/sub.py": ""})
    assert env.ask("""
        def reasons():
            return [check(name).reason for name in ("yaml", "yaml.sub", "PyYAML>=6")]
        before = reasons()
        sys.modules["yaml"] = None
        during = reasons(), check("yaml").fix
        del sys.modules["yaml"]
        before, during, reasons()
    """) == ([None] * 3, (["missing"] * 3, None), [None] * 3)


def test_a_module_without_a_spec_is_available(monkeypatch):
    made = type(sys)("made_by_hand")
    made.__version__ = "1.2"
    monkeypatch.setitem(sys.modules, "made_by_hand", made)
    monkeypatch.setitem(sys.modules, "no_module_at_all", 42)
    assert made.__spec__ is None
    assert depcheck.check("made_by_hand>=1").version == "1.2"
    assert depcheck.is_available("no_module_at_all")
    assert not depcheck.is_available("made_by_hand.sub")


def test_a_module_that_loads_on_first_access_is_not_woken(env):
    env.add("sleepy", "1.0", {"sleepy.py": BOMB})
    assert env.ask("""
        import importlib.util
        spec = importlib.util.find_spec("sleepy")
        spec.loader = importlib.util.LazyLoader(spec.loader)
        sys.modules["sleepy"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sleepy"])
        facts("sleepy>=1")
    """) == (None, "1.0")


def test_metadata_whose_files_are_gone_is_broken(env):
    env.add("PyYAML", "6.0", {"yaml/__init__.py": ""})
    env.add("gutted", "6.0", {"gutted/__init__.py": "", "gutted/rest.py": ""})
    env.add("hollow", "6.0", {})
    (env.add("ghost", "6.0", {}) / "RECORD").unlink()
    shutil.rmtree(env.site / "yaml")
    (env.site / "gutted/__init__.py").unlink()
    names = "yaml", "PyYAML>=6", "gutted", "hollow", "ghost", "yaml>=7"
    assert env.facts(*names) == [("broken", "6.0")] * 6


def test_a_distribution_needs_no_module_and_no_list_of_files(env):
    env.add("meta-package", "1.0", {}, requires=["program"])
    env.add("program", "1.0", {"lib/libprogram.so": ""})
    (env.add("python-unlisted", "1.0", {"unlisted.py": ""}) / "RECORD").unlink()
    write_files(env.site, {"aged.py": "", "aged-1.0-py3.egg-info": "Name: aged\nVersion: 1.0"})
    names = "meta-package", "program", "unlisted>=1", "python-unlisted", "aged>=1"
    assert env.facts(*names, deep=True) == [(None, "1.0")] * 5


def test_a_package_that_was_stripped_to_bytecode_keeps_its_version(env):
    env.add("slim")
    source = env.site / "slim/__init__.py"
    py_compile.compile(source, source.with_suffix(".pyc"))
    source.unlink()
    assert env.facts("slim>=1") == [(None, "1.0")]


def test_an_eggs_extras(env):
    info = {"PKG-INFO": "Name: egg\nVersion: 1", "requires.txt": '[a]\nno\n[b:os_name=="x"]\nno'}
    write_files(env.site, {"egg.py": "", **{f"egg.egg-info/{k}": v for k, v in info.items()}})
    assert env.facts("egg[a]", "egg[b]") == [("missing", "1"), (None, "1")]


def test_vendored_modules_have_their_own_version_or_none(env, tmp_path):
    files = {
        "plain.py": BOMB,
        "stated/__init__.py": f"from ._about import VERSION as __version__\n{BOMB}",
        "stated/_about.py": "VERSION: str = '1.4'",
    }
    env.add_folder(tmp_path / "vendor", files)
    write_files(env.work, {"bottle.py": "__version__ = '0.13'"})
    inner = {"host/__init__.py": BOMB, "host/_vendor/guest.py": "__version__ = '2.2'"}
    env.add("host", "9.0", inner)
    assert env.facts("plain", "plain>=1", "stated>=1", "bottle", "host._vendor.guest>=3") == [
        (None, None),
        ("wrong-version", None),
        (None, "1.4"),
        (None, "0.13"),
        ("wrong-version", "2.2"),
    ]


def test_built_in_and_standard_modules(env):
    env.add("dataclasses", "0.6", {"dataclasses.py": BOMB})  # A backport, which never loads.
    assert env.facts("sys", "os.path", "xml.etree.ElementTree", "dataclasses") == [(None, None)] * 4
    foreign = "fcntl" if os.name == "nt" else "winreg"
    assert env.ask(f"check('{foreign}').reason, check('{foreign}').fix") == ("missing", None)


def test_zipped_modules(env, tmp_path):
    files = {"zipped/__init__.py": BOMB}
    wheel = build_wheel(tmp_path, "in-a-zip", "2.0", files)
    with zipfile.ZipFile(tmp_path / "bare.zip", "w") as archive:
        for name in "lib/space/", "lib/space/inner/", "lib/space/inner/leaf.py":
            archive.writestr(name, "")
        archive.writestr("lib/bare.py", "__version__ = '3.0'")
    env.variables["PYTHONPATH"] = os.pathsep.join([str(wheel), str(tmp_path / "bare.zip/lib")])
    assert env.facts("zipped>=2", "in-a-zip", "bare>=3", "zipped.no", "space.inner.leaf") == [
        (None, "2.0"),
        (None, "2.0"),
        (None, "3.0"),
        ("missing", "2.0"),
        (None, None),
    ]


def test_another_process_installs_upgrades_and_removes(env):
    env.offer("moving", "1.0")
    env.offer("moving", "2.0")
    assert env.ask("""
        import subprocess
        def after(*words):
            subprocess.run([sys.executable, "-m", "pip", *words], check=True)
            return facts("moving"), facts("moving>=2")[0]
        seen = [facts("moving"), after("install", "moving==1.0")]
        import moving
        [*seen, after("install", "moving==2.0"), after("uninstall", "--yes", "moving")]
    """) == [
        MISSING,
        ((None, "1.0"), "wrong-version"),
        ((None, "2.0"), None),
        (MISSING, "missing"),
    ]


def test_changes_that_leave_a_folders_time_alone_are_seen(env):
    assert env.ask("""
        sys.path.append(folder := os.path.abspath("later"))
        seen = [is_available("late"), is_available("later")]
        os.mkdir(folder)
        for name in "late", "later":
            open(f"later/{name}.py", "w").close()
            os.utime(folder, (0, 0))
            seen.append(is_available(name))
        os.remove("later/later.py")
        os.utime(folder, (0, 0))
        seen += is_available("later"), is_available("late")
        sys.path.remove(folder)
        [*seen, is_available("late")]
    """) == [False, False, True, True, False, True, False]


@pytest.mark.skipif(os.name == "nt", reason="Windows does not delete a working folder")
def test_a_deleted_working_folder_is_no_error(env):
    env.add("lone", files={"lone.py": ""})
    assert env.ask("os.rmdir(os.getcwd()); facts('lone>=1'), facts('no')") == (
        (None, "1.0"),
        MISSING,
    )


def test_a_failure_is_remembered_only_until_something_changes(env):
    env.add("old", "1.0")
    write_files(env.work, {"plugins/notes.txt": ""})
    names = ["absent", "old>=2", "plugins.late", "faked"]
    assert env.ask(f"""
        import time
        time.sleep(2.1)  # Until then, a folder's stamp may miss a second change.
        def seen():
            return [(is_available(name), check(name) is check(name)) for name in {names}]
        before = seen()
        open("plugins/late.py", "w").close()
        sys.modules["faked"] = type(sys)("faked")
        between = [holds for holds, _ in seen()]
        open({str(env.site / "absent.py")!r}, "w").close()
        before, between, is_available("absent")
    """) == ([(False, True)] * 4, [False, False, True, True], True)


def test_what_a_library_does_as_it_starts_reads_no_metadata_and_imports_nothing_slow(env):
    env.add("PyYAML", "6.0", {"yaml/__init__.py": ""})
    env.add("lone", files={"lone.py": ""})
    plain, versioned, opened = env.evaluate("""
        import sys
        before, opened = set(sys.modules), []
        sys.addaudithook(lambda event, args: event == "open" and opened.append(str(args[0])))
        import depcheck
        assert depcheck.is_available("yaml") and depcheck.is_available("lone")
        depcheck.lazy_import("yaml", requirement="PyYAML>=6")
        depcheck.requires("PyYAML>=6,<7")(lambda: None)
        plain, read = set(sys.modules) - before, list(opened)
        assert depcheck.check("yaml>=6")
        plain, set(sys.modules) - before, read
    """)
    assert not plain & {"packaging", "importlib.metadata", "inspect", "re", "typing", "yaml"}
    assert not versioned & {"packaging.requirements", "yaml"}
    assert not [path for path in opened if ".dist-info" in path]


def test_this_environment_reads_as_importlib_reads_it():
    names = [each.metadata["Name"] for each in importlib.metadata.distributions()]
    assert "pytest" in names
    for name in {name for name in names if names.count(name) == 1}:
        # With a hyphen, a name can't be taken for another distribution's module.
        if "-" in name or name in ("torch", "pytest", "packaging", "PyYAML"):
            assert depcheck.check(name).version == importlib.metadata.version(name), name


@pytest.mark.parametrize(
    "text",
    ["", " ", ">=1", "a b", "a>=", "a=1", "a[", "a;", "a; x", "-r", "./a", "a/b", "a\nb", "a,"],
)
def test_a_malformed_requirement_raises(text):
    with pytest.raises(ValueError, match="is not a requirement"):
        depcheck.check(text)


def test_other_bad_arguments_raise():
    with pytest.raises(ValueError, match="not an import name"):
        depcheck.check("a", module="a-b")
    with pytest.raises(TypeError, match="is a string"):
        depcheck.check(["a"])


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: f"\n{text}".replace("description", "déscription").encode("latin-1"),
        lambda text: text.replace("odd/", "odd\\").replace("Version:", "version: ").encode(),
        lambda text: text.replace("odd/__init__.py", '"./odd/__init__.py"').encode(),
        lambda text: text.replace(",0\n", ",0,\n").encode(),
    ],
    ids=["crlf", "cr", "bom", "utf-16", "latin-1", "backslash", "quoted", "fourth-column"],
)
def test_metadata_is_read_however_it_was_saved(env, rewrite):
    info = env.add("other", "1.5", {"odd/__init__.py": ""}, requires=["no; extra == 'x'"])
    for file in info.rename(info.with_name("other.dist-info")).iterdir():
        file.write_bytes(rewrite(file.read_text()))
    assert env.facts("odd>=1", "other", "odd[x]") == [(None, "1.5")] * 2 + [("missing", "1.5")]


def test_a_file_that_is_gone_does_not_pass_for_an_empty_one(env):
    env.add("twice", "1.0", {"twice/__init__.py": "", "twice/dropped.py": ""})
    (env.site / "twice/dropped.py").unlink()
    os.utime(env.add("twice", "2.0", {"twice/__init__.py": ""}), (0, 0))
    assert env.facts("twice") == [(None, "2.0")]


def test_a_shared_namespace_has_the_version_of_the_distribution_of_its_name(env):
    env.add("optimum", "2.5", {"optimum/core.py": ""})
    env.add("optimum-onnx", "0.1", {"optimum/onnx.py": ""})
    assert env.facts("optimum>=1.0", "optimum.onnx<1") == [(None, "2.5"), (None, "0.1")]
