"""What a kill, a flipped bit and a mid-epoch resume do to ckptio and to its peers.

Nothing is timed. Each peer runs with its defaults.
"""

import logging
import multiprocessing
import os
import resource
import signal
import tempfile
import warnings
from pathlib import Path

import lightning
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, Dataset

import ckptio
from testkit.bench import Report

SIZE = 500_000


class Noisy(Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return {"x": torch.rand(()) + index}


class Model(lightning.LightningModule):
    def __init__(self, value=0.0):
        super().__init__()
        self.w = torch.nn.Parameter(torch.full((SIZE,), value))

    def forward(self, x):
        return {"loss": (self.w.mean() - x).square().mean()}

    def training_step(self, batch):
        return self(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1000)


def lightning_trainer(folder, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(accelerator="cpu", default_root_dir=folder, **quiet, **options)


def stock_trainer(model, folder, **options):
    arguments = transformers.TrainingArguments(
        folder, use_cpu=True, per_device_train_batch_size=2, disable_tqdm=True, **options
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=Noisy())
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def save_with_lightning(model, folder):
    (trainer := lightning_trainer(folder)).strategy.connect(model)
    trainer.save_checkpoint(folder / "a")


def save_with_trainer(model, folder):
    steps = len(list(folder.glob("checkpoint-*"))) + 1
    stock_trainer(model, folder, max_steps=steps, learning_rate=0.0).train()


def load_with_trainer(folder):
    trainer = stock_trainer(Model(), folder, max_steps=3, learning_rate=0.0, save_strategy="no")
    trainer.train(resume_from_checkpoint=True)
    return trainer.model.w


def load_with_dcp(folder):
    dcp.load(state := Model().state_dict(), checkpoint_id=folder)
    return state["w"]


# How each saves a model into a folder, and how it gets the weight back.
SAVERS = {
    "ckptio": (
        lambda model, folder: ckptio.save(model.state_dict(), folder / "a"),
        lambda folder: ckptio.load(folder / "a")["w"],
    ),
    "torch.save": (
        lambda model, folder: torch.save(model.state_dict(), folder / "a"),
        lambda folder: torch.load(folder / "a")["w"],
    ),
    "Lightning": (save_with_lightning, lambda folder: Model.load_from_checkpoint(folder / "a").w),
    "transformers' Trainer": (save_with_trainer, load_with_trainer),
    "torch.distributed.checkpoint": (
        lambda model, folder: dcp.save(model.state_dict(), checkpoint_id=folder),
        load_with_dcp,
    ),
    "safetensors": (
        lambda model, folder: safetensors.torch.save_file(model.state_dict(), folder / "a"),
        lambda folder: safetensors.torch.load_file(folder / "a")["w"],
    ),
}


def outcome(load, source):
    try:
        return "loads the saved weights" if load(source).eq(1).all() else "loads wrong weights"
    except (Exception, dcp.CheckpointException) as error:
        return f"raises {type(error).__name__}"


def largest_file(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and "optimizer" not in path.name]
    return max(files, key=os.path.getsize)


def after_a_kill(save, load, folder):
    def save_and_die():
        """Have the kernel kill this process once a file reaches a quarter of the weights' size."""
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (SIZE, SIZE))
        save(Model(2.0), folder)

    (child := multiprocessing.get_context("fork").Process(target=save_and_die)).start()
    child.join()
    assert child.exitcode == -signal.SIGXFSZ
    return outcome(load, folder)


def after_a_flipped_bit(save, load, folder):
    data = bytearray((path := largest_file(folder)).read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    return outcome(load, folder)


def train_with_ckptio(folder, resumes):
    model, loader = Model(), ckptio.ResumableLoader(DataLoader(Noisy(), 2, shuffle=True))
    optimizer = model.configure_optimizers()
    state = {"model": model, "optimizer": optimizer, "loader": loader, "rng": ckptio.RNGState()}
    with ckptio.CheckpointManager(folder) as manager:
        for step, batch in enumerate(loader, 1 + (manager.restore(state) or 0)):
            optimizer.zero_grad()
            model.training_step(batch).backward()
            optimizer.step()
            if step == 3:
                manager.save(step, state)
    return model.w


def train_with_lightning(folder, resumes):
    saving = ModelCheckpoint(folder, "{step}", every_n_train_steps=3, save_top_k=-1)
    trainer = lightning_trainer(folder, max_epochs=1, callbacks=[saving])
    path = folder / "step=3.ckpt" if resumes else None
    trainer.fit(model := Model(), DataLoader(Noisy(), 2, shuffle=True), ckpt_path=path)
    return model.w


def train_with_trainer(folder, resumes):
    options = {"num_train_epochs": 1, "save_steps": 3, "dataloader_num_workers": 2}
    trainer = stock_trainer(Model(), folder, **options)
    trainer.train(resume_from_checkpoint=resumes and str(folder / "checkpoint-3"))
    return trainer.model.w


def main():
    report = Report()
    torch.set_num_threads(1)  # A thread pool would not survive the fork.
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for title, trial in {
        "After a kill during the next save": after_a_kill,
        "After one bit of the weights has flipped": after_a_flipped_bit,
    }.items():
        outcomes = {}
        for name, (save, load) in SAVERS.items():
            with tempfile.TemporaryDirectory() as folder:
                save(Model(1.0), Path(folder))
                assert load(Path(folder)).eq(1).all()
                outcomes[name] = trial(save, load, Path(folder))
        report.figures(title, outcomes)

    outcomes = {}
    for name, train in {
        "ckptio": train_with_ckptio,
        "Lightning": train_with_lightning,
        "transformers' Trainer": train_with_trainer,
    }.items():
        with tempfile.TemporaryDirectory() as folder:
            weights = []
            for resumes in False, True:
                torch.manual_seed(0)
                weights.append(train(Path(folder), resumes))
            outcomes[name] = "exact" if torch.equal(*weights) else "differs"
    report.figures("A resume in mid-epoch, with random samples", outcomes)


if __name__ == "__main__":
    main()
