"""A copy of a loop device's image is what a power cut would leave of its file system."""

import contextlib
import shutil
import subprocess

import pytest
import torch

import ckptio


def run(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True)


@contextlib.contextmanager
def mounted(image):
    (folder := image.with_suffix(".mount")).mkdir(exist_ok=True)
    if (result := run("mount", "-o", "loop", image, folder)).returncode:
        pytest.skip(f"this machine forbids mounting: {result.stderr}")
    try:
        yield folder
    finally:
        run("umount", "--lazy", folder)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ext4", "xfs", "btrfs"])
def test_a_step_that_was_reported_durable_survives(kind, tmp_path):
    if not shutil.which(f"mkfs.{kind}"):
        pytest.skip(f"this machine can't make an image of {kind}")
    with (image := tmp_path / "disk.img").open("wb") as file:
        file.truncate(320 << 20)
    assert run(f"mkfs.{kind}", "-q", image).returncode == 0
    sizes = {1: 100, 2: 1_500_000, 3: 100}  # The large one takes direct I/O.
    with mounted(image) as disk, ckptio.CheckpointManager(disk / "a/run", keep_last=1) as manager:
        for step, size in sizes.items():
            manager.save(step, {"w": torch.full((size,), float(step))})
            manager.wait()
            assert run("cp", "--sparse=always", image, tmp_path / f"{step}.img").returncode == 0
    for step, size in sizes.items():
        with mounted(tmp_path / f"{step}.img") as after:
            state = {"w": torch.zeros(size)}
            assert ckptio.CheckpointManager(after / "a/run").restore(state) == step
            assert state["w"].unique().tolist() == [step]
