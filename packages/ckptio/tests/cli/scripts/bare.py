"""A correct script that draws only at start-up, and so needs no RNGState."""

import torch

import ckptio

torch.manual_seed(0)
weight, inputs = torch.randn(3, 3), torch.randn(3, 3)
state = {"weight": weight}
manager = ckptio.CheckpointManager("run")
done = manager.restore(state) or 0
for step in range(done + 1, 9):
    weight += inputs * step
    manager.save(step, state)
