"""`store` and `retrieve`: the drop-in surface, and what comes back."""

import collections
import copy
import gc
import pickle
import random
import tempfile
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from statecache import StateCacher
from testkit.compare import assert_identical
from testkit.zoo import ZOO


def test_the_constructor_and_its_attributes_are_monais(tmp_path):
    module = types.ModuleType("another_pickle")
    default, given = StateCacher(), StateCacher(False, tmp_path, False, module, 4)
    names = "in_memory", "cache_dir", "allow_overwrite", "pickle_module", "pickle_protocol"
    assert [getattr(default, name) for name in names] == [
        True,
        tempfile.gettempdir(),
        True,
        pickle,
        2,
    ]
    assert [getattr(given, name) for name in names] == [False, tmp_path, False, module, 4]
    assert StateCacher(pickle_module=None).pickle_module is pickle
    assert default
    assert len(default) == 0


def test_the_errors_are_monais(cacher, tmp_path):
    with pytest.raises(ValueError, match="existing folder"):
        StateCacher(cache_dir=tmp_path / "missing")
    cacher.store(key="a", data_obj=1)
    cacher.allow_overwrite = False
    with pytest.raises(RuntimeError, match="'a' already exists"):
        cacher.store("a", 2)
    for action in cacher.retrieve, cacher.__delitem__, lambda key: cacher.restore(key, nn.ReLU()):
        with pytest.raises(KeyError, match=r"under 'b'.*\['a'\]"):
            action("b")
    assert cacher.retrieve("a") == 1


def test_any_hashable_is_a_key_and_none_is_a_file_name(cacher, tmp_path):
    keys = ["a/b", "../x", 1, "1", None, (1, 2), "\0", "n" * 999, object()]
    for number, key in enumerate(keys):
        cacher.store(key, number)
    assert list(cacher) == keys
    assert [cacher.retrieve(key) for key in keys] == list(range(len(keys)))
    del cacher[1]
    assert (1 in cacher, "1" in cacher, len(cacher)) == (False, True, len(keys) - 1)
    assert not list(tmp_path.iterdir())


def test_every_kind_of_tensor_comes_back(cacher, device):
    zoo = {kind: build(device) for kind, build in ZOO.items()}
    cacher.store("zoo", zoo)
    assert_identical(cacher.retrieve("zoo"), zoo)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_any_object_comes_back_in_any_protocol(protocol, cacher, device):
    module = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).to(device)
    bits = torch.ones(2, device=device)
    value = {
        "module": module,
        "state": module.state_dict(),
        "two dtypes": [bits, bits.view(torch.int32)],
        "numpy": [np.arange(6).reshape(2, 3), np.random.get_state(), random.getstate()],
        "others": [Path("a"), collections.deque([1], maxlen=3), b"", {1}, None],
    }
    cacher.store("a", value, pickle_protocol=protocol)
    assert_identical(cacher.retrieve("a"), value)


def test_what_is_retrieved_is_the_callers_own(cacher, device):
    weight = nn.Parameter(torch.ones(50_000, device=device))
    optimizer = torch.optim.Adam([weight])
    weight.grad = torch.ones_like(weight)
    optimizer.step()
    cacher.store("step 1", optimizer.state_dict())
    expected = copy.deepcopy(optimizer.state_dict())
    for _ in range(3):
        optimizer.step()
        optimizer.load_state_dict(cacher.retrieve("step 1"))
        assert_identical(optimizer.state_dict(), expected)


def test_equal_tensors_come_back_apart(cacher):
    cacher.store("a", pair := [torch.zeros(50_000), torch.zeros(50_000)])
    assert_identical(cacher.retrieve("a"), pair)


def test_in_memory_all_that_deepcopy_takes_works(device):
    class Local:
        pass

    class OnlyDeepCopies:
        def __init__(self, value):
            self.value, self.lock = value, threading.Lock()

        def __deepcopy__(self, memo):
            return OnlyDeepCopies(copy.deepcopy(self.value, memo))

    cacher, local = StateCacher(), Local()
    local.weight, local.double = torch.ones(2, device=device), lambda x: 2 * x
    local.total = types.MethodType(lambda self: self.weight.sum(), local)
    cacher.store("local", local)
    cacher.store("locked", OnlyDeepCopies(local.weight))
    cacher.store("parametrized", nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)))
    local.weight += 1
    back = cacher.retrieve("local")
    assert (type(back), back.double(2), back.total().item()) == (Local, 4, 2)
    cacher.retrieve("locked").value.zero_()
    assert cacher.retrieve("locked").value.tolist() == [1, 1]
    assert cacher.retrieve("parametrized").weight.shape == (2, 2)


@pytest.mark.parametrize("name", ["dill", "cloudpickle"])
def test_other_pickle_modules_work_on_disk(name):
    module = pytest.importorskip(name)
    value = {"f": lambda x: x + 1, "views": ZOO["views"]("cpu")}
    by_default, by_call = StateCacher(False, pickle_module=module), StateCacher(False)
    by_default.store("a", value)
    by_call.store("a", value, module)
    for cacher in by_default, by_call, pickle.loads(pickle.dumps(by_default)):
        assert cacher.retrieve("a")["f"](1) == 2
        assert_identical(cacher.retrieve("a")["views"], value["views"])


def test_a_failed_store_keeps_the_old_value_and_registers_nothing(cacher):
    cacher.store("a", torch.ones(3))
    before = cacher.nbytes
    for key in "a", "b":
        with pytest.raises(TypeError, match="lock"):
            cacher.store(key, [torch.zeros(3), threading.Lock()])
    assert (list(cacher), cacher.nbytes, cacher.retrieve("a").tolist()) == (
        ["a"],
        before,
        [1, 1, 1],
    )


@pytest.mark.parametrize(
    "map_location",
    [
        "meta",
        torch.device("meta"),
        {"cpu": "meta"},
        lambda storage, location: torch.UntypedStorage(12, device="meta"),
    ],
)
def test_map_location_moves_tensors(map_location, cacher):
    cacher.store("a", torch.ones(3))
    assert cacher.retrieve("a", map_location=map_location).is_meta
    assert_identical(
        cacher.retrieve("a", map_location=lambda storage, location: None), torch.ones(3)
    )


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_cacher_is_copied_with_its_contents(duplicate, cacher, device):
    value = {"views": ZOO["views"](device), "large": torch.randn(50_000, device=device)}
    for key in 1, 2:
        cacher.store(key, value)
    twin = duplicate(cacher)
    assert (list(twin), twin.nbytes, twin.in_memory) == ([1, 2], cacher.nbytes, cacher.in_memory)
    cacher.close()
    del twin[1]
    assert_identical(twin.retrieve(2), value)


def test_neither_the_original_nor_a_copy_is_kept_alive(cacher):
    gc.disable()
    try:
        cacher.store("a", tensor := torch.ones(50_000))
        references = [weakref.ref(t.untyped_storage()) for t in (tensor, cacher.retrieve("a"))]
        del tensor
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_threads_share_a_cacher(cacher):
    def work(number):
        for step in range(40):
            for key in "shared", number:
                cacher.store(key, [torch.full((40_000,), step % 3), torch.tensor(step % 3)])
            large, small = cacher.retrieve("shared")
            assert large.unique() == small
            assert cacher.retrieve(number)[1] == step % 3
            del cacher[number]

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    del cacher["shared"]
    assert (len(cacher), cacher.nbytes) == (0, 0)


def test_a_python_without_the_name_for_huge_pages_stores(monkeypatch):
    monkeypatch.delattr("mmap.MADV_HUGEPAGE", raising=False)
    (cacher := StateCacher()).store("large", tensor := torch.rand(1_000_000))
    assert torch.equal(cacher.retrieve("large"), tensor)
