"""What a witnessed step costs, and how far rounding alone moves a witness."""

import statistics
import tempfile
import time

import torch
import transformers

import ckptio
from ckptio._state.witness.judging import relative_error
from ckptio._state.witness.recording import STEPS, Recorder, Subject, Witness
from testkit.bench import Report


def gpt2():
    return transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2").train()


def cost(report):
    """Time the hooks alone, inside real steps. A whole step varies by more than they take."""
    model, seconds = gpt2(), {"start": 0.0, "total": 0.0}
    optimizer = torch.optim.AdamW(model.parameters())

    def start(*args):
        seconds["start"] = time.perf_counter()

    def stop(*args):
        seconds["total"] += time.perf_counter() - seconds["start"]

    state, times = {"model": model, "optimizer": optimizer}, {True: [], False: []}
    with tempfile.TemporaryDirectory() as name, ckptio.CheckpointManager(name) as manager:
        optimizer.register_step_pre_hook(start)
        optimizer.register_step_post_hook(start)
        manager.restore(state)
        optimizer.register_step_pre_hook(stop)
        optimizer.register_step_post_hook(stop)
        for step in range(1, 8 * STEPS + 1):
            tokens, seconds["total"] = torch.randint(50_000, (1, 32)), 0.0
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            times[(step - 1) // STEPS % 2 == 1].append(seconds["total"])
            if step % (2 * STEPS) == STEPS:
                manager.save(step, state)
                manager.wait()
    witnessed, other = (statistics.mean(times[each][STEPS:]) * 1000 for each in (True, False))
    figures = {"a witnessed step": f"{witnessed:.2f} ms", "any other": f"{other:.2f} ms"}
    report.figures("GPT-2 with AdamW: the time in the optimizer's hooks", figures)
    report.at_most("milliseconds more", witnessed - other, 2)


def convnet():
    blocks = (
        (torch.nn.LazyConv2d(32, 3), torch.nn.BatchNorm2d(32), torch.nn.ReLU()) for _ in range(6)
    )
    return torch.nn.Sequential(*(layer for each in blocks for layer in each))


def steps_of(build, precision, threads, data):
    """Take three steps on one thread, and witness the next ones."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = build().to(torch.bfloat16 if precision == "bf16" else torch.float32)

    def loss():
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16 autocast"):
            if build is gpt2:
                tokens = torch.randint(2000, (1, 32))
                return model(tokens, labels=tokens).loss
            images = torch.randn(16, 3, 20, 20).to(model[1].weight.dtype)
            return (model(images).float() - images.mean()).square().mean()

    loss()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    witness, recorder = Witness(Subject([optimizer], [], dict), lambda _: None), Recorder()
    for step in range(-3, STEPS):
        if step == 0:
            torch.set_num_threads(threads)
            torch.manual_seed(data)
            recorder.start(witness)
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [each["gradient"] for each in witness.as_data()["steps"]]


def rounding(report):
    for build in convnet, gpt2:
        figures = {}
        for precision in "fp32", "bf16 autocast", "bf16":
            old = steps_of(build, precision, threads=1, data=1)
            figures[f"{precision}, other threads"] = map(
                relative_error, old, steps_of(build, precision, threads=3, data=1)
            )
        figures["bf16, other batches"] = map(
            relative_error, old, steps_of(build, "bf16", 1, data=2)
        )
        rows = {name: " ".join(f"{x:.1g}" for x in each) for name, each in figures.items()}
        report.figures(f"{build.__name__}: the relative error of each step's gradients", rows)


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    cost(report := Report())
    rounding(report)
