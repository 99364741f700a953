"""A plain loop with statecache, schedcb and ckptio together resumes bit for bit."""

import re
import runpy
import sys

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import ckptio
import schedcb
from statecache import rollback
from testkit.compare import assert_identical
from testkit.kill import run_python, run_through_kills
from testkit.manual import ROOT


@pytest.mark.slow
def test_the_example_ends_the_same_after_six_kills(tmp_path):
    pytest.importorskip("sklearn")
    calm = run_python(__file__, tmp_path / "calm", 0, fresh=True)  # With another hash seed.
    killed = run_python(__file__, tmp_path / "killed", 6)
    starts = [int(step) for step in re.findall(r"starting after step (\d+)", killed)]
    assert len(starts) == 7
    assert len(set(starts)) > 2
    ends = [torch.load(tmp_path / run / "step-001200.pt") for run in ("killed", "calm")]
    assert_identical(*ends)
    assert float(re.search(r"accuracy ([\d.]+)%", calm)[1]) > 85


class MixedPrecision:
    """A run in float16 whose scale starts too high and keeps growing, so that steps are skipped."""

    def __init__(self, device, fused, seed):
        torch.manual_seed(seed)
        self.device = device
        self.model = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.2), nn.Linear(16, 1)).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01, fused=fused)
        self.scaler = torch.amp.GradScaler(device, init_scale=2.0**18, growth_interval=2)
        self.schedule = schedcb.ExponentialLR(0.9, interval="step", warmup=4)
        self.schedule.attach(self.optimizer)
        self.parts = {n: getattr(self, n) for n in ("model", "optimizer", "scaler", "schedule")}

    def train(self, batches):
        for _ in range(batches):
            self.optimizer.zero_grad()
            with torch.autocast(self.device, torch.float16):
                loss = self.model(torch.randn(4, 8, device=self.device)).float().square().mean()
            self.scaler.scale(loss).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()

    def outcome(self):
        return {name: part.state_dict() for name, part in self.parts.items()}


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("stop", [1, 9])
def test_mixed_precision_survives_a_rollback_and_a_resume(stop, fused, device, tmp_path):
    (calm := MixedPrecision(device, fused, seed=0)).train(20)
    steps = int(calm.optimizer.state[calm.model[0].weight]["step"])
    assert 4 < steps < 20
    assert calm.optimizer.param_groups[0]["lr"] == pytest.approx(0.01 * 0.9**steps)

    (first := MixedPrecision(device, fused, seed=0)).train(stop)
    with rollback(*first.parts.values()):
        first.train(5)
    with ckptio.CheckpointManager(tmp_path) as manager:
        manager.save(stop, first.parts | {"rng": ckptio.RNGState()})
        first.train(3)  # While the save is in flight.
        second = MixedPrecision(device, fused, seed=1)
        manager.restore(second.parts | {"rng": ckptio.RNGState()})
    second.train(20 - stop)
    assert_identical(second.outcome(), calm.outcome())


@pytest.mark.parametrize("param", ["lr", "momentum"])
def test_one_of_torchs_schedulers_beside_a_schedule_comes_along(param, tmp_path):
    def build():
        optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], 0.1, momentum=0.9)
        schedcb.ExponentialLR(0.9, interval="step", param=param).attach(optimizer)
        return optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 6], 0.5)

    def train(optimizer, scheduler, steps):
        for _ in range(steps):
            optimizer.step()
            scheduler.step()
        return [optimizer.param_groups[0][key] for key in ("lr", "momentum")]

    first, second = build(), build()
    train(*first, 4)
    with ckptio.CheckpointManager(tmp_path) as manager:
        manager.save(4, {"optimizer": first[0]})
        manager.restore({"optimizer": second[0]})
    assert train(*second, 4) == train(*build(), 8)


if __name__ == "__main__":
    main = runpy.run_path(str(ROOT / "docs/examples/whole_run.py"))["main"]
    torch.optim.SGD([torch.ones(1)])  # The first optimizer imports much; do that before the forks.
    torch.set_num_threads(1)

    def job(tick):
        register_optimizer_step_post_hook(lambda *_: tick())
        main(sys.argv[1])

    run_through_kills(job, kills=int(sys.argv[2]), seed=1, most_ticks=180, within=0.01)
