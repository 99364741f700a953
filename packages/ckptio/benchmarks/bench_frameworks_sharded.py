"""The pause of a save on two CPU ranks: the Trainer under FSDP2, and ModelParallelStrategy."""

import os
import random
import statistics
import tempfile
import time
from pathlib import Path

import lightning.pytorch as pl
import torch
import torch.distributed as dist
import transformers

from ckptio.lightning import CheckpointIO, ExactResume
from ckptio.transformers import prepare_trainer
from testkit.bench import GAP_SECONDS, Report, empty
from testkit.finetuning import fsdp_on_the_cpu, make_trainer, on
from testkit.kill import fork_ranks
from testkit.trainers import make_trainer as make_lightning_trainer
from testkit.trainers import sharded_strategy

SAVES, ROUNDS = 4, 2
WIDTH, LAYERS = 768, 6


class Stopwatch:
    """Times each save, from the end of its step to the beginning of the next."""

    def __init__(self):
        self.pauses, self._start = [], None

    def start(self, *args):
        time.sleep(GAP_SECONDS)
        dist.barrier()
        self._start = time.perf_counter()

    def stop(self, *args):
        if self._start is not None:
            self.pauses.append(time.perf_counter() - self._start)


def make_network():
    config = transformers.GPT2Config(
        n_embd=WIDTH, n_layer=LAYERS, vocab_size=32, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config)


def with_trainer(rank, folder, is_ours, state_dict_type):
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": "2"}
    watch = Stopwatch()
    trainer = make_trainer(
        folder,
        model=make_network,
        callbacks=[on(step_end=watch.start, step_begin=watch.stop)],
        max_steps=SAVES + 1,
        save_total_limit=2,
        **fsdp_on_the_cpu(state_dict_type),
    )
    (prepare_trainer(trainer) if is_ours else trainer).train()
    return watch.pauses


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = make_network()

    def training_step(self, batch):
        return self.network(batch, labels=batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def with_lightning(rank, folder, is_ours):
    watch, module = Stopwatch(), Module()
    callbacks = [
        pl.callbacks.LambdaCallback(
            on_train_batch_end=watch.start, on_train_batch_start=watch.stop
        ),
        pl.callbacks.ModelCheckpoint(folder, every_n_train_steps=1),
        *([ExactResume()] if is_ours else []),
    ]
    trainer = make_lightning_trainer(
        pl,
        "cpu",
        folder,
        callbacks,
        devices=2,
        max_steps=SAVES + 1,
        strategy=sharded_strategy("model parallel", module),
        plugins=[CheckpointIO(background=True)] if is_ours else [],
    )
    trainer.fit(module, torch.utils.data.DataLoader(torch.randint(32, (64, 6)), 2))
    return watch.pauses


SETUPS = {
    "the Trainer, FSDP2, sharded": (with_trainer, "SHARDED_STATE_DICT"),
    "the Trainer, FSDP2, full": (with_trainer, "FULL_STATE_DICT"),
    "Lightning, ModelParallelStrategy": (with_lightning,),
}


def main(folder):
    torch.set_num_threads(1)
    report, shuffler = Report(), random.Random(0)
    for title, (work, *more) in SETUPS.items():
        pauses = {"stock": [], "ckptio": []}
        for _ in range(ROUNDS):
            for name in shuffler.sample(list(pauses), 2):
                ranks = fork_ranks(2, work, folder, name == "ckptio", *more)
                pauses[name] += map(max, *(each[1:] for each in ranks))
                empty(folder)
        medians = {name: statistics.median(each) for name, each in pauses.items()}
        report.times(f"{title}: the pause of a later save", medians)
        report.at_most("over the stock pause", medians["ckptio"] / medians["stock"], 1 / 3)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
