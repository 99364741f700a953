"""A Lightning run with no randomness, which notes all that it does."""

import lightning.pytorch
import torch
from torch.utils.data import DataLoader

from testkit.trainers import make_trainer

DATA = torch.arange(48.0).view(12, 4).sin()


def plain_sgd(module):
    return torch.optim.SGD(module.parameters(), lr=0.05, momentum=0.5)


class _Noting:
    def training_step(self, batch, index):
        self.events.append(("train", self.current_epoch, index))
        for optimizer in self.trainer.optimizers[:1]:
            groups = [dict(group, params=None) for group in optimizer.param_groups]
            self.groups.append((self.current_epoch, groups))
        loss = self.loss(batch)
        self.log("loss", loss)
        self.log("mean_loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, index):
        if index == 0 and not self.trainer.sanity_checking:
            self.events.append(("validate", self.current_epoch))
        self.log_dict({"val_loss": self.loss(batch), "at": float(self.current_epoch)})

    def test_step(self, batch):
        self.log("test_loss", self.loss(batch))

    def on_train_epoch_start(self):
        self.events.append(("start", self.current_epoch))

    def on_train_epoch_end(self):
        self.events.append(("end", self.current_epoch))
        self.log("ended", float(self.current_epoch))

    def loss(self, batch):
        return (self.layer(batch) - batch.sum(1, keepdim=True)).square().mean()


def make_module(configure=plain_sgd, lib=lightning.pytorch, **methods):
    members = {"configure_optimizers": configure, **methods}
    module = type("Module", (_Noting, lib.LightningModule), members)()
    module.layer, module.events, module.groups = torch.nn.Linear(4, 1), [], []
    for parameter in module.parameters():
        torch.nn.init.constant_(parameter, 0.1)
    return module


def loader(batch_size=4):
    return DataLoader(DATA, batch_size=batch_size)


def trainer_with(*callbacks, lib=lightning.pytorch, root=None, device="cpu", **options):
    return make_trainer(lib, device, root, callbacks, **options)


def fit(*callbacks, module=None, batch_size=4, validates=True, ckpt_path=None, **options):
    """Fit for three epochs, of three batches by default, and return the Trainer."""
    trainer = trainer_with(*callbacks, **options)
    module = module or make_module(lib=options.get("lib", lightning.pytorch))
    trainer.fit(module, loader(batch_size), loader(6) if validates else [], ckpt_path=ckpt_path)
    return trainer
