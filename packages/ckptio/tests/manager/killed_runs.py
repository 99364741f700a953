"""Run by test_kills.py: `python killed_runs.py loop|lightning DEVICE FOLDER KILLS`."""

import sys
from pathlib import Path

import lightning.pytorch as pl
import torch
import torch._dynamo  # Optimizers import it; here that is done once, ahead of the forks.

import ckptio
from ckptio.lightning import CheckpointIO, ExactResume
from testkit.kill import run_through_kills
from testkit.trainers import make_loader, make_model, make_trainer, outcome

kind, device, folder, kills = sys.argv[1], sys.argv[2], Path(sys.argv[3]), int(sys.argv[4])
STEPS = {"loop": 120, "lightning": 60}[kind]


def ballast():
    """Make each write last long enough for many kills to fall inside one."""
    return torch.zeros(1_000_000)


def loop(tick):
    torch.manual_seed(0)
    network = make_model(pl).network.to(device)
    optimizer = torch.optim.AdamW(network.parameters())
    state = {"network": network, "optimizer": optimizer, "rng": ckptio.RNGState()}
    state |= {"loader": make_loader(stateful=True), "ballast": ballast()}
    with ckptio.CheckpointManager(folder / "run", keep_best=2, monitor="loss") as manager:
        step = manager.restore(state) or 0
        while step < STEPS:
            for batch in state["loader"]:
                optimizer.zero_grad()
                (loss := (network(batch.to(device)) - 1).square().mean()).backward()
                optimizer.step()
                manager.save(step := step + 1, state, {"loss": loss})
                print("step", step)
                tick()
    torch.save([network.state_dict(), optimizer.state_dict()], folder / "outcome.pt")


def lightning(tick):
    class Tick(pl.Callback):
        def on_train_batch_end(self, trainer, *args):
            print("step", trainer.global_step)
            tick()

    torch.manual_seed(0)
    saving = pl.callbacks.ModelCheckpoint(
        folder / "run", every_n_train_steps=1, save_last=True, enable_version_counter=False
    )
    options = {"plugins": [CheckpointIO(background=True)], "max_epochs": STEPS // 4}
    trainer = make_trainer(pl, device, folder, [Tick(), ExactResume(), saving], **options)
    loaders = make_loader(stateful=True), make_loader(shuffle=False)
    trainer.fit(make_model(pl, extra=ballast()), *loaders, ckpt_path="last")
    torch.save(outcome(trainer), folder / "outcome.pt")


job = {"loop": loop, "lightning": lightning}[kind]
run_through_kills(job, kills=kills, seed=0, most_ticks=6, within=0.02)
