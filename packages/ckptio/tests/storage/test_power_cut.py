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
@pytest.mark.parametrize("size", [100, 1_500_000], ids=["cached", "direct"])
def test_a_step_that_was_reported_durable_survives(size, tmp_path):
    image, cut = tmp_path / "disk.img", tmp_path / "cut.img"
    with image.open("wb") as file:
        file.truncate(64 << 20)
    if not shutil.which("mkfs.ext4"):
        pytest.skip("this machine can't make an ext4 image")
    assert run("mkfs.ext4", "-q", image).returncode == 0
    with mounted(image) as disk, ckptio.CheckpointManager(disk / "a/run", keep_last=1) as manager:
        for step in 1, 2, 3:
            manager.save(step, {"w": torch.full((size,), float(step))})
            manager.wait()
            shutil.copyfile(image, cut)
            with mounted(cut) as after:
                state = {"w": torch.zeros(size)}
                assert ckptio.CheckpointManager(after / "a/run").restore(state) == step
                assert state["w"].unique().tolist() == [step]
