"""A small Lightning run in which any slip in a resume changes the final weights.

It has dropout, shuffling, AdamW, a scheduler on each step, and a plateau scheduler whose count
moves at each of its steps. `lib` is `lightning.pytorch` or `pytorch_lightning`.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset


class _Regression:
    """The hooks of the module, apart from either namespace's base class."""

    log: Any
    hparams: Any
    network: nn.Module

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        loss = self._loss(batch)
        self.log("loss", loss)
        self.log("mean_loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch: torch.Tensor) -> None:
        self.log("val_loss", self._loss(batch), sync_dist=True)

    def on_train_epoch_start(self) -> None:
        torch.rand(1)  # So that a hook which is skipped or repeated shows.

    def on_train_epoch_end(self) -> None:
        torch.rand(2)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.network.parameters(), lr=0.05)
        decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(
            optimizer, factor=0.9, patience=0, threshold=0.99
        )
        return [optimizer], [
            {"scheduler": decay, "interval": "step"},
            {"scheduler": plateau, **{key: self.hparams[key] for key in ("monitor", "interval")}},
        ]

    def _loss(self, batch: torch.Tensor) -> torch.Tensor:
        return nn.functional.mse_loss(self.network(batch), batch.sum(1, keepdim=True))


def make_model(
    lib: Any, *, monitor: str = "val_loss", interval: str = "epoch", extra: object = None
) -> Any:
    """Build the module. Its plateau scheduler follows `monitor` at each `interval`."""
    model = type("Regression", (_Regression, lib.LightningModule), {})()
    model.network = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.3), nn.ReLU(), nn.Linear(16, 1))
    model.hparams.update(monitor=monitor, interval=interval, extra=extra)
    return model


class _Noisy(Dataset[torch.Tensor]):
    def __init__(self, data: torch.Tensor) -> None:
        self.data = data

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.data[index] + torch.rand(4)


class _Stream(IterableDataset[torch.Tensor]):
    def __init__(self, data: torch.Tensor) -> None:
        self.samples = _Noisy(data)

    def __iter__(self) -> Iterator[torch.Tensor]:
        return (self.samples[index] for index in torch.randperm(len(self.samples)).tolist())


def make_loader(
    *,
    shuffle: bool = True,
    stateful: bool = False,
    generator: bool = False,
    workers: int = 0,
    sampler: Any = None,
    resumable: str = "",
    persistent: bool = False,
) -> Any:
    """Build a loader of four batches, the last one short. `sampler` is called with the data.

    `resumable` is "noisy" or "stream", for a `ResumableLoader` over random samples.
    """
    kind: Any = DataLoader
    if stateful:
        import pytest  # Here, because child processes that need no torchdata import this module.

        kind = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    own = torch.Generator().manual_seed(torch.initial_seed()) if generator else None
    data = torch.arange(56.0).view(14, 4).sin()
    order = {"shuffle": shuffle} if sampler is None else {"sampler": sampler(data)}
    if resumable:
        import ckptio

        order = {} if resumable == "stream" else order
        noisy = _Stream(data) if resumable == "stream" else _Noisy(data)
        loader = DataLoader(noisy, 4, **order, num_workers=workers, persistent_workers=persistent)
        return ckptio.ResumableLoader(loader)
    return kind(data, 4, **order, generator=own, num_workers=workers, persistent_workers=persistent)


def make_trainer(
    lib: Any, device: str, root: Path, callbacks: Iterable[Any], **options: Any
) -> Any:
    """Build a quiet Trainer for three epochs, which saves only if a callback asks."""
    callbacks = list(callbacks)
    defaults = {
        "accelerator": device,
        "devices": 1,
        "max_epochs": 3,
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": any(isinstance(c, lib.callbacks.Checkpoint) for c in callbacks),
    }
    return lib.Trainer(default_root_dir=root, callbacks=callbacks, **defaults | options)


def sharded_strategy(kind: str, module: Any) -> Any:
    """Return the "fsdp" or "model parallel" strategy for two CPU ranks, and set up the module."""
    from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    class OnTheCpu(FSDPStrategy):
        def _setup_model(self, model: nn.Module) -> nn.Module:
            return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **self.kwargs)

    def configure_model(self: Any) -> None:
        fully_shard(self.network, mesh=self.device_mesh["data_parallel"])

    if kind == "fsdp":
        return OnTheCpu(state_dict_type="sharded")
    type(module).configure_model = configure_model
    return ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)


def outcome(trainer: Any) -> dict[str, Any]:
    """Return all that two equal runs have in common at their end."""
    return {
        "weights": trainer.lightning_module.state_dict(),
        "optimizer": trainer.optimizers[0].state_dict(),
        "schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
        "progress": (trainer.global_step, trainer.current_epoch),
    }
