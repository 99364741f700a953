"""The manual's scripts, run in this process because importing the frameworks takes seconds."""

import inspect
import re
import runpy
import sys
from pathlib import Path

import pytest

import schedcb

DOCS = Path(__file__).parents[3] / "docs"
pytestmark = pytest.mark.skipif(not DOCS.is_dir(), reason="the manual is in the repository only")


@pytest.mark.parametrize("driver", ["loop", "poutyne", "lightning"])
def test_a_drivers_example_resumes_to_the_same_weights(driver, capsys, tmp_path, monkeypatch):
    if driver == "poutyne":
        pytest.importorskip("poutyne")
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(DOCS / "examples" / f"schedule_{driver}.py"))
    assert "resumed run is identical: True" in capsys.readouterr().out


def test_the_picture_shows_each_schedule(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "new.svg")])
    runpy.run_path(str(DOCS / "examples" / "schedule_gallery.py"))
    classes = {name for name in schedcb.__all__ if inspect.isclass(getattr(schedcb, name))}
    for picture in tmp_path / "new.svg", DOCS / "images" / "schedules.svg":
        titles = re.findall(r">(\w+)\(", picture.read_text(encoding="utf-8"))
        assert set(titles) == classes - {"Schedule"}
