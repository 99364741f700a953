"""The rules that hold the packages apart, and the tools that release them."""

import ast
import os
import re
import shutil
import subprocess
import tarfile
import zipfile
from pathlib import Path

import pytest
from nox.project import load_toml
from packaging.requirements import Requirement

from testkit.kill import run_python
from testkit.manual import PAGES, PUBLISHED, ROOT

FRAMEWORKS = {"ignite", "lightning", "matplotlib", "monai", "poutyne", "pytorch_lightning", "ray"}
FRAMEWORKS |= {"accelerate", "transformers"}
# Only the modules whose names start so may import a framework. tunecb is all adapter.
ADAPTERS = {
    "ckptio": ("_integrations.", "lightning", "transformers"),
    "depcheck": (),
    "schedcb": (
        "_drivers._lightning_",
        "_lightning_",
        "_plot",
        "lightning",
        "_drivers._trainer",
        "transformers",
    ),
    "statecache": (),
}


def modules(name):
    """Map the dotted name of each module below the package, at any depth, to its file."""
    root = ROOT / "packages" / name / "src" / name
    return {".".join(p.relative_to(root).with_suffix("").parts): p for p in root.rglob("*.py")}


def imports(path):
    """Return the top-level names that a file imports anywhere, also through importlib."""
    names = []
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names.append(node.module or "")
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            names += [each.value for each in node.args if isinstance(each, ast.Constant)]
    return {name.partition(".")[0] for name in names}


def requirements(name):
    project = load_toml(ROOT / "packages" / name / "pyproject.toml")["project"]
    lists = project["dependencies"], *project.get("optional-dependencies", {}).values()
    return [Requirement(text) for texts in lists for text in texts]


def test_the_scan_reaches_sub_packages():
    assert "_format.zip.reader" in modules("ckptio")
    assert "lightning" in imports(modules("schedcb")["_drivers._lightning_compat"])


@pytest.mark.parametrize("name", PUBLISHED)
def test_no_package_imports_or_requires_a_sibling(name):
    siblings = {*PUBLISHED, "testkit"} - {name}
    imported = set().union(*map(imports, modules(name).values()))
    assert name in imported
    assert not imported & siblings
    assert not {each.name.removeprefix("holdfast-") for each in requirements(name)} & siblings


@pytest.mark.parametrize("name", sorted({*PUBLISHED} - {"tunecb"}))
@pytest.mark.slow
def test_only_adapters_import_a_framework(name):
    core = {key: path for key, path in modules(name).items() if not key.startswith(ADAPTERS[name])}
    assert {key: found for key, path in core.items() if (found := imports(path) & FRAMEWORKS)} == {}
    names = ", ".join(f"{name}.{key}" for key in core if not key.endswith("__"))
    loaded = set(run_python("-c", f"import sys, {names}; print(*sys.modules)").split())
    assert not loaded & FRAMEWORKS
    assert ("torch" in loaded) == (name != "depcheck")


@pytest.mark.parametrize("name", PUBLISHED)
def test_each_dependency_has_a_floor_for_the_matrix_to_try(name):
    floorless = [r for r in requirements(name) if ">=" not in {s.operator for s in r.specifier}]
    assert not floorless


def test_each_package_carries_the_licence():
    for package in ROOT.glob("packages/*/pyproject.toml"):
        assert package.with_name("LICENSE").read_bytes() == (ROOT / "LICENSE").read_bytes()


def test_tests_cuda_without_a_gpu_fails_before_it_installs_anything(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    shutil.copy(ROOT / "noxfile.py", tmp_path)
    with pytest.raises(RuntimeError, match="needs an NVIDIA GPU"):
        run_python("-S", tmp_path / "noxfile.py", "-s", "tests-cuda")
    assert not (tmp_path / ".nox").exists()


@pytest.fixture
def clone(repository, tmp_path, monkeypatch):
    subprocess.check_call(["git", "clone", "--quiet", repository, tmp_path / "clone"])
    monkeypatch.chdir(tmp_path / "clone")
    return tmp_path / "clone"


def edit(path, old, new):
    text = Path(path).read_text("utf-8")
    assert old in text
    Path(path).write_text(text.replace(old, new), "utf-8")


@pytest.mark.usefixtures("clone")
@pytest.mark.slow
def test_the_api_check_names_breaks_and_allows_the_rest():
    check, source = (ROOT / "tools/compare_api.py", "HEAD", "ckptio"), "packages/ckptio/src/ckptio"
    edit(f"{source}/__init__.py", '__version__ = "', '__version__ = "1')
    edit(
        f"{source}/_integrations/lightning/checkpoint_io.py",
        "background: bool = False",
        "background=False, new=1",
    )
    os.remove(f"{source}/_cli/diff.py")
    assert "No break since HEAD" in run_python(*check)

    edit(f"{source}/__init__.py", "    from ckptio._state.rng import RNGState\n", "")
    edit(f"{source}/_manager/manager.py", "keep_best", "keep_top")
    edit(f"{source}/_integrations/lightning/checkpoint_io.py", "def wait(", "def finish(")
    with pytest.raises(RuntimeError, match="These changes break") as failure:
        run_python(*check)
    for name in "RNGState", "keep_best", "CheckpointIO.wait":
        assert name in str(failure.value)
    with pytest.raises(RuntimeError, match="is no git revision"):
        run_python(check[0], "--no-such")


@pytest.mark.usefixtures("clone")
@pytest.mark.slow
def test_the_api_check_minds_only_the_bases_that_users_can_name():
    check = ROOT / "tools/compare_api.py", "HEAD", "depcheck", "schedcb"
    source = "packages/schedcb/src/schedcb"
    for path in "_schedule.py", "_drivers/_poutyne.py":
        edit(f"{source}/{path}", "PoutyneSchedule", "Renamed")
    assert "No break since HEAD" in run_python(*check)

    edit(f"{source}/_drivers/_lightning_callback.py", "(compat.CallbackBase):", ":")
    for path in Path("packages").glob("*/src/**/*.py"):
        text = path.read_text("utf-8").replace("Error(ModuleNotFoundError)", "Error(ImportError)")
        path.write_text(text.replace("(Schedule):", "(Schedule.__base__):"), "utf-8")
    with pytest.raises(RuntimeError, match="These changes break") as failure:
        run_python(*check)
    assert "Error` no longer derives from `ModuleNotFoundError`" in str(failure.value)
    assert "no longer derives from `schedcb.Schedule`" in str(failure.value)
    assert "ScheduleCallback` no longer derives from `*_BASES`" in str(failure.value)


@pytest.mark.usefixtures("clone")
def test_a_tag_builds_its_package_alone():
    from statecache import __version__ as version

    run_python(ROOT / "tools/build_release.py", f"statecache-v{version}", "--no-isolation")
    wheel, sdist = f"statecache-{version}-py3-none-any.whl", f"statecache-{version}.tar.gz"
    assert set(os.listdir("dist")) == {wheel, sdist, "notes.md"}
    assert "statecache/py.typed" in zipfile.ZipFile(f"dist/{wheel}").namelist()
    with tarfile.open(f"dist/{sdist}") as archive:
        assert f"statecache-{version}/LICENSE" in archive.getnames()


@pytest.mark.usefixtures("clone")
@pytest.mark.parametrize(
    ("tag", "match"),
    [
        ("v9", "A tag is PACKAGE-vVERSION"),
        ("testkit-v0", "A tag is PACKAGE-vVERSION"),
        ("statecache-v9", "does not set __version__ to '9'"),
        ("ckptio-v9", "has no section '## 9'"),
    ],
)
def test_a_tag_that_disagrees_with_the_package_builds_nothing(tag, match):
    edit("packages/ckptio/src/ckptio/__init__.py", '__version__ = "', '__version__ = "9"\nold = "')
    with pytest.raises(RuntimeError, match=match):
        run_python(ROOT / "tools/build_release.py", tag)
    assert not os.path.exists("dist")


@pytest.mark.slow
def test_the_chart_shows_the_figures_of_the_benchmarks_page(tmp_path):
    output = run_python(ROOT / "tools/draw_chart.py", tmp_path / "chart.svg")
    committed = (ROOT / "docs/images/benchmarks.svg").read_text("utf-8")
    assert output.splitlines()
    for line in output.splitlines():
        assert f">{line}<" in committed, "Run tools/draw_chart.py."


def test_each_nox_session_that_is_named_exists():
    paths = [ROOT / ".ci/run", *ROOT.glob(".github/workflows/*"), *PAGES]
    text = "\n".join(path.read_text("utf-8") for path in paths)
    named = set(re.findall(r"""nox(?:file\.py)? -s ["']?([a-z-]+)""", text))
    assert {"tests", "release"} <= named
    run_python(ROOT / "noxfile.py", "--list", "-s", *named)
    with pytest.raises(RuntimeError, match="not found: no-such"):
        run_python(ROOT / "noxfile.py", "--list", "-s", "no-such")
