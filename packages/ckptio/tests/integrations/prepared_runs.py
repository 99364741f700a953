"""Loops under accelerate and Fabric, which test_prepared.py runs here and on two ranks."""

import contextlib
import re
import sys
import warnings
from pathlib import Path
from unittest import mock

import accelerate
import torch
import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration
from lightning.fabric import Fabric
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import ckptio
from testkit.compare import differences
from testkit.kill import join_ranks, leave_ranks

SAMPLES = 14
# On several ranks, its stateful loader raises a KeyError if it has workers.
HAS_WORKERS_BUG = accelerate.__version__.startswith("1.10.")


class Points(Dataset):
    def __init__(self, noise=False):
        self.noise = noise

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return torch.full((4,), index / 10) + (torch.rand(4) / 100 if self.noise else 0)


class Stream(IterableDataset):
    def __init__(self, is_random):
        self.is_random = is_random

    def __iter__(self):
        order = torch.randperm(SAMPLES).tolist() if self.is_random else range(SAMPLES)
        return (Points(self.is_random)[index] for index in order)


CASES = {
    "resumable": {"resumable": True, "noise": True},
    "resumable, workers": {"resumable": True, "noise": True, "workers": 1},
    "resumable, accumulating": {"resumable": True, "accumulate": 3},
    "resumable, stream": {"resumable": True, "stream": True},
    "seeded": {"resumable": True, "noise": True, "seed": 1},
    "seeded, stream": {"resumable": True, "stream": True, "seed": 1},
    "stateful": {},
    "stateful, workers": {"workers": 1},
    "stateful, in order": {"shuffle": False},
    "stateful, seedable": {"seedable": True},
    "stateful, torchdata's": {"kind": StatefulDataLoader},
}
INEXACT = ".*(resume exactly|is not the old run)"
# Stateful loaders of accelerate's, which are exact from some steps or from all.
DOUBTFUL = {
    "dispatched": {"dispatch": True},
    "dispatched stream": {"stream": "fixed"},
    "random stream": {"stream": True, "dispatch": False},
    "fixed stream": {"stream": "fixed", "dispatch": False},
}


def build(framework, case, device="cpu"):
    """Return the state, and a function that trains on a batch and tells whether it has stepped."""
    option = case.get
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    is_stateful = not (option("resumable") or option("plain"))
    kind = option(
        "kind", StatefulDataLoader if is_stateful and framework == "fabric" else DataLoader
    )
    data = Stream(option("stream") != "fixed") if option("stream") else Points(option("noise"))
    shuffle = option("shuffle", not option("stream"))
    loader = kind(data, batch_size=2, shuffle=shuffle, num_workers=option("workers", 0))

    if framework == "fabric":
        ranks = dist.get_world_size() if dist.is_initialized() else 1
        fabric = Fabric(accelerator=device, devices=ranks)
        fabric.launch()
        model, optimizer = fabric.setup(model, optimizer)
        loader = fabric.setup_dataloaders(loader)
        scaler = torch.amp.GradScaler(device, growth_interval=2)

        def train_on(batch):
            fabric.backward(scaler.scale(model(batch).square().mean()))
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            optimizer.zero_grad()
            return True
    else:
        config = DataLoaderConfiguration(
            use_stateful_dataloader=is_stateful,
            use_seedable_sampler=option("seedable", False),
            dispatch_batches=option("dispatch"),
            data_seed=7,
        )
        accelerator = Accelerator(
            cpu=device == "cpu",
            dataloader_config=config,
            gradient_accumulation_steps=option("accumulate", 1),
        )
        # accelerate makes one only for fp16 on a GPU.
        scaler = accelerator.scaler = torch.amp.GradScaler(device, growth_interval=2)
        model, optimizer, loader, scheduler = accelerator.prepare(
            model, optimizer, loader, scheduler
        )

        def train_on(batch):
            with accelerator.accumulate(model):
                accelerator.backward(model(batch).square().mean())
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            return accelerator.sync_gradients

    if option("resumable") is True:
        loader = ckptio.ResumableLoader(loader, seed=option("seed"))
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}
    return state | {"loader": loader, "rng": ckptio.RNGState(), "epoch": 0}, train_on


def train(framework, case, folder, *, resume=None, device="cpu"):
    """Run three epochs. The first run saves after each step and each epoch."""
    group = dist.group.WORLD if dist.is_initialized() else None
    # Fabric needs the same seed on all ranks to divide torchdata's sampler.
    by_rank = dist.get_rank() if group and (framework != "fabric" or "resumable" in case) else 0
    torch.manual_seed((0 if resume is None else 50) + by_rank)
    state, train_on = build(framework, case, device)
    options = {"keep_last": None, "process_group": group, "background": False}
    witnessing_all = mock.patch("ckptio._run.journal._WITNESSED_STEPS", 99)
    with witnessing_all, ckptio.CheckpointManager(folder, **options) as manager:
        number, seen = manager.restore(state, resume) or 0, []

        def save():
            nonlocal number
            number += 1
            if resume is None and state["epoch"] < 2:
                manager.save(number, state)

        while state["epoch"] < 3:
            for batch in state["loader"]:
                seen.append((batch[:, 0] * 10).round().int().tolist())
                if train_on(batch):
                    save()
            state["epoch"] += 1
            save()
        steps = manager.steps()
    names = "model", "optimizer", "scheduler", "scaler"
    return {name: state[name].state_dict() for name in names}, steps, seen


def inexact_steps(framework, case, folder, device="cpu"):
    """Return the steps from which a resume differs, and the batches of the first epoch."""
    expected, steps, seen = train(framework, case, folder, device=device)
    assert len(steps) >= 5
    inexact = [
        step
        for step in steps[len(steps) // 2 - 3 :][:5]  # Around the end of the first epoch.
        if differences(train(framework, case, folder, resume=step, device=device)[0], expected)
    ]
    return inexact, seen[: len(seen) // 3]


def check_same_as_bare(framework, case, device="cpu"):
    def run(case):
        torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)
        state, train_on = build(framework, case, device)
        for _ in range(3):
            for batch in state["loader"]:
                train_on(batch)
        return state["model"].state_dict(), torch.get_rng_state()

    assert not differences(run(case), run(case | {"resumable": "bare"}))


def check_warnings(case, folder, device="cpu"):
    """Check that in the first epoch, and just after it, exactly the inexact resumes warn."""
    expected, steps, _ = train("accelerate", case, folder, device=device)
    for step in steps[: len(steps) // 2 + 1]:
        is_exact = False
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", INEXACT)
            with contextlib.suppress(ValueError):  # A dispatcher refuses an empty loop.
                outcome = train("accelerate", case, folder, resume=step, device=device)[0]
                is_exact = not differences(outcome, expected)
        assert any(re.match(INEXACT, str(each.message)) for each in caught) != is_exact, step


def on_ranks(framework, folder):
    warnings.filterwarnings("error", f"{INEXACT}|.*(bit for bit|bit-identical)")
    for name, case in CASES.items():
        if name in ("resumable", "stateful, in order"):
            continue
        if framework == "fabric" and case.keys() & {"stream", "seedable", "kind", "accumulate"}:
            continue
        if (framework, name) == ("accelerate", "stateful, workers") and HAS_WORKERS_BUG:
            continue
        inexact, seen = inexact_steps(framework, case, Path(folder, name))
        assert inexact == [], name
        if name.startswith("resumable"):
            check_same_as_bare(framework, case)
        # The ranks divide each epoch, although their seeds differ.
        everyone = [None, None]
        dist.all_gather_object(everyone, [index for batch in seen for index in batch])
        assert {*everyone[0], *everyone[1]} == set(range(SAMPLES)), name
        assert len(everyone[0]) <= 8, name
    for name, case in DOUBTFUL.items() if framework == "accelerate" else ():
        check_warnings(case, Path(folder, name))


if __name__ == "__main__":
    join_ranks()
    on_ranks(*sys.argv[1:])
    leave_ranks()
