"""The demo and the example programs do what the manual says."""

import re
import runpy
import shutil

import pytest

from testkit.kill import run_python
from testkit.manual import ROOT

pytest.importorskip("sklearn")
pytestmark = pytest.mark.slow


def test_the_demo_survives_its_kills():
    output = run_python(ROOT / "docs/examples/demo.py", fresh=True)
    assert output.count("SIGKILL") == 2
    starts = re.findall(r"starting at batch (\d+) of epoch", output)
    assert [batch != "1" for batch in starts] == [False, True, True]
    assert "equal, bit for bit" in output


def test_the_demo_fails_when_the_optimizer_is_not_restored(tmp_path):
    shutil.copytree(ROOT / "docs/examples", tmp_path, dirs_exist_ok=True)
    script = tmp_path / "train_digits.py"
    script.write_text(script.read_text().replace(', "optimizer": optimizer', ""))
    main = runpy.run_path(str(tmp_path / "demo.py"))["main"]
    with pytest.raises(SystemExit, match="The final weights differ"):
        main(tmp_path, with_sweep=False)


@pytest.mark.parametrize(
    ("script", "sign"), [("range_test.py", "unchanged: True"), ("loss_spike.py", "step 225: loss")]
)
def test_a_rollback_example_ends_with_a_good_model(script, sign):
    output = run_python(ROOT / "docs/examples" / script)
    assert sign in output
    assert float(re.search(r"accuracy ([\d.]+)%", output)[1]) > 85
