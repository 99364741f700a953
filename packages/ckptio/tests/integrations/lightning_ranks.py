"""The fits that test_lightning_callers.py runs on two ranks."""

import sys
import warnings
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler

from ckptio.lightning import CheckpointIO, ExactResume
from testkit.compare import assert_identical
from testkit.disk import Disk
from testkit.kill import join_ranks, leave_ranks
from testkit.trainers import make_loader, make_model, make_trainer, outcome

join_ranks()
warnings.filterwarnings("error", category=UserWarning, module="ckptio")
root, disk = Path(sys.argv[1]), Disk()


def fit(*callbacks, resume=None, sampler=DistributedSampler, is_plain=False, **options):
    torch.manual_seed(dist.get_rank() + (10 if resume else 0))
    trainer = make_trainer(pl, "cpu", root, callbacks, devices=2, strategy="ddp", **options)
    loader = make_loader(resumable="noisy", workers=1, sampler=sampler)
    loader = loader._loader if is_plain else loader
    trainer.fit(make_model(pl), loader, make_loader(shuffle=False), ckpt_path=resume)
    return trainer


class SaveAtValidation(pl.Callback):
    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            batch = trainer.fit_loop.total_batch_idx
            trainer.save_checkpoint(root / "plain" / f"{batch}.ckpt")


background = {"plugins": [CheckpointIO(background=True)], "max_epochs": 1}
disk.hold(2)
trainer = fit(pl.callbacks.ModelCheckpoint(root / "best"), **background)
assert torch.load(trainer.checkpoint_callback.best_model_path)["global_step"] == 2

disk.failures = 1
with pytest.raises(OSError, match="No space"):
    fit(pl.callbacks.ModelCheckpoint(root / "full"), **background)

saver = pl.callbacks.ModelCheckpoint(root / "each", "{step}", every_n_train_steps=1, save_top_k=-1)
expected = outcome(fit(ExactResume(), saver))
for step in 1, 2, 3:
    resumed = fit(ExactResume(), resume=root / "each" / f"step={step}.ckpt")
    assert_identical(outcome(resumed), expected)

# Lightning adds its own sampler, and the validations fall inside an accumulation.
options = {"sampler": None, "is_plain": True, "accumulate_grad_batches": 2, "val_check_interval": 1}
expected = outcome(fit(**options))
assert_identical(outcome(fit(ExactResume(), SaveAtValidation(), **options)), expected)
files = sorted((root / "plain").glob("*.ckpt"))
assert len(files) == 6
for file in files[:-1]:
    assert_identical(outcome(fit(ExactResume(), resume=file, **options)), expected)

with pytest.raises(ValueError, match="each would get all the samples"):
    fit(ExactResume(), sampler=None, max_epochs=1)
print("checked")
leave_ranks()
