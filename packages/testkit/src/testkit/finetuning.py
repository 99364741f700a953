"""A small run of transformers' Trainer, in which any slip in a resume changes the final weights.

It has dropout, shuffling, random samples, a random collator, AdamW and a linear schedule. An epoch
has seven batches, the last one short.
"""

import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.utils.data import Dataset, IterableDataset

from testkit.compare import local

ROWS = 13
TOKENS = 6
VOCABULARY = 32


class Rows(Dataset[dict[str, torch.Tensor]]):
    """Rows of tokens. `loaded` has the indices that this process has been asked for."""

    def __init__(self, *, is_random: bool = False, count: int = ROWS) -> None:
        self.is_random = is_random
        self.count = count
        self.loaded: list[int] = []

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        self.loaded.append(range(self.count)[index])
        tokens = (torch.arange(TOKENS) * (index + 1) + index) % VOCABULARY
        return {"input_ids": tokens.roll(random.randrange(TOKENS) if self.is_random else 0)}


class Stream(IterableDataset[dict[str, torch.Tensor]]):
    """The rows in a random order, with no length."""

    def __init__(self, count: int = ROWS) -> None:
        self.rows = Rows(is_random=True, count=count)

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        return (self.rows[index] for index in torch.randperm(len(self.rows)).tolist())


def collate(rows: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    tokens = torch.stack([row["input_ids"] for row in rows])
    return {"input_ids": tokens, "labels": tokens}


def collate_and_mask(rows: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    tokens = collate(rows)["labels"]
    return {"input_ids": tokens * (torch.rand(tokens.shape) > 0.2), "labels": tokens}


def make_model(width: int = 8) -> Any:
    library: Any = transformers
    sizes = {"n_embd": width, "n_layer": 1, "n_head": 2, "n_positions": TOKENS}
    config = library.GPT2Config(vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0, **sizes)
    return library.GPT2LMHeadModel(config)


class Plain(torch.nn.Module):
    """A model that is not one of transformers' own."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.BatchNorm1d(1), torch.nn.Linear(TOKENS, 1))

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": self.layers(input_ids[:, None].float()).square().mean()}


def make_trainer(
    folder: Path,
    device: str = "cpu",
    *,
    kind: Any = transformers.Trainer,
    model: Any = make_model,
    data: Any = None,
    is_random: bool = True,
    callbacks: Any = (),
    **arguments: Any,
) -> Any:
    """Build a quiet Trainer for two epochs, which saves after each step. `model` builds one."""
    library: Any = transformers
    library.logging.set_verbosity_error()
    library.logging.disable_progress_bar()
    library.set_seed(0)
    defaults = {
        "num_train_epochs": 2,
        "per_device_train_batch_size": 2,
        "learning_rate": 0.01,
        "save_steps": 1,
        "logging_steps": 3,
        "use_cpu": device == "cpu",
        "dataloader_pin_memory": device != "cpu",
        "disable_tqdm": True,
        "report_to": [],
    }
    is_seq2seq = issubclass(kind, library.Seq2SeqTrainer)
    settings = library.Seq2SeqTrainingArguments if is_seq2seq else library.TrainingArguments
    args = settings(str(folder), **defaults | arguments)
    args._n_gpu = min(args.n_gpu, 1)  # Or it would spread each batch over all the machine's GPUs.
    trainer = kind(
        model=model(),
        args=args,
        train_dataset=Rows(is_random=is_random) if data is None else data,
        eval_dataset=Rows(count=2),
        data_collator=collate_and_mask if is_random else collate,
        callbacks=list(callbacks),
    )
    trainer.remove_callback(library.PrinterCallback)
    return trainer


def fsdp_on_the_cpu(state_dict_type: str) -> dict[str, Any]:
    """Return the arguments for FSDP2, and make accelerate use it on CPU ranks from now on."""
    from accelerate import DistributedType, PartialState
    from accelerate.state import AcceleratorState

    stock = AcceleratorState.__init__

    def init(self: Any, *args: Any, fsdp_plugin: Any = None, **kwargs: Any) -> None:
        stock(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            self.distributed_type = DistributedType.FSDP
            self.fsdp_plugin = fsdp_plugin
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    AcceleratorState.__init__ = init
    return {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": state_dict_type}}


def on(**hooks: Any) -> Any:
    """Make a callback, as `on(step_end=lambda state, control: ...)`."""

    def method(hook: Any) -> Any:
        def call(self: object, args: object, state: object, control: object, **_: object) -> None:
            hook(state, control)

        return call

    methods = {f"on_{event}": method(hook) for event, hook in hooks.items()}
    return type("Hooks", (transformers.TrainerCallback,), methods)()


def outcome(trainer: Any) -> dict[str, Any]:
    """Return all that two equal runs have in common at their end."""
    names = "step", "loss", "eval_loss"
    history = [each for each in trainer.state.log_history if each.keys() & {"loss", "eval_loss"}]
    return {
        "weights": local(trainer.model.state_dict()),
        "optimizer": local(trainer.optimizer.state_dict()),
        "scheduler": trainer.lr_scheduler.state_dict(),
        "step": trainer.state.global_step,
        "history": [[entry.get(name) for name in names] for entry in history],
    }


def allow_loading_to_cpu_0() -> None:
    """On CPU ranks the stock Trainer loads to "cpu:0", which torch 2.6 does not know."""
    torch.serialization.register_package(
        1, lambda storage: None, lambda storage, place: storage if place == "cpu:0" else None
    )
