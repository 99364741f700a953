"""A module keeps its extra state as it is loaded, so that must come back on its own device."""

import pytest
import torch

import ckptio
import ckptio.distributed
from testkit.compare import assert_identical


class Scaled(torch.nn.Linear):
    _version, extra = 7, None

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state

    def _load_from_state_dict(self, state, prefix, metadata, *args):
        assert metadata["version"] == 7
        super()._load_from_state_dict(state, prefix, metadata, *args)


def make_state(device="cpu", extra=None):
    model = torch.nn.Sequential(Scaled(2, 2, device=device))
    model[0].extra = extra
    return {"model": model}


@pytest.mark.parametrize("sharded", [False, True])
def test_each_tensor_is_back_on_its_device(sharded, device, path):
    extra = {"scale": torch.ones(3, device=device), "count": torch.tensor(2)}
    state, fresh = make_state(device, extra), make_state(device)
    if sharded:
        ckptio.distributed.save(state, path)
        ckptio.distributed.restore(fresh, path)
    else:
        with ckptio.CheckpointManager(path.parent) as manager:
            manager.save(1, state)
            manager.restore(fresh)
    assert_identical(fresh["model"][0].extra, extra)
