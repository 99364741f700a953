"""The objects that a release pickled still open and work. To add this release's: run this file."""

import pickle
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest
import torch

import depcheck
from testkit.stored import new_folder, releases
from testkit.wheels import build_wheel

pytestmark = releases("depcheck")

# Each requirement with its reason, its version, and the end of its fix.
STATUSES = {
    "demo-tool>=1": (None, "1.5", None),
    "demo-tool>=2": ("wrong-version", "1.5", "demo-tool>=2"),
    "demo-tool[plots]": ("missing", "1.5", "demo-tool[plots]"),
    "demo_faulty": ("broken", "2.0", "demo-faulty==2.0"),
    "demo-absent": ("missing", None, "demo-absent"),
    "demo-absent; python_version < '3'": (None, None, None),
}


def load(stored, name):
    return pickle.loads((stored / f"{name}.pickle").read_bytes())


def test_statuses(stored):
    released = load(stored, "statuses")
    for statuses in released, pickle.loads(pickle.dumps(released)):
        assert [each.requirement for each in statuses] == [*STATUSES]
        for status, (reason, version, fix) in zip(statuses, STATUSES.values(), strict=True):
            assert type(status) is depcheck.Status
            assert (bool(status), status.reason, status.version) == (not reason, reason, version)
            assert status.fix.rstrip("'\"").endswith(fix) if fix else status.fix is None
        assert [(each.requirement, each.reason) for each in statuses[2].requirements] == [
            ("demo-absent>=3", "missing")
        ]
        assert str(statuses[0]) == "demo-tool>=1 is available (1.5)."
        assert "OSError: no driver" in str(statuses[3])
        assert "not needed" in str(statuses[5])


def test_an_error(stored):
    error = load(stored, "error")
    assert type(error) is depcheck.MissingDependencyError
    assert str(error).startswith("Plotting needs demo-tool>=2, but demo-tool 1.5 is installed.")
    assert (error.status.reason, error.status.version) == ("wrong-version", "1.5")


def test_lazy_modules(stored):
    present, too_old = load(stored, "lazy")
    assert present.loads("[1]") == [1]
    with pytest.raises(depcheck.MissingDependencyError, match=r"train\.py:1 needs pytest<1"):
        _ = too_old.fixture


def test_a_swap(stored):
    import statistics

    with load(stored, "swap"):
        assert statistics.mean is statistics.fmean
    assert statistics.mean is not statistics.fmean


def test_public_functions_and_classes(stored):
    exported = load(stored, "exported")
    assert len(exported) >= 11
    assert exported == {name: getattr(depcheck, name) for name in exported}


def test_a_checkpoint_with_a_status_and_a_lazy_module(stored):
    settings = torch.load(stored / "checkpoint.pt", weights_only=False)["hyper_parameters"]
    assert (settings["status"].version, settings["backend"].loads("[1]")) == ("1.5", [1])


def test_weights_only_opens_a_status_under_its_old_and_its_new_name(stored, tmp_path):
    # The second entry is the changelog's upgrade step.
    allowed = [depcheck.Status, (depcheck.Status, "depcheck._status.Status")]
    with torch.serialization.safe_globals(allowed):
        assert "not needed" in str(torch.load(stored / "not-needed.pt", weights_only=True))
    torch.save(statuses := load(stored, "statuses"), tmp_path / "again.pt")
    with torch.serialization.safe_globals([depcheck.Status]):
        again = torch.load(tmp_path / "again.pt", weights_only=True)
    assert [*map(str, again)] == [*map(str, statuses)]


def objects_to_store(site):
    extra = {"requires": ["demo-absent>=3; extra == 'plots'"], "extras": ["plots"]}
    faulty = {"demo_faulty.py": "raise OSError('no driver')"}
    for wheel in (
        build_wheel(site, "demo-tool", "1.5", **extra),
        build_wheel(site, "demo-faulty", "2.0", faulty),
    ):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
    sys.path.insert(0, str(site))
    sys.executable = "python"  # An error's message names the interpreter.
    statuses = [depcheck.check(each, deep=each == "demo_faulty") for each in STATUSES]
    assert [each.version for each in statuses] == [each[1] for each in STATUSES.values()]
    with pytest.raises(depcheck.MissingDependencyError) as caught:
        depcheck.require("demo-tool>=2", feature="Plotting")
    # A lazy module records the file that created it.
    lazy = "[lazy_import('json'), lazy_import('pytest', requirement='pytest<1')]"
    return {
        "statuses": statuses,
        "error": caught.value,
        "lazy": eval(compile(lazy, "train.py", "eval"), {"lazy_import": depcheck.lazy_import}),
        "swap": depcheck.swap_attributes("statistics", {"mean": "fmean"}),
        "exported": {name: getattr(depcheck, name) for name in depcheck.__all__},
    }


if __name__ == "__main__":
    folder = new_folder(depcheck)
    with tempfile.TemporaryDirectory() as site:
        # A status records where its package was. The same length keeps the pickle valid.
        here, nowhere = site.encode(), b"/nowhere".ljust(len(site.encode()), b"-")
        for name, value in objects_to_store(Path(site)).items():
            (folder / f"{name}.pickle").write_bytes(pickle.dumps(value).replace(here, nowhere))
    settings = {"status": load(folder, "statuses")[0], "backend": load(folder, "lazy")[0]}
    torch.save({"hyper_parameters": settings}, folder / "checkpoint.pt")
    torch.save(load(folder, "statuses")[-1], folder / "not-needed.pt")
