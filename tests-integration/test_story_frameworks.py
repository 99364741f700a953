"""The examples for the Trainer, accelerate and Fabric end the same after a SIGKILL."""

import pytest

pytest.importorskip("accelerate")

import ckptio
from testkit.compare import assert_identical
from testkit.kill import Child, run_python
from testkit.manual import ROOT


@pytest.mark.parametrize(
    ("name", "saved", "result"),
    [
        ("finetune_trainer", "checkpoint-*", "final/model.safetensors"),
        ("loop_accelerate", "step-*", "step-000100.pt"),
        ("loop_fabric", "step-*", "step-000200.pt"),
    ],
)
@pytest.mark.slow
def test_a_killed_example_ends_with_the_same_weights(name, saved, result, tmp_path):
    script, killed, straight = ROOT / f"docs/examples/{name}.py", tmp_path / "a", tmp_path / "b"
    with Child(script, straight) as reference:
        with Child(script, killed) as child:
            child.kill_when(lambda: any(killed.glob(saved)))
        assert not (killed / result).exists()
        assert "bit-identical" not in run_python(script, killed)
        assert reference.wait() == 0
    first, second = (ckptio.load(folder / result) for folder in (killed, straight))
    assert_identical(first.get("model", first), second.get("model", second))
