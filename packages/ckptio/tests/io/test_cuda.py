"""What only a GPU shows."""

import pytest
import torch

import ckptio
import ckptio.distributed
from ckptio._format.pickles.pickling import capture
from ckptio._io.snapshot import BufferPool
from testkit.bench import extra_gpu_memory
from testkit.compare import assert_identical

pytestmark = pytest.mark.cuda


@pytest.mark.real_gpu("kernels that take time")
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
    assert extra_gpu_memory(lambda: ckptio.save(tensor, path)) == 0
    assert extra_gpu_memory(lambda: ckptio.load(path)) <= tensor.nbytes + (2 << 20)
    assert_identical(ckptio.load(path), tensor)


@pytest.mark.parametrize(
    "map_location",
    [None, "cpu", "cuda", "cuda:0", {"cpu": "cuda:0"}, lambda storage, location: storage.cuda()],
)
def test_map_location_places_tensors_as_torch_does(map_location, path):
    ckptio.save([torch.randn(5), torch.randn(5, device="cuda"), torch.ones(0).cuda()], path)
    assert_identical(ckptio.load(path, map_location), torch.load(path, map_location))


@pytest.mark.real_gpu("kernels that take time")
def test_a_background_save_is_ordered_against_other_streams_and_spares_gpu_memory(path):
    tensor, stream = torch.zeros(1 << 24, device="cuda"), torch.cuda.Stream()
    ckptio.save_async(tensor, path).result()
    torch.cuda.reset_peak_memory_stats()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(500_000_000)
        tensor.fill_(1)
    future = ckptio.save_async(tensor, path)
    with torch.cuda.stream(stream):
        tensor.fill_(2)
    future.result()
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    assert torch.load(path, "cpu").unique().tolist() == [1]


def test_a_snapshot_of_gpu_state_is_pinned_until_it_is_released():
    snapshot = BufferPool().snapshot([capture(torch.ones(1000, device="cuda"))])
    memory = torch.frombuffer(snapshot.captures[0].image, dtype=torch.uint8)
    assert memory.is_pinned()
    del snapshot
    assert not memory.is_pinned()


@pytest.mark.real_gpu("kernels that take time")
def test_an_overlapped_copy_does_not_wait_for_the_training_stream(path):
    model = torch.nn.Linear(4096, 4096, device="cuda")
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=1)}
    expected = model.weight.detach().cpu()
    model.weight.grad = torch.ones_like(model.weight)
    with ckptio.CheckpointManager(path.parent, overlap=True) as manager:
        manager.save(1, state)
        torch.cuda._sleep(5_000_000_000)  # A long forward pass.
        state["optimizer"].step()  # It waits for the copy.
        assert not torch.cuda.current_stream().query()
        assert_identical(torch.load(manager.path(1), "cpu")["model"]["weight"], expected)


def test_a_sharded_save_takes_no_gpu_memory_for_views(path):
    base = torch.randn(64, 1 << 18, device="cuda")
    assert extra_gpu_memory(lambda: ckptio.distributed.save({"rows": list(base)}, path)) == 0


def test_a_refusal_to_pin_fails_neither_the_save_nor_the_next_kernel(path, monkeypatch):
    runtime, tensor = torch.cuda.cudart(), torch.ones(1000, device="cuda")
    register = runtime.cudaHostRegister
    monkeypatch.setattr(
        runtime, "cudaHostRegister", lambda at, size, flags: register(at, size, 255)
    )
    ckptio.release_buffers()
    with pytest.warns(UserWarning, match="refused to pin") as caught:
        future = [ckptio.save_async(tensor, path) for _ in range(3)][-1]
    assert len(caught) == 1
    assert (tensor + 1).sum() == 2000
    future.result()
    ckptio.release_buffers()
    assert_identical(torch.load(path), tensor)
