"""`ExactResume` restores what a fit has changed outside the module's `state_dict`."""

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

from ckptio.lightning import ExactResume
from testkit.compare import assert_identical
from testkit.trainers import make_loader, make_trainer

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore:.*LeafSpec", "error:.*is not the old run"
)


class Transfer(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8))
        self.dropout, self.head = nn.Dropout(0.3), nn.Linear(8, 1)

    def training_step(self, batch):
        if self.global_step == 5:
            self.dropout.eval()
        return self.head(self.dropout(self.backbone(batch))).square().mean()

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.AdamW(self.head.parameters(), lr=0.05)


@pytest.fixture
def fit(device, path):
    def fit(model=None, *, resume=None, unfreezes=True, saving=None, **options):
        pl.seed_everything(int(bool(resume)), verbose=False)
        callbacks = [ExactResume()]
        if unfreezes:
            callbacks.insert(0, pl.callbacks.BackboneFinetuning(1, train_bn=False))
        if saving is not None:
            callbacks += [
                pl.callbacks.ModelCheckpoint(path.parent, "{step}", save_top_k=-1, **saving)
            ]
        trainer = make_trainer(pl, device, path.parent, callbacks, **{"max_epochs": 4} | options)
        loaders = make_loader(resumable="noisy"), make_loader(shuffle=False)
        file = resume and path.with_name(f"step={resume}.ckpt")
        trainer.fit(model := model or Transfer(), *loaders, ckpt_path=file)
        return model.state_dict(), trainer.optimizers[0].state_dict()

    return fit


@pytest.mark.parametrize(
    ("saving", "step"),
    [({}, 4), ({"save_on_train_epoch_end": False}, 8), ({"every_n_train_steps": 7}, 7)],
)
def test_a_resume_past_the_unfreezing_is_exact_and_so_is_the_next(saving, step, fit, path):
    expected = fit(saving=saving)
    assert_identical(fit(resume=step), expected)
    path.with_name(f"step={2 * step if step < 8 else 12}.ckpt").unlink()
    fit(resume=step, saving=saving)
    assert_identical(fit(resume=2 * step if step < 8 else 12), expected)


def test_flags_that_the_user_changed_between_runs_stay(fit):
    (first := Transfer()).backbone.requires_grad_(False)
    fit(first, unfreezes=False, saving={}, max_epochs=2)
    (second := Transfer()).head.bias.requires_grad_(False)
    second.backbone.eval()
    fit(second, unfreezes=False, resume=8)
    assert [each.requires_grad for each in second.parameters()] == [True] * 5 + [False]
    assert (second.backbone.training, second.dropout.training) == (False, False)


class Counting(torch.optim.SGD):
    """It keeps state in other dtypes than the parameters', as 8-bit and mixed optimizers do."""

    def step(self, closure):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state["sum"] = state.get("sum", 0) + parameter.detach().double() / 3
            state["codes"] = torch.ones_like(parameter, dtype=torch.uint8)
        return super().step(closure)


def test_an_optimizers_state_keeps_its_dtypes(fit):
    def model():
        torch.manual_seed(0)
        module = Transfer()
        module.configure_optimizers = lambda: Counting(module.parameters(), lr=0.01)
        return module

    expected = fit(model(), unfreezes=False, saving={})
    assert_identical(fit(model(), unfreezes=False, resume=8), expected)


def test_a_module_in_a_new_dtype_gets_its_optimizers_state_cast(fit):
    fit(unfreezes=False, saving={}, max_epochs=1)
    _, optimizer = fit(unfreezes=False, resume=4, precision="64-true")
    assert optimizer["state"][0]["exp_avg"].dtype == torch.float64


def test_without_exact_resume_a_resumable_loader_gives_whole_epochs(device, tmp_path):
    trainer = make_trainer(pl, device, tmp_path, [])
    trainer.fit(Transfer(), loader := make_loader(resumable="noisy"))
    assert (trainer.global_step, loader.epoch) == (12, 2)
