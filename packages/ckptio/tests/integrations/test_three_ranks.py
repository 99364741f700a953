"""From three ranks on, the order of DDP's buckets changes the sum of the gradients."""

import os
import sys
import warnings
from pathlib import Path

import pytest
import torch

from testkit.compare import assert_identical
from testkit.kill import fork_ranks, run_python


@pytest.mark.slow
@pytest.mark.parametrize(("fit", "needs"), [("lightning", "lightning"), ("trainer", "accelerate")])
def test_a_resume_under_ddp_is_exact(fit, needs, tmp_path):
    pytest.importorskip(needs)
    assert "done" in run_python(__file__, fit, tmp_path)


def lightning(root):
    import lightning.pytorch as pl

    from ckptio.lightning import ExactResume
    from testkit.trainers import make_loader, make_model, make_trainer, outcome

    def fit(seed, *callbacks, resume=None):
        torch.manual_seed(seed)
        options = {"devices": 3, "strategy": "ddp"}
        trainer = make_trainer(pl, "cpu", root, [ExactResume(), *callbacks], **options)
        trainer.fit(make_model(pl), make_loader(), make_loader(shuffle=False), ckpt_path=resume)
        return outcome(trainer)

    def run(rank):
        expected = fit(rank, pl.callbacks.ModelCheckpoint(root, "{epoch}", save_top_k=-1))
        assert_identical(fit(9, resume=root / "epoch=0.ckpt"), expected)

    return run


def trainer(root):
    from ckptio.transformers import prepare_trainer
    from testkit.finetuning import allow_loading_to_cpu_0, make_trainer, outcome

    allow_loading_to_cpu_0()

    def train(name, resume=None):
        own = make_trainer(root / name, max_steps=4, ddp_find_unused_parameters=False)
        prepare_trainer(own).train(resume_from_checkpoint=resume)
        return outcome(own)

    def run(rank):
        os.environ |= {"RANK": str(rank), "WORLD_SIZE": "3"}
        expected = train("first")
        for step in 1, 2:
            assert_identical(train(str(step), f"{root}/first/checkpoint-{step}"), expected)

    return run


if __name__ == "__main__":
    warnings.filterwarnings("error", category=UserWarning, module="ckptio")
    fork_ranks(3, globals()[sys.argv[1]](Path(sys.argv[2])))
    print("done")
