"""Each stored version of `ExactResume`'s state goes on from mid-epoch, also in a sharded folder.

To add the current version's: run this file with its number.
"""

import os
import shutil
import sys
import warnings
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader

from ckptio.lightning import CheckpointIO, ExactResume
from testkit.kill import join_ranks, leave_ranks, run_ranks
from testkit.marks import needs_fsdp
from testkit.stored import STORED, releases
from testkit.trainers import make_loader, make_model, make_trainer, sharded_strategy

pytestmark = [releases("lightning"), pytest.mark.compat]


class SaveAfter(pl.Callback):
    def __init__(self, batches, path):
        self.batches = batches
        self.path = path

    def on_train_batch_end(self, trainer, *args):
        if trainer.fit_loop.total_batch_idx + 1 == self.batches:
            trainer.save_checkpoint(self.path)


def fit(*callbacks, resume=None, batch_size=4, is_sharded=False):
    torch.manual_seed(0)
    model = make_model(pl, monitor="mean_loss")
    model.network[1].p = 0  # Builds of torch draw other dropout masks, but shuffle alike.
    options = {"plugins": CheckpointIO(), "accumulate_grad_batches": 2}
    if is_sharded:
        options |= {"devices": 2, "strategy": sharded_strategy("model parallel", model)}
    trainer = make_trainer(pl, "cpu", Path(), [ExactResume(), *callbacks], **options)
    loader = DataLoader(make_loader().dataset, batch_size, shuffle=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", category=UserWarning, module="ckptio")
        trainer.fit(model, loader, make_loader(shuffle=False), ckpt_path=resume)
    weights = [getattr(each, "to_local", each.detach)() for each in model.parameters()]
    return trainer.global_step, weights, trainer.callback_metrics["mean_loss"]


@pytest.fixture
def copied(stored, tmp_path):
    return shutil.copytree(stored, tmp_path / "old")


def test_it_goes_on_from_inside_an_accumulation(copied):
    # Kernels differ between versions.
    torch.testing.assert_close(fit(resume=copied / "plain.ckpt"), fit())


def test_it_goes_on_in_an_epoch_whose_batch_size_had_changed(copied):
    expected = fit(resume=copied / "plain.ckpt", batch_size=2)
    torch.testing.assert_close(fit(resume=copied / "rebatched.ckpt", batch_size=2), expected)


@needs_fsdp
@pytest.mark.slow
def test_a_sharded_folder_goes_on(copied):
    assert all("done" in each for each in run_ranks(2, __file__, "read", copied / "sharded.ckpt"))


def on_a_rank(task, path):
    if task == "write":
        fit(SaveAfter(3, path), is_sharded=True)
    else:
        torch.testing.assert_close(fit(resume=path, is_sharded=True), fit(is_sharded=True))
    print("done")
    leave_ranks()


def write(folder):
    fit(SaveAfter(5, folder / "plain.ckpt"))
    fit(SaveAfter(7, folder / "rebatched.ckpt"), resume=folder / "plain.ckpt", batch_size=2)
    run_ranks(2, __file__, "write", folder / "sharded.ckpt")
    shutil.rmtree(folder / ".ckptio")  # A witness of this arithmetic holds only for one build.


if __name__ == "__main__":
    if sys.argv[2:]:
        join_ranks()
        on_a_rank(*sys.argv[1:])
    else:
        write(Path(os.path.relpath(STORED / f"lightning-{sys.argv[1]}")))
