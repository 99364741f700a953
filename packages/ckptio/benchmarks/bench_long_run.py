"""What a long run's features cost: many steps kept, `should_save`, the command, frozen weights."""

import contextlib
import itertools
import statistics
import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import peft
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

import ckptio
from testkit import workloads
from testkit.bench import Report
from testkit.kill import join_ranks, leave_ranks, run_python, run_ranks
from testkit.s3 import S3Server


def steps_kept(report, folder):
    times, state = {}, {"w": torch.ones(100)}
    with ckptio.CheckpointManager(folder / "kept", keep_every=1, background=False) as manager:
        for step in range(1, 5001):
            started = time.perf_counter()
            manager.save(step, state)
            times[step] = time.perf_counter() - started
    few, many = (statistics.median(times[n] for n in range(end - 40, end)) for end in (50, 5000))
    rows = {"50 steps kept": f"{few * 1e3:.2f} ms", "5,000 steps kept": f"{many * 1e3:.2f} ms"}
    report.figures("A small save, synced, back to back", rows)
    report.at_most("time at 5,000 steps over that at 50", many / few, 2)


def microseconds_to_ask(folder, **options):
    steps = itertools.count(1)
    with ckptio.CheckpointManager(
        folder, save_every="10min", keep_every=1000, **options
    ) as manager:
        return min(timeit.repeat(lambda: manager.should_save(next(steps)), number=10_000)) * 100


def asking(report, folder):
    alone = microseconds_to_ask(folder)
    together = float(run_ranks(2, __file__, folder)[0].split()[-1])
    report.figures(
        "should_save", {"one process": f"{alone:.1f} us", "2 ranks": f"{together:.1f} us"}
    )


def lora(report, title, place, device="cpu"):
    """Time whole saves, each to its commit."""
    base = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    model = peft.get_peft_model(base, peft.LoraConfig(fan_in_fan_out=True)).to(device)
    trained = torch.nn.ParameterList(each for each in model.parameters() if each.requires_grad)
    state, steps = workloads.with_adamw(trained) | {"model": model}, itertools.count(1)

    def save(manager):
        manager.save(next(steps), state)
        manager.wait()

    with contextlib.ExitStack() as stack:
        whole, once = (
            stack.enter_context(ckptio.CheckpointManager(f"{place}/{name}", frozen_once=is_on))
            for name, is_on in (("whole", False), ("once", True))
        )
        contenders = {"whole": partial(save, whole), "frozen_once=True": partial(save, once)}
        contenders["reading the weights once"] = lambda: [p.data.sum() for p in model.parameters()]
        times = report.race(f"A LoRA step of distilgpt2, {title}: a save to its end", contenders)
    report.at_least("times faster", times["whole"].wall / times["frozen_once=True"].wall, 10)
    size = ckptio.get_filesystem(place).size(once.path(once.steps()[-1]))
    needed = 3 * sum(each.nbytes for each in trained)
    report.at_most("bytes, over the adapter's and its moments'", size / needed, 1.1)


def command(report, folder):
    with ckptio.CheckpointManager(folder / "listed") as manager:
        manager.save(1, {})
    commands = {"--help": ["--help"], "ls": ["ls", folder / "listed"]}
    commands["inspect, which imports torch"] = ["inspect", folder / "listed"]
    jobs = {name: partial(run_python, "-m", "ckptio", *words) for name, words in commands.items()}
    report.times("The command", {n: min(timeit.repeat(job, number=1)) for n, job in jobs.items()})


def main():
    report = Report()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        steps_kept(report, folder)
        asking(report, folder)
        command(report, folder)
        lora(report, "to the disk", str(folder / "lora"))
        if S3Server.is_installed():
            with S3Server(folder / "s3") as server:
                lora(report, "to MinIO", server.new_bucket())


if __name__ == "__main__":
    if sys.argv[1:]:
        join_ranks()
        print(microseconds_to_ask(sys.argv[1], process_group=dist.group.WORLD), flush=True)
        leave_ranks()
    main()
