"""What only a GPU shows."""

import pytest
import torch

import ckptio
from testkit.compare import assert_identical

pytestmark = pytest.mark.cuda


def test_a_save_waits_for_work_on_another_stream(path):
    tensor = torch.zeros(1000, device="cuda")
    ckptio.save(tensor, path)  # The first pinned allocation would synchronize by itself.
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(500_000_000)
        tensor.fill_(1)
    ckptio.save(tensor, path)
    assert torch.load(path).sum() == 1000


def test_saving_and_loading_take_no_spare_gpu_memory(path):
    tensor = torch.randn(1 << 25, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ckptio.save(tensor, path)
    assert torch.cuda.max_memory_allocated() == before
    loaded = ckptio.load(path)
    assert torch.cuda.max_memory_allocated() <= before + tensor.nbytes + (2 << 20)
    assert_identical(loaded, tensor)


@pytest.mark.parametrize(
    "map_location",
    [None, "cpu", "cuda", "cuda:0", {"cpu": "cuda:0"}, lambda storage, location: storage.cuda()],
)
def test_map_location_places_tensors_as_torch_does(map_location, path):
    ckptio.save([torch.randn(5), torch.randn(5, device="cuda"), torch.ones(0).cuda()], path)
    assert_identical(ckptio.load(path, map_location), torch.load(path, map_location))
