"""The files are torch's own: each side opens what the other wrote."""

import gc
import io
import os
import pickle
import sys
import threading
import weakref
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import ckptio
from ckptio._base import staging
from ckptio._format.pickles import pickling
from testkit.archives import record_spans, rezip
from testkit.bench import extra_memory
from testkit.compare import assert_identical
from testkit.kill import run_python
from testkit.zoo import ZOO, random_bits


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize("kind", ZOO)
def test_every_kind_of_tensor_survives_in_both_directions(kind, device, path):
    state = {"value": ZOO[kind](device)}
    ckptio.save(state, path)
    assert_identical(ckptio.load(path), state)
    assert_identical(ckptio.load(path, weights_only=False), state)
    assert_identical(torch.load(path), state)
    assert_identical(torch.load(path, mmap=True), state)
    torch.save(state, path.with_name("theirs.pt"))
    assert_identical(ckptio.load(path.with_name("theirs.pt")), state)


def test_the_whole_zoo_survives_in_one_file(system, device, path):
    state = {kind: build(device) for kind, build in ZOO.items()}
    ckptio.save(state, path)
    assert_identical(ckptio.load(path), state)
    assert_identical(torch.load(path), state)
    assert ckptio.verify(path).unchecked == 0


def test_objects_that_only_a_full_pickle_holds_survive(device, path):
    state = {
        "module": torch.nn.Linear(2, 3, device=device),
        "array": np.arange(5.0),
        "path": Path("a/b"),
        "subclass": torch.ones(2, device=device).as_subclass(Subclass),
    }
    ckptio.atomic_save(checkpoint=state, filepath=path)
    assert_identical(ckptio.load(path, weights_only=False), state)
    assert_identical(torch.load(path, weights_only=False), state)


def test_bare_storages_keep_sharing_with_their_tensors(path):
    tensor = torch.arange(6, dtype=torch.uint8)
    ckptio.save([tensor, tensor.untyped_storage(), torch.ones(2).storage()], path)
    for loaded, untyped, typed in ckptio.load(path), torch.load(path):
        assert untyped.data_ptr() == loaded.data_ptr()
        assert (untyped.tolist(), typed.tolist()) == ([0, 1, 2, 3, 4, 5], [1.0, 1.0])


def test_a_storage_that_ends_in_part_of_an_element_survives(path):
    tensor = torch.arange(10, dtype=torch.uint8)[:8].view(torch.float32)
    ckptio.save(tensor, path)
    assert_identical(torch.load(path), tensor)
    torch.save(tensor, path)
    assert_identical(ckptio.load(path), tensor)


def test_one_storage_under_two_dtypes_is_refused_as_by_torch(path):
    tensor = torch.ones(4)
    with pytest.raises(RuntimeError, match=r"different dtypes.*clone\(\) of the torch.int32"):
        ckptio.save([tensor, tensor.view(torch.int32)], path)
    empty = [torch.empty(0), None]
    empty[1] = empty[0].view(torch.int32)
    ckptio.save(empty, path)
    assert_identical(torch.load(path), empty)
    assert_identical(ckptio.load(path), empty)


def test_one_tensor_in_two_places_is_still_one_object(path):
    tensor, names = torch.ones(2), [str(number) for number in range(300)]
    ckptio.save([tensor, names, torch.ones(2), tensor, names], path)
    for loaded in (
        torch.load(path),
        torch.load(path, weights_only=False),
        ckptio.load(path, keys=[()]),
    ):
        assert (loaded[0] is loaded[3], loaded[0] is loaded[2]) == (True, False)
        assert loaded[1] is loaded[4]
        assert loaded[1] == names


def test_loaded_tensors_do_not_share_their_hooks(path):
    ckptio.save([torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)], path)
    first, second = torch.load(path)
    first.register_hook(lambda grad: grad * 2)
    (first + second).backward()
    assert (first.grad.item(), second.grad.item()) == (2, 1)


@pytest.mark.slow
@pytest.mark.compat
def test_jagged_tensors_load_in_a_new_process(path):
    ckptio.save(ZOO["nested jagged"]("cpu"), path)
    script = "import ckptio, sys; print(ckptio.load(sys.argv[1]).offsets().tolist())"
    assert "[0, 1, 4]" in run_python("-c", script, path)


def test_records_are_aligned_and_pass_zipfiles_own_check(state, path):
    ckptio.save(state, path)
    assert {span.start % 64 for span in record_spans(path).values()} == {0}
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
    assert ckptio.load(path, "cpu")["weight"].data_ptr() % 64 == 0


def test_equal_state_gives_equal_bytes_in_a_path_and_in_an_open_file(state, path):
    ckptio.save(state, path)
    ckptio.save(ckptio.load(path), buffer := io.BytesIO())
    assert buffer.getvalue() == path.read_bytes()


@pytest.mark.skipif(torch.__version__ < "2.7", reason="this torch has no such setting")
def test_torch_may_be_set_to_calculate_offsets(state, path):
    from torch.utils.serialization import config

    ckptio.save(state, path)
    with config.patch({"load.calculate_storage_offsets": True}):
        assert_identical(torch.load(path, mmap=True), state)


@pytest.mark.slow
def test_more_records_than_a_plain_zip_can_count(path):
    state = [torch.tensor([index]) for index in range(66_000)]
    ckptio.save(state, path, durable=False)
    for loaded in ckptio.load(path, weights_only=False), torch.load(path, weights_only=False):
        assert torch.equal(torch.cat(loaded), torch.arange(66_000))


@pytest.mark.parametrize("save", [ckptio.save, torch.save], ids=["ours", "theirs"])
@pytest.mark.huge
def test_a_record_and_an_offset_past_4_gib(save, path):
    size = 2**32 + 4096
    big = torch.from_numpy(np.zeros(size, np.uint8))  # Untouched pages cost no memory.
    big[0], big[2**31], big[-1] = 1, 2, 3
    try:
        save({"big": big, "after": torch.arange(3)}, path)
        for load in ckptio.load, lambda path: torch.load(path, mmap=True):
            loaded = load(path)
            assert loaded["big"].shape == (size,)
            assert loaded["big"][[0, 2**31, -2, -1]].tolist() == [1, 2, 0, 3]
            assert loaded["after"].tolist() == [0, 1, 2]
            del loaded
    finally:
        path.unlink(missing_ok=True)


def test_a_big_endian_file_is_swapped(path):
    values = np.arange(5, dtype="<f4")
    torch.save(torch.from_numpy(values), path)
    swapped = {"byteorder": b"big", "data/0": values.astype(">f4").tobytes()}
    rezip(path, lambda records: records.update(swapped))
    assert ckptio.load(path).tolist() == [0, 1, 2, 3, 4]


def test_an_unpicklable_value_is_named(path):
    with pytest.raises(TypeError, match=r"checkpoint\['hparams'\]\[1\] can't be pickled.*lock"):
        ckptio.save({"step": 1, "hparams": [0, threading.Lock()]}, path)
    looped = {"f": None}
    looped.update(f=looped, g=lambda: 0)
    with pytest.raises((AttributeError, pickle.PicklingError), match=r"checkpoint\['g'\]"):
        ckptio.save(looped, path)


def test_nothing_keeps_tensors_alive_or_the_collector_off(path):
    ckptio.save(torch.ones(1), path)
    ckptio.load(path)
    assert gc.isenabled()
    gc.disable()
    try:
        tensor = torch.ones(1 << 20)
        saved = weakref.ref(tensor.untyped_storage())
        ckptio.save(tensor, path)
        del tensor
        loaded = weakref.ref(ckptio.load(path).untyped_storage())
        assert (saved(), loaded(), gc.isenabled()) == (None, None, False)
    finally:
        gc.enable()


@pytest.mark.skipif(sys.platform != "linux", reason="reads the kernel's high-water mark")
@pytest.mark.slow
def test_memory_does_not_grow_with_the_file(device, path):
    state = [torch.ones(50_000_000, device=device), torch.ones(10_000_000, device=device)]
    ckptio.save(state, path)
    assert extra_memory(lambda: ckptio.save(state, path)) < 64e6
    assert extra_memory(lambda: ckptio.load(path)) < 64e6
    assert extra_memory(lambda: ckptio.verify(path)) < 64e6


def test_tensors_of_any_size_pass_through_a_small_staging_buffer(path, device, monkeypatch):
    state = [random_bits(torch.uint8, n, device, seed=n) for n in (0, 700, 500, 1000, 4321, 1)]
    if device == "cpu":  # Take the path of an accelerator other than CUDA.
        monkeypatch.setattr(pickling, "_CPU", None)
    monkeypatch.setattr(staging, "STAGING_BYTES", 1000)
    ckptio.save(state, path)
    assert_identical(torch.load(path), state)
    assert_identical(ckptio.load(path), state)


def test_it_works_without_isal_and_numpy_and_while_python_exits(path):
    script = """
import atexit, sys
sys.modules["isal"] = sys.modules["numpy"] = None
import ckptio, torch
def last_words():
    ckptio.save([torch.arange(2_000_000), ckptio.RNGState().state_dict()], sys.argv[1])
    print("sum", ckptio.load(sys.argv[1])[0].sum().item())
atexit.register(last_words)
"""
    assert "sum 1999999000000" in run_python("-c", script, path)
    assert ckptio.verify(path).unchecked == 0
    assert os.listdir(path.parent) == [path.name]
