"""What each release of ckptio stored still opens whole. To add this release's: run this file."""

import random
import shutil
import sys
import warnings

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torch.distributed as dist

import ckptio
import ckptio.distributed
from ckptio.lightning import CheckpointIO, ExactResume
from testkit.compare import assert_identical
from testkit.kill import join_ranks, leave_ranks, run_ranks
from testkit.stored import new_folder, releases
from testkit.trainers import make_loader, make_model, make_trainer

pytestmark = [releases("ckptio"), pytest.mark.compat]

FUNCTIONS = [
    ckptio.save,
    ckptio.atomic_save,
    ckptio.save_async,
    ckptio.release_buffers,
    ckptio.load,
    ckptio.verify,
    ckptio.get_filesystem,
]


def plain_state():
    base = torch.arange(12.0).view(3, 4)
    others = {"half": base.bfloat16(), "mask": base > 5, "empty": torch.ones(0, 2)}
    return {"weight": base, "tied": base, "view": base.T[1:], "text": ["é", 1.5, None], **others}


def seed(number):
    for function in random.seed, np.random.seed, torch.manual_seed:
        function(number)


def draws():
    return random.random(), np.random.rand(), torch.randint(1000, (3,)).tolist()


def fit(folder, seed_number, *callbacks, **options):
    seed(seed_number)
    trainer = make_trainer(pl, "cpu", folder, [ExactResume(), *callbacks], plugins=CheckpointIO())
    model = make_model(pl)
    model.network[1].p = 0  # Builds of torch draw other dropout masks, but shuffle alike.
    trainer.fit(model, make_loader(), make_loader(shuffle=False), **options)
    return trainer.global_step, trainer.lightning_module.state_dict()


def test_a_checkpoint(stored):
    assert ckptio.verify(stored / "plain.pt").unchecked == 0
    assert_identical(ckptio.load(stored / "plain.pt"), plain_state())
    assert_identical(torch.load(stored / "plain.pt"), plain_state())


def test_a_manager_folder(stored, tmp_path):
    shutil.copytree(stored / "manager", folder := tmp_path / "manager")
    state = {"weight": torch.zeros(3), "epoch": None, "rng": ckptio.RNGState()}
    seed(3)
    expected = draws()
    with ckptio.CheckpointManager(folder, keep_last=1, keep_best=1, monitor="loss") as manager:
        assert (manager.steps(), manager.best_step()) == ([1, 2, 3], 2)
        assert manager.metrics(1) == {"loss": float("inf")}
        assert manager.restore(state) == 3
        assert (state["weight"].tolist(), state["epoch"], draws()) == ([3, 3, 3], 30, expected)
        manager.save(4, state, metrics={"loss": 1})
        assert manager.steps() == [2, 4]


def test_a_sharded_folder(stored):
    state = {"weight": torch.zeros(4, 3), "epoch": None}
    ckptio.distributed.restore(state, stored / "sharded")
    assert_identical(state, {"weight": torch.arange(12.0).view(4, 3), "epoch": 7})


@pytest.mark.skipif(sys.platform == "win32", reason="the harness starts ranks only on POSIX")
@pytest.mark.slow
def test_each_ranks_own_entries(stored):
    for rank, output in enumerate(run_ranks(2, __file__, "read", stored)):
        assert f"own: {rank + 10} and {rank + 10}" in output


def test_a_lightning_checkpoint(stored, tmp_path):
    copy = shutil.copy(stored / "lightning.ckpt", tmp_path / "old.ckpt")  # A resume writes there.
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="ckptio")
        resumed = fit(tmp_path, 1, ckpt_path=copy)
    torch.testing.assert_close(resumed, fit(tmp_path, 0))  # Kernels differ between versions.


def test_a_pickled_rng_state(stored):
    with torch.serialization.safe_globals([ckptio.RNGState]):
        loaded = [load(stored / "rng-object.pt") for load in (torch.load, ckptio.load)]
    for rng in loaded:
        state, expected = rng.state_dict(), draws()
        rng.load_state_dict(state)
        assert draws() == expected


def test_what_may_be_among_hyperparameters(stored):
    objects = torch.load(stored / "hyperparameters.pt", weights_only=False)
    assert objects["functions"] == FUNCTIONS
    assert objects["verification"] == ckptio.Verification(records=3, unchecked=1)
    own = objects["rng"].state_dict()["generators"][0]["state"]
    assert own == random.Random(5).getstate()
    assert type(objects["callback"]) is ExactResume
    assert objects["callback"].state_key == "ckptio.ExactResume"


def write_hyperparameters(folder):
    objects = {
        "functions": FUNCTIONS,
        "verification": ckptio.Verification(records=3, unchecked=1),
        "rng": ckptio.RNGState(random.Random(5)),
        "callback": ExactResume(),
    }
    torch.save(objects, folder / "hyperparameters.pt")


def write(folder):
    write_hyperparameters(folder)
    torch.save(ckptio.RNGState(), folder / "rng-object.pt")
    ckptio.save(plain_state(), folder / "plain.pt")
    with ckptio.CheckpointManager(folder / "manager") as manager:
        for step, loss in (1, float("inf")), (2, 0.25), (3, 0.5):
            seed(step)
            state = {"weight": torch.full([3], float(step)), "epoch": 10 * step}
            manager.save(step, state | {"rng": ckptio.RNGState()}, metrics={"loss": loss})

    class SaveOnce(pl.callbacks.Checkpoint):
        def on_train_epoch_end(self, trainer, module):
            if trainer.current_epoch == 0:
                trainer.save_checkpoint(folder / "lightning.ckpt")

    fit(folder, 0, SaveOnce())
    run_ranks(2, __file__, "write", folder)


def on_a_rank(task, folder):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    weight = torch.arange(12.0).view(4, 3)
    weight = distribute_tensor(weight, init_device_mesh("cpu", (2,)), [Shard(0)])
    own = dist.get_rank() + 10 if task == "write" else None
    whole, sharded = {"own": own}, {"own": own, "weight": weight, "epoch": 7}
    options = {"process_group": dist.group.WORLD, "per_rank": ["own"]}
    with ckptio.CheckpointManager(f"{folder}/ranks", **options) as manager:
        manager.save(1, whole) if task == "write" else manager.restore(whole)
    function = ckptio.distributed.save if task == "write" else ckptio.distributed.restore
    function(sharded, f"{folder}/sharded", **options)
    print(f"own: {whole['own']} and {sharded['own']}")
    leave_ranks()


if __name__ == "__main__":
    if sys.argv[1:]:
        join_ranks()
        on_a_rank(*sys.argv[1:])
    else:
        write(new_folder(ckptio))
