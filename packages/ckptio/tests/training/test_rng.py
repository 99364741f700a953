"""`RNGState` puts every generator back."""

import random
import types

import numpy as np
import pytest
import torch

import ckptio
from testkit.compare import assert_identical
from testkit.kill import run_python

BIT_GENERATORS = [np.random.PCG64, np.random.MT19937, np.random.Philox, np.random.SFC64]


def make_generators(device, seed):
    return [
        torch.Generator(device).manual_seed(seed),
        random.Random(seed),
        np.random.RandomState(seed),
        *(np.random.Generator(kind(seed)) for kind in BIT_GENERATORS),
    ]


def draw(device, torch_generator, python_generator, *numpy_generators):
    # Single normal draws, as they leave a cached second value in the state.
    return [
        *(source.gauss(0, 1) for source in (random, python_generator)),
        *(float(source.normal()) for source in (np.random, *numpy_generators)),
        torch.randn(1),
        torch.randn(3, device=device),
        torch.randn(3, device=device, generator=torch_generator),
    ]


def test_every_generator_continues_from_a_weights_only_file(device, path):
    generators = make_generators(device, 1)
    draw(device, *generators)
    ckptio.save(ckptio.RNGState(*generators).state_dict(), path)
    expected = [draw(device, *generators) for _ in range(3)]
    generators = make_generators(device, 2)
    ckptio.RNGState(*generators).load_state_dict(torch.load(path, device, weights_only=True))
    assert_identical([draw(device, *generators) for _ in range(3)], expected)


def test_a_new_process_continues_whatever_it_seeded_first(device, path):
    torch.rand(1, device=device)
    ckptio.save(ckptio.RNGState().state_dict(), path)
    script = f"""
import ckptio, random, sys, torch
torch.manual_seed(5)
ckptio.RNGState().load_state_dict(ckptio.load(sys.argv[1]))
import numpy
print(random.random(), numpy.random.rand(), torch.rand(1, device={device!r}).item())
"""
    expected = f"{random.random()} {np.random.rand()} {torch.rand(1, device=device).item()}"
    assert expected in run_python("-c", script, path)


def test_taking_the_state_does_not_start_cuda():
    script = "import ckptio; print('cuda:', ckptio.RNGState().state_dict()['cuda'])"
    assert "cuda: []" in run_python("-c", script)


@pytest.mark.parametrize("generators", [(), (random.Random(),), (torch.Generator(),) * 2])
def test_other_generators_are_refused_before_anything_changes(generators):
    saved = ckptio.RNGState(torch.Generator()).state_dict()
    torch.rand(1)
    before = ckptio.RNGState().state_dict()
    with pytest.raises(ValueError, match="same ones, in the same order"):
        ckptio.RNGState(*generators).load_state_dict(saved)
    assert_identical(ckptio.RNGState().state_dict(), before)


def test_what_is_no_generator_or_no_state_is_refused():
    for value in 42, None, random.SystemRandom():
        with pytest.raises(TypeError, match=type(value).__name__):
            ckptio.RNGState(value)
    with pytest.raises(ValueError, match=r"version 2.*upgrade"):
        ckptio.RNGState().load_state_dict(ckptio.RNGState().state_dict() | {"version": 2})


def test_state_for_more_gpus_than_are_here_warns(device):
    torch.rand(1, device=device)
    saved = ckptio.RNGState().state_dict()
    saved.pop("cuda_use", None)  # As 0.2.0 wrote it.
    saved["cuda"] = [*saved["cuda"], torch.zeros(16, dtype=torch.uint8)]
    if len(saved["cuda"]) <= torch.cuda.device_count():
        saved["cuda"] *= torch.cuda.device_count() + 1
    with pytest.warns(UserWarning, match="may not continue bit for bit"):
        ckptio.RNGState().load_state_dict(saved)


def test_another_accelerator_is_covered_once_it_is_in_use(monkeypatch):
    generators = [torch.Generator().manual_seed(seed) for seed in (1, 2)]
    backend = types.SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: False,
        device_count=lambda: len(generators),
        get_rng_state=lambda index: generators[index].get_state(),
        set_rng_state=lambda state, index: generators[index].set_state(state),
    )
    for name in vars(backend):  # The stand-in has only what the real backend has.
        assert callable(getattr(torch.xpu, name))
        monkeypatch.setattr(torch.xpu, name, lambda *args, name=name: getattr(backend, name)(*args))
    monkeypatch.setattr(torch.xpu, "init", lambda: None)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("xpu"))
    assert "devices" not in ckptio.RNGState().state_dict()
    backend.is_initialized = lambda: True
    state = ckptio.RNGState().state_dict()
    expected = [torch.rand(2, generator=each) for each in generators]
    ckptio.RNGState().load_state_dict(state)
    assert_identical([torch.rand(2, generator=each) for each in generators], expected)
    generators.pop()
    with pytest.warns(UserWarning, match="2 XPU devices, and 1 are visible"):
        ckptio.RNGState().load_state_dict(state)
