"""Each stored version of a prepared Trainer's checkpoint goes on where it was saved.

To add the current version's: run this file.
"""

import os
import shutil

import pytest

pytest.importorskip("accelerate")

import ckptio.transformers
import schedcb.transformers
from testkit.finetuning import Plain, Rows, make_trainer
from testkit.stored import STORED, releases

pytestmark = [
    releases("trainer"),
    pytest.mark.slow,
    pytest.mark.compat,
    pytest.mark.filterwarnings("error::UserWarning:ckptio", "error::UserWarning:schedcb"),
]


def train(folder, steps):
    options = {"model": Plain, "data": (rows := Rows()), "max_steps": steps, "save_steps": 99}
    trainer = make_trainer(folder, optim="sgd", **options)
    schedcb.transformers.prepare_trainer(trainer, schedcb.StepLR(1, warmup=2))
    ckptio.transformers.prepare_trainer(trainer).train(resume_from_checkpoint=True)
    return rows.loaded, trainer.lr_scheduler.get_last_lr()


def test_it_goes_on_with_the_next_batch_and_the_same_schedule(stored, tmp_path):
    loaded, rates = train(shutil.copytree(stored, tmp_path / "old"), 14)
    all_loaded, expected = train(tmp_path / "new", 14)
    rest = all_loaded[13 + 4 :]
    assert loaded in (rest, all_loaded[13:])  # Version 2 loads the last few batches again.
    assert rates == expected


if __name__ == "__main__":
    os.chdir(STORED)  # The Trainer stores its folder's path.
    train("trainer-2", 9)
