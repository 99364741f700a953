"""The simulated GPUs punish what a real one would, also when the fault is planted in ckptio."""

import signal

import pytest
import torch

from testkit.kill import Child
from testkit.simulated_cuda import counts

pytestmark = pytest.mark.simulated

SAVE_AND_COMPARE = """
import sys, ckptio, torch
from ckptio._base import memory
from ckptio._format.pickles import pickling
{fault}
tensor = torch.arange(100_000, device="cuda")
ckptio.save_async(tensor, sys.argv[1]).result()
sys.exit(0 if torch.load(sys.argv[1]).equal(tensor) else 3)
"""


@pytest.mark.parametrize(
    ("fault", "status"),
    [
        ("", 0),
        ("memory.synchronize = lambda devices: None", 3),
        ("pickling._CPU = torch.device('cuda:0')", -signal.SIGSEGV),
    ],
    ids=["no fault", "no sync after the snapshot", "a host read of device memory"],
)
def test_a_planted_fault_shows(fault, status, tmp_path):
    with Child("-c", SAVE_AND_COMPARE.format(fault=fault), tmp_path / "a.pt") as child:
        assert child.wait() == status, child.output


def test_a_copy_to_pinned_memory_lands_only_when_its_own_stream_is_waited_for():
    target = torch.zeros(4, pin_memory=True)
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        target.copy_(torch.ones(4, device="cuda"), non_blocking=True)
    before = counts().syncs
    torch.cuda.current_stream().synchronize()
    torch.cuda.synchronize(1)
    assert not target.any()
    stream.synchronize()
    assert target.all()
    assert counts().syncs == before + 3


def test_tensors_on_two_devices_do_not_mix():
    for other in "cpu", "cuda:1":
        with pytest.raises(RuntimeError, match="same device"):
            torch.ones(2, device="cuda:0") + torch.ones(2, device=other)


def test_each_device_draws_from_its_own_generator():
    torch.manual_seed(0)
    on_host = torch.get_rng_state()
    first, second, other = (torch.rand(4, device=f"cuda:{index}").tolist() for index in (0, 0, 1))
    assert first == other != second
    assert torch.equal(torch.get_rng_state(), on_host)
