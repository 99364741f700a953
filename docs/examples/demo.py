"""Kill a training run twice, and show that it ends with the same bits as one without Holdfast.

With --sweep, go on to do the same to a trial of a Ray Tune sweep.
"""

import re
import sys
import tempfile
from pathlib import Path

import torch

from testkit.compare import differences
from testkit.kill import Child, run_python

PLAIN = Path(__file__).with_name("digits.py")
TRAIN = Path(__file__).with_name("train_digits.py")


def train_with_two_kills(folder):
    with Child(TRAIN, folder) as run:
        run.kill_when(lambda: "epoch 3 done" in run.output and not run.is_writing_in(folder))
        tell(run.output, "SIGKILL during training")
    with Child(TRAIN, folder) as run:
        run.kill_when(lambda: "epoch 5 done" in run.output and run.is_writing_in(folder))
        tell(run.output, "SIGKILL during a save")
    tell(run_python(TRAIN, folder), "finished")


def tell(output, ending):
    # The workers of a killed run may print a traceback after its last line.
    lines = re.findall(r"(?m)^(?:starting|epoch|held-out) .*$", output)
    print(f"  {lines[0]} ... {lines[-1]}: {ending}")


def final_weights(folder):
    return torch.load(max(folder.glob("step-*.pt")))["model"]


def show_sweep(folder):
    """Run it in a process of its own, and show its lines without Ray's and Lightning's."""
    with Child(TRAIN.with_name("sweep_killed.py"), folder, timeout=900) as sweep:
        if sweep.wait() != 0:
            sys.exit(sweep.output)
        print(*re.findall(r"(?m)^(?:.* sweeps?\b.*[:.]|  lr .*)$", sweep.output), sep="\n")


def main(root, *, with_sweep):
    print("A run without Holdfast, with random augmentation in two DataLoader workers:")
    tell(run_python(PLAIN, root / "plain.pt"), "finished")
    print("The same run with ckptio, killed twice:")
    train_with_two_kills(root / "killed")
    if found := differences(final_weights(root / "killed"), torch.load(root / "plain.pt")):
        sys.exit("\n".join(["The final weights differ:", *found]))
    print("The final weights are equal, bit for bit.")
    if with_sweep:
        show_sweep(root / "sweeps")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), with_sweep="--sweep" in sys.argv)
