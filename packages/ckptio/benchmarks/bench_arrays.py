"""What a NumPy array in a manager's state costs, beside a tensor. Files go to $TMPDIR."""

import itertools
import os
import tempfile
from functools import partial
from pathlib import Path

import torch

import ckptio
from testkit.bench import Report, peak_anonymous_memory


def many_small(report, folder):
    """A replay buffer that keeps each transition by itself."""

    def save(state):
        manager.save(next(steps), state)

    steps = itertools.count(1)
    tensors = [(torch.rand(4), torch.rand(4), 1.0) for _ in range(10_000)]
    arrays = [(a.numpy().copy(), b.numpy().copy(), reward) for a, b, reward in tensors]
    contenders = {
        "tensor": partial(save, {"data": tensors}),
        "array": partial(save, {"data": arrays}),
    }
    with ckptio.CheckpointManager(folder, keep_last=1) as manager:
        times = report.race("20,000 of 16 bytes: pause", contenders, before=manager.wait)
    report.at_most("pause, in tensors", times["array"].wall / times["tensor"].wall, 1.2)


def main(folder):
    report = Report()
    many_small(report, folder / "small")
    states = {"tensor": {"data": torch.rand(75_000_000)}}
    states["array"] = {"data": states["tensor"]["data"].numpy().copy()}
    managers = {name: ckptio.CheckpointManager(folder / name, keep_last=1) for name in states}
    steps = itertools.count(1)

    def save(name):
        managers[name].save(next(steps), states[name])

    def restore(name):
        managers[name].restore(states[name])

    def settle():
        for manager in managers.values():
            manager.wait()

    def save_and_restore(name):
        save(name)
        restore(name)

    for title, job in ("pause", save), ("restore", restore):
        contenders = {name: partial(job, name) for name in states}
        times = report.race(f"300 MB: {title}", contenders, before=settle)
        report.at_most(f"{title}, in tensors", times["array"].wall / times["tensor"].wall, 1.2)
    amounts = {
        "peak memory": {n: peak_anonymous_memory(partial(save_and_restore, n)) for n in states},
        "file size": {n: os.path.getsize(m.path(m.steps()[-1])) for n, m in managers.items()},
    }
    for title, sizes in amounts.items():
        report.figures(f"300 MB: {title}", {n: f"{size / 1e6:.1f} MB" for n, size in sizes.items()})
        report.at_most(f"{title}, in tensors", sizes["array"] / sizes["tensor"], 1.2)
    for manager in managers.values():
        manager.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
