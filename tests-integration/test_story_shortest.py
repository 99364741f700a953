"""A DQN and a GAN on default settings are killed at seeded moments, and end as without ckptio."""

import contextlib
import os
import re
import sys
import types
import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import ckptio
from testkit.compare import assert_identical
from testkit.kill import run_python, run_through_kills
from testkit.manual import ROOT, blocks_in


def dqn(library):
    (code,) = blocks_in("python", ROOT / "docs/how-to/reinforcement-learning.md")
    names = {"ckptio": library, "__name__": "__main__"}
    exec(code.replace("import ckptio\n", ""), names)
    arrays = names["observations"], names["buffer"].observations
    return [names["network"].state_dict(), *map(torch.from_numpy, arrays)]


def gan(library):
    torch.manual_seed(0)
    loader = library.ResumableLoader(DataLoader(torch.randn(80, 2), batch_size=4, shuffle=True))
    networks = [nn.Sequential(nn.Linear(2, 8), nn.Dropout(), nn.Linear(8, n)) for n in (2, 1)]
    optimizers = [torch.optim.Adam(each.parameters()) for each in networks]
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.99) for each in optimizers]
    generator, critic = networks
    state = {"networks": networks, "optimizers": optimizers, "loader": loader}
    with library.CheckpointManager("runs/gan", save_every=3) as manager:
        step = manager.restore(state) or 0
        for _ in range(getattr(loader, "epoch", 0), 10):
            for real in loader:
                step += 1
                fake = generator(torch.randn(4, 2))
                # The critic's step also takes what the generator's loss has left in its gradients.
                (critic(fake.detach()) - critic(real)).tanh().mean().backward()
                optimizers[1].step()
                optimizers[1].zero_grad()
                critic(fake).mean().neg().backward()
                if step % 2 == 0:
                    optimizers[0].step()
                    optimizers[0].zero_grad()
                    for scheduler in schedulers:
                        scheduler.step()
                if manager.should_save(step):
                    manager.save(step, state)
    return [each.state_dict() for each in (*networks, *optimizers)]


def without_ckptio():
    manager = types.SimpleNamespace(restore=lambda state: None, should_save=lambda step: False)
    return types.SimpleNamespace(
        ResumableLoader=lambda loader: loader,
        CheckpointManager=lambda *arguments, **options: contextlib.nullcontext(manager),
    )


@pytest.mark.slow
@pytest.mark.parametrize("script", ["dqn", "gan"])
def test_a_killed_run_ends_as_the_script_without_ckptio(script, tmp_path):
    pytest.importorskip("gymnasium")
    output = run_python(__file__, script, tmp_path)
    starts = re.findall(r"first step (\d+)", output)
    assert (len(starts), len(set(starts)) > 5) == (9, True)
    assert_identical(torch.load(tmp_path / "killed.pt"), torch.load(tmp_path / "plain.pt"))


def main(script, folder):
    warnings.simplefilter("error", UserWarning)
    import gymnasium  # noqa: F401 (imported once, ahead of the forks)
    import torch._dynamo

    def job(tick):
        def should_save(manager, step):
            if not asked:
                print("first step", step)
            asked.append(step)
            tick()
            return ask(manager, step)

        asked = []
        ckptio.CheckpointManager.should_save = should_save
        torch.save(script(ckptio), "killed.pt")

    ask = ckptio.CheckpointManager.should_save
    os.chdir(folder)
    run_through_kills(job, kills=8, seed=0, most_ticks=35, within=0.02)
    torch.save(script(without_ckptio()), "plain.pt")


if __name__ == "__main__":
    main(globals()[sys.argv[1]], sys.argv[2])
