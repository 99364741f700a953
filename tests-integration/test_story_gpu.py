"""Runs that only a GPU allows resume bit for bit: CUDA graphs, NCCL and mixed precision."""

import sys
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import ckptio
import schedcb
from ckptio.lightning import CheckpointIO, ExactResume
from statecache import SpikeGuard, rollback
from testkit import trainers
from testkit.compare import assert_identical
from testkit.kill import join_ranks, leave_ranks, run_python, run_ranks
from testkit.manual import ROOT

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("error::UserWarning:ckptio")]


class Run:
    def __init__(self, seed, width=16, wrap=lambda model: model):
        torch.manual_seed(seed)
        layers = nn.Linear(width, width), nn.Dropout(0.2), nn.Linear(width, 1)
        self.width, self.model = width, wrap(nn.Sequential(*layers).cuda())
        rate = torch.tensor(0.01, device="cuda")
        self.optimizer = torch.optim.AdamW(self.model.parameters(), rate, capturable=True)
        self.state = {"model": self.model, "optimizer": self.optimizer, "rng": ckptio.RNGState()}

    def step(self):
        self.optimizer.zero_grad()
        self.model(torch.randn(4, self.width, device="cuda")).square().mean().backward()
        self.optimizer.step()
        self.optimizer.param_groups[0]["lr"].mul_(0.9)

    def captured(self):
        """Make each step the replay of a CUDA graph, which holds the tensors' addresses."""
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.synchronize()
            self.step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            self.step()
        self.step = graph.replay
        return self

    def train(self, steps):
        for _ in range(steps):
            self.step()
        moments = [each["exp_avg"] for each in self.optimizer.state.values()]
        tensors = [*self.model.parameters(), *moments, self.optimizer.param_groups[0]["lr"]]
        return [getattr(each, "to_local", each.detach)().cpu() for each in tensors]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.real_gpu("CUDA graphs")
def test_a_captured_step_goes_on_from_a_restore(overlap, tmp_path):
    (first := Run(seed=0, width=4096).captured()).train(3)
    with ckptio.CheckpointManager(tmp_path, overlap=overlap) as manager:
        manager.save(3, first.state)
        expected = first.train(3)
        second = Run(seed=1, width=4096).captured()
        manager.restore(second.state)
    assert_identical(second.train(3), expected)


@pytest.mark.real_gpu("CUDA graphs")
def test_a_captured_step_goes_on_from_a_rollback():
    run = Run(seed=0).captured()
    with rollback(run.model, run.optimizer):
        expected = run.train(3)
    assert_identical(run.train(3), expected)


@pytest.mark.real_gpu("CUDA graphs")
def test_a_schedule_by_steps_refuses_a_captured_step():
    schedcb.ExponentialLR(0.5, interval="step").attach((run := Run(seed=0)).optimizer)
    with pytest.raises(RuntimeError, match=r"CUDA graph.*would not advance"):
        run.captured()


@pytest.mark.real_gpu("CUDA graphs")
def test_a_captured_step_follows_a_schedule_by_epochs():
    (schedule := schedcb.ExponentialLR(0.0)).attach((run := Run(seed=0)).optimizer)
    weights = run.captured().train(1)[0]
    schedule.end_epoch()
    assert_identical(run.train(1)[0], weights)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@pytest.mark.slow
@pytest.mark.real_gpu("NCCL")
def test_a_job_on_nccl_resumes_exactly(wrapper, tmp_path):
    assert "done" in run_ranks(1, __file__, wrapper, tmp_path)[0]  # NCCL needs a GPU for each rank.


def on_nccl(wrapper, folder):
    wrap = {"ddp": nn.parallel.DistributedDataParallel, "fsdp": fully_shard}[wrapper]
    (first := Run(seed=0, wrap=wrap)).train(3)
    with ckptio.CheckpointManager(folder, process_group=dist.group.WORLD) as manager:
        manager.save(3, first.state)
        expected = first.train(3)
        second = Run(seed=1, wrap=wrap)
        assert manager.restore(second.state) == 3
        assert not manager.should_stop()
    assert_identical(second.train(3), expected)

    guard = SpikeGuard(second.model, second.optimizer, process_group=dist.group.WORLD)
    assert not guard.observe(torch.ones((), device="cuda"))
    second.train(1)
    assert guard.observe(float("nan"))
    assert_identical(second.train(0), expected)
    print("done")


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed", "bf16-true"])
def test_lightning_resumes_exactly(precision, tmp_path):
    def fit(seed, *callbacks, resume=None):
        pl.seed_everything(seed, verbose=False)
        options = {"precision": precision, "plugins": [CheckpointIO(background=True)]}
        callbacks = ExactResume(), *callbacks
        trainer = trainers.make_trainer(pl, "cuda", tmp_path, callbacks, **options)
        loaders = trainers.make_loader(resumable="noisy"), trainers.make_loader(shuffle=False)
        trainer.fit(trainers.make_model(pl), *loaders, ckpt_path=resume)
        return trainers.outcome(trainer)

    saving = pl.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=3)
    expected = fit(0, saving)
    assert_identical(fit(1, resume=tmp_path / "step=6.ckpt"), expected)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_the_trainer_resumes_exactly(precision, tmp_path):
    pytest.importorskip("accelerate")
    from accelerate.state import AcceleratorState

    from ckptio.transformers import prepare_trainer
    from testkit import finetuning

    def train(name, resume=None):
        trainer = finetuning.make_trainer(tmp_path / name, "cuda", **{precision: True})
        prepare_trainer(trainer, stop_signals=()).train(resume)
        return finetuning.outcome(trainer)

    try:
        expected = train("run")
        assert_identical(train("again", str(tmp_path / "run" / "checkpoint-3")), expected)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)  # It keeps the precision.


@pytest.mark.slow
def test_a_rehearsal_names_the_gpus_generator(tmp_path):
    text = (ROOT / "packages/ckptio/tests/cli/scripts/bare.py").read_text()
    text = text.replace("torch.manual_seed(0)", "torch.set_default_device(0); torch.manual_seed(0)")
    (script := tmp_path / "train.py").write_text(text.replace("* step", "* torch.rand(())"))
    with pytest.raises(RuntimeError, match=r"(?s)not exact.*CUDA's"):
        run_python("-m", "ckptio", "rehearse", "--saves", 2, script)


if __name__ == "__main__":
    torch.cuda.set_device(0)
    join_ranks("nccl")
    on_nccl(sys.argv[1], Path(sys.argv[2]))
    leave_ranks()
