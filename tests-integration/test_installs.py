"""Each package works when it is installed alone, from a wheel, an sdist or a git URL.

No test reaches an index. A new environment gets links to those installed distributions that the
built package's metadata asks for, and pip then checks that they are enough.
"""

import functools
import importlib.metadata
import os
import subprocess
import sys
import venv
import zipfile

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from testkit.manual import PUBLISHED, ROOT, blocks_in

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("installs")]

WATCHED = {"lightning", "matplotlib", "monai", "poutyne", "ray", "torch", "transformers"}
NEEDED = {
    "ckptio": {"torch"},
    "depcheck": set(),
    "schedcb": {"torch"},
    "statecache": {"torch"},
    "tunecb": {"lightning", "ray", "torch"},
}
WITHOUT_EXTRA = {
    "ckptio": {"import ckptio.lightning": "`lightning` extra"},
    "schedcb": {
        "import schedcb.lightning": "`lightning` extra",
        "import schedcb; schedcb.plot(schedcb.StepLR(1), initial=1, epochs=2)": "`plot` extra",
    },
}


def run(*command, cwd=None, fails=False, **settings):
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("PIP_", "PYTHON"))}
    environment = kept | {"PIP_CONFIG_FILE": os.devnull} | settings
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert bool(done.returncode) == fails, done.stdout + done.stderr
    return done.stdout + done.stderr


def all_needed(texts, extras=(), found=None):
    """Return the names and extras of all that these requirements lead to."""
    found = set() if found is None else found
    for each in map(Requirement, texts or ()):
        applies = not each.marker or any(each.marker.evaluate({"extra": e}) for e in ("", *extras))
        if applies and (key := (canonicalize_name(each.name), frozenset(each.extras))) not in found:
            found.add(key)
            all_needed(importlib.metadata.requires(each.name), each.extras, found)
    return found


@functools.cache
def top_level_paths(name):
    distribution = importlib.metadata.distribution(name)
    tops = {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}
    return [distribution.locate_file(top) for top in tops]


def link(requirements, folder):
    names = {name for name, _ in all_needed(requirements)}
    for path in {path for name in names for path in top_level_paths(name)}:
        (folder / path.name).symlink_to(path)
    return names


@pytest.fixture(scope="module")
def backend(tmp_path_factory):
    link(["hatchling"], folder := tmp_path_factory.mktemp("backend"))
    return folder


@pytest.fixture(scope="module")
def built(request, repository, tmp_path_factory):
    """A package's name, and a folder with its wheel and its sdist."""
    folder, source = tmp_path_factory.mktemp("dist"), repository / "packages" / request.param
    run(sys.executable, "-m", "hatchling", "build", "--directory", folder, cwd=source)
    return request.param, folder


# pip builds a wheel from an sdist, and the other two routes are the same for every package.
@pytest.mark.parametrize(
    ("built", "route"),
    [*((name, "sdist") for name in PUBLISHED), ("depcheck", "wheel"), ("depcheck", "git")],
    indirect=["built"],
)
def test_a_package_alone_runs_its_first_example(route, built, backend, repository, tmp_path):
    name, dist = built
    (wheel,), (sdist,) = dist.glob("*.whl"), dist.glob("*.tar.gz")
    (info,) = (path for path in zipfile.Path(wheel).iterdir() if path.name.endswith("-info"))
    metadata = importlib.metadata.PathDistribution(info)
    url = f"git+file://localhost{repository}#subdirectory=packages/{name}"
    source = {"wheel": wheel, "sdist": sdist, "git": f"{metadata.name} @ {url}"}[route]

    venv.create(tmp_path / "env", symlinks=True)
    python, (site,) = tmp_path / "env/bin/python", tmp_path.glob("env/lib/*/site-packages")
    pulled = link(metadata.requires, site)
    assert {each.removeprefix("holdfast-") for each in pulled} & {*WATCHED, *PUBLISHED} == NEEDED[
        name
    ]
    pip = sys.executable, "-m", "pip", "--python", python, "install", "--no-index"
    run(*pip, "--no-build-isolation", "--no-cache-dir", source, PYTHONPATH=str(backend))

    example = blocks_in("python", ROOT / "packages" / name / "README.md")[0]
    (tmp_path / "example.py").write_text(f"{example}\nimport {name}\nprint({name}.__file__)")
    assert str(site / name) in run(python, "example.py", cwd=tmp_path)
    assert (site / name / "py.typed").exists()
    for script in metadata.entry_points.select(group="console_scripts"):
        assert f"usage: {name}" in run(python.with_name(script.name), "--help")
    for code, extra in WITHOUT_EXTRA.get(name, {}).items():
        assert extra in run(python, "-c", code, cwd=tmp_path, fails=True).splitlines()[-1]
