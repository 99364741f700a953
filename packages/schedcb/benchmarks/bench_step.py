"""What a schedule adds to each optimizer step, beside Ignite's and Poutyne's wrappers."""

import statistics
import timeit
import types
from functools import partial

import ignite.engine
import ignite.handlers
import poutyne
import torch
from torch.optim.lr_scheduler import CosineAnnealingLR

import schedcb
from testkit.bench import Report

STEPS, ROUNDS, LENGTH = 100, 500, 10**7
BARE = "bare torch"


class Idle(torch.optim.Optimizer):
    """Has torch's hooks and no work, whose noise would drown what is measured."""

    def __init__(self):
        groups = [{"params": [torch.zeros(1)]} for _ in range(2)]
        super().__init__(groups, {"lr": 0.1, "weight_decay": 0.1})

    def step(self):
        pass


def steps(optimizer, after=None):
    for _ in range(STEPS):
        optimizer.step()
        if after:
            after()


def bare():
    optimizer = Idle()
    return partial(steps, optimizer, CosineAnnealingLR(optimizer, LENGTH).step)


def ours(**options):
    optimizer = Idle()
    schedcb.CosineAnnealingLR(LENGTH, interval="step", **options).attach(optimizer)
    return partial(steps, optimizer)


def ignites():
    """The handler alone, without the engine's dispatch of the event."""
    optimizer = Idle()
    handler = ignite.handlers.LRScheduler(CosineAnnealingLR(optimizer, LENGTH))
    return partial(steps, optimizer, partial(handler, ignite.engine.Engine(lambda *_: None)))


def poutynes():
    """It steps only at the end of an epoch, so that hook is called after each step."""
    optimizer, callback = Idle(), poutyne.CosineAnnealingLR(LENGTH)
    callback.set_model(types.SimpleNamespace(optimizer=optimizer))
    callback.on_train_begin({})
    return partial(steps, optimizer, partial(callback.on_epoch_end, 1, {}))


def main():
    own = {
        "schedcb": ours(),
        "schedcb, during warm-up": ours(warmup=LENGTH),
        "schedcb, weight decay": ours(param="weight_decay"),
    }
    jobs = {BARE: bare(), **own, "Ignite": ignites(), "Poutyne": poutynes()}
    # Turns of a few milliseconds, since a machine's speed drifts by more than what is measured.
    rounds = [{name: timeit.timeit(jobs[name], number=1) for name in jobs} for _ in range(ROUNDS)]
    micros = {name: statistics.median(r[name] for r in rounds) / STEPS * 1e6 for name in jobs}
    report = Report()
    figures = {name: f"{value:.1f} us" for name, value in micros.items()}
    report.figures("An idle optimizer's step and a cosine's, two param groups", figures)
    for name in own:
        report.at_most(f"{name}: microseconds over bare", micros[name] - micros[BARE], 10)


if __name__ == "__main__":
    main()
