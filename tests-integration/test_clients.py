"""Real programs from other projects, with one of ours in the place of their own part."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ckptio
import schedcb
import statecache
from testkit.compare import assert_identical


@pytest.fixture
def loader():
    load_digits = pytest.importorskip("sklearn.datasets").load_digits
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    return DataLoader(TensorDataset(pixels[:600].float() / 16, labels[:600]), batch_size=50)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))


@pytest.mark.parametrize("in_memory", [True, False])
def test_monais_rate_finder_runs_on_our_cacher(in_memory, loader, device, tmp_path, monkeypatch):
    lr_finder = pytest.importorskip("monai.optimizers.lr_finder")

    def search_twice():
        model = network().to(device)
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)
        pixels, labels = (each.to(device) for each in next(iter(loader)))
        nn.functional.cross_entropy(model(pixels), labels).backward()
        optimizer.step()
        state = model.state_dict(), optimizer.state_dict()["state"]
        before, histories = copy.deepcopy(state), []
        finder = lr_finder.LearningRateFinder(
            model, optimizer, nn.CrossEntropyLoss(), device, in_memory, tmp_path, verbose=False
        )
        for _ in range(2):
            finder.range_test(loader, end_lr=1, num_iter=10)
            histories.append(copy.deepcopy(finder.history))
        return finder, histories, before, (model.state_dict(), optimizer.state_dict()["state"])

    _, (theirs, _), _, _ = search_twice()
    monkeypatch.setattr(lr_finder, "StateCacher", statecache.StateCacher)
    finder, histories, before, after = search_twice()
    assert len(finder.state_cacher) == 2
    assert len(theirs["loss"]) == 10
    assert histories == [theirs, theirs]
    assert_identical(after, before)


def test_poutyne_trains_the_same_with_our_schedules_as_with_its_own(loader, device):
    poutyne = pytest.importorskip("poutyne")

    def fit(library):
        model = poutyne.Model(network(), "adam", "cross_entropy", device=torch.device(device))
        callbacks = [
            library.StepLR(step_size=2, gamma=0.5),
            library.ReduceLROnPlateau(monitor="val_loss", patience=0, threshold=0.5),
        ]
        model.fit_generator(loader, loader, epochs=5, callbacks=callbacks, verbose=False)
        return model.network.state_dict(), model.optimizer.param_groups[0]["lr"]

    ours = fit(schedcb)
    assert_identical(ours, fit(poutyne))
    assert ours[1] < 1e-3 / 4


@pytest.mark.parametrize("load", [ckptio.load, torch.load])
def test_a_transformers_model_keeps_its_tied_weights(load, device, tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=5000, n_positions=16, n_embd=32, n_layer=2, n_head=2)
    model, other = (GPT2LMHeadModel(config).to(device).eval() for _ in range(2))
    with ckptio.CheckpointManager(tmp_path) as manager:
        manager.save(1, {"model": model})
        manager.restore({"model": other})
    size = sum(parameter.nbytes for parameter in model.parameters())
    assert (tmp_path / "step-000001.pt").stat().st_size < 1.1 * size

    saved = load(tmp_path / "step-000001.pt")["model"]
    assert saved["lm_head.weight"].data_ptr() == saved["transformer.wte.weight"].data_ptr()
    assert_identical(saved, model.state_dict())
    assert other.lm_head.weight is other.transformer.wte.weight
    tokens = torch.arange(16, device=device)[None]
    assert torch.equal(other(tokens).logits, model(tokens).logits)
