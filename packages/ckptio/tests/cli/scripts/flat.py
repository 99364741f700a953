"""A correct script whose state is in module globals, among timers, logs and caches."""

import copy
import random
import time

import numpy as np
import torch
from tqdm import tqdm

import ckptio


class EMA:
    def __init__(self, model):
        self.shadow, self.updates = copy.deepcopy(model.state_dict()), 0

    def update(self, model):
        self.updates += 1
        for name, value in model.state_dict().items():
            self.shadow[name].lerp_(value, 0.1)

    def state_dict(self):
        return {"shadow": self.shadow, "updates": self.updates}

    def load_state_dict(self, state):
        self.shadow, self.updates = state["shadow"], state["updates"]


torch.manual_seed(0)
random.seed(0)
noise = np.random.default_rng(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.5), torch.nn.Linear(8, 1))
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1000)
scaler = torch.amp.GradScaler("cpu")
ema, evaluated = EMA(model), copy.deepcopy(model)
state = {"model": model}
state["optimizer"] = optimizer
state["scheduler"] = scheduler
state["scaler"] = scaler
state["ema"] = ema
state["rng"] = ckptio.RNGState(noise)
samples, running_loss, history, scales, started = 0, 0.0, [], {}, time.time()
state["samples"] = state["clock"] = 0

manager = ckptio.CheckpointManager("run")
done = manager.restore(state) or 0
samples = state["samples"]
for step in (bar := tqdm(range(done + 1, 1001))):
    optimizer.zero_grad()
    scale = scales.setdefault(step % 7, torch.tensor(1.0 + step % 7))
    batch = torch.randn(8, 4) * scale + random.random() + noise.random()
    samples += len(batch)
    loss = model(batch).square().mean() * min(1, samples / 1000)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    scheduler.step()
    ema.update(model)
    running_loss += loss.item()
    history.append((loss.detach(), model[0].weight.detach().clone()))
    if step % 20 == 0:
        state["samples"], state["clock"] = samples, time.time() - started
        manager.save(step, state)
        evaluated.load_state_dict(model.state_dict())
        print(f"step {step}: {running_loss / len(history)}")
