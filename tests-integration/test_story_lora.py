"""A LoRA fine-tune on two ranks, with masking in its workers, ends bit-identical after SIGKILLs.

The test runs this file as a script: `python test_story_lora.py FOLDER KILLS`.
"""

import datetime
import os
import random
import re
import sys
import tempfile
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

import ckptio
import schedcb
from testkit.compare import assert_identical
from testkit.kill import run_python, run_through_kills

STEPS, ACCUMULATION, VOCABULARY, MASK = 40, 2, 64, 0


@pytest.mark.slow
def test_a_lora_fine_tune_ends_the_same_after_five_kills(tmp_path):
    pytest.importorskip("peft")
    output = run_python(__file__, tmp_path, 5)
    starts = [int(step) for step in re.findall(r"killed starts after step (\d+)", output)]
    assert len(starts) == 6
    assert len(set(starts)) > 3
    killed, calm = (
        torch.load(tmp_path / run / f"step-{STEPS:06d}.pt") for run in ("killed", "calm")
    )
    assert_identical(killed, calm)
    assert all(value.any() for name, value in calm["model"].items() if "lora_B" in name)


class Sentences(torch.utils.data.Dataset):
    def __len__(self):
        return 52  # An odd number of batches, so that steps reach across epochs.

    def __getitem__(self, index):
        tokens = torch.arange(index, index + 12) % (VOCABULARY - 1) + 1
        tokens[random.randrange(12)] = MASK
        return tokens


def collate(samples):
    tokens = torch.stack(samples)
    return {
        "input_ids": tokens.masked_fill(torch.rand(tokens.shape) < 0.15, MASK),
        "labels": tokens,
    }


def fine_tune(folder, tick):
    transformers.set_seed(0)
    config = transformers.GPT2Config(vocab_size=VOCABULARY, n_embd=32, n_layer=2, n_head=2)
    lora = peft.LoraConfig(target_modules=["c_attn"], lora_dropout=0.1, fan_in_fan_out=True)
    model = peft.get_peft_model(transformers.GPT2LMHeadModel(config), lora).bfloat16().train()
    model = torch.nn.parallel.DistributedDataParallel(model)
    transformers.set_seed(dist.get_rank())
    optimizer = torch.optim.NAdam([p for p in model.parameters() if p.requires_grad], lr=0.01)
    schedule = schedcb.CosineAnnealingLR(interval="step", warmup="10%")
    schedule.attach(optimizer, total_steps=STEPS)
    loader = ckptio.ResumableLoader(
        DataLoader(
            Sentences(),
            4,
            num_workers=2,
            collate_fn=collate,
            sampler=DistributedSampler(Sentences()),
        )
    )
    state = {"model": model, "optimizer": optimizer, "schedule": schedule, "loader": loader}
    state["rng"] = ckptio.RNGState()

    with ckptio.CheckpointManager(folder, process_group=dist.group.WORLD) as manager:
        step, batches = manager.restore(state) or 0, 0
        if dist.get_rank() == 0:
            print(f"{os.path.basename(folder)} starts after step {step}")
        while step < STEPS:
            for batch in loader:
                (model(**batch).loss / ACCUMULATION).backward()
                if (batches := batches + 1) % ACCUMULATION == 0:
                    optimizer.step()
                    optimizer.zero_grad()
                    manager.save(step := step + 1, state)
                    tick()
                    if step == STEPS:
                        break


def on_two_ranks(folder, tick):
    """Be rank 0, which writes. Rank 1 is forked, and ends when it loses its peer."""
    store = tempfile.mktemp(dir=os.path.dirname(folder))
    rank = int(os.fork() == 0)
    try:
        dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=60), 2, rank)
        fine_tune(folder, tick if rank == 0 else lambda: None)
        dist.barrier()
    finally:
        if rank:
            os._exit(0)


if __name__ == "__main__":
    import peft
    import transformers

    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    warnings.filterwarnings("error", category=UserWarning, module="__main__")
    torch.set_num_threads(1)
    transformers.GPT2LMHeadModel, torch.optim.SGD([torch.ones(1)])  # Import before the forks.
    root, kills = sys.argv[1:]
    if (calm := os.fork()) == 0:
        on_two_ranks(f"{root}/calm", lambda: None)
        os._exit(0)
    assert os.waitpid(calm, 0)[1] == 0
    options = {"kills": int(kills), "seed": 3, "most_ticks": 7, "within": 0.02}
    run_through_kills(lambda tick: on_two_ranks(f"{root}/killed", tick), **options)
    os._exit(0)  # gloo can hang in Python's teardown.
