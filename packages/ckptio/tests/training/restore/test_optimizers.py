"""An optimizer gets back exactly the state that was saved, or the restore is refused."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn

import ckptio
from testkit.archives import rezip
from testkit.compare import assert_identical

needs_torchao = pytest.mark.skipif(torch.__version__ < "2.10", reason="torchao needs a newer torch")


class MasterWeights(torch.optim.Optimizer):
    """SGD on fp32 copies of the parameters, with state of every kind that torch would cast."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            fresh = {"master": p.float(), "count": [torch.tensor(1000)], "mode": "exact"}
            state = self.state[p] = self.state[p] or fresh
            state["count"][0] += 1
            p.copy_(state["master"].sub_(p.grad.float(), alpha=0.01))


class Wrapper:
    """Holds an optimizer, as a trainer object does."""

    def __init__(self, inner):
        self.parts = {"inner": inner}
        self.step, self.zero_grad = inner.step, inner.zero_grad

    def state_dict(self):
        return {"inner": self.parts["inner"].state_dict()}

    def load_state_dict(self, state):
        self.parts["inner"].load_state_dict(state["inner"])


def build(make_optimizer, device="cpu", dtype=torch.float32, seed=0, width=4):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(width, width), nn.Linear(width, width)).to(device, dtype)
    return {"model": model, "optimizer": make_optimizer(list(model.parameters()))}


def train(state, steps=3):
    weight = state["model"][0].weight
    inputs = torch.arange(2.0 * len(weight)).view(2, -1).sin().to(weight.device, weight.dtype)
    for _ in range(steps):
        state["optimizer"].zero_grad()
        state["model"](inputs).square().mean().backward()
        state["optimizer"].step()
    return state


def contents(state):
    return copy.deepcopy([each.state_dict() for each in state.values()])


@pytest.mark.compat
@pytest.mark.parametrize(
    "make",
    [torch.optim.NAdam, torch.optim.ASGD, MasterWeights, lambda p: Wrapper(MasterWeights(p))],
    ids=["NAdam", "ASGD", "master weights", "inside another object"],
)
def test_the_state_of_a_bf16_model_keeps_its_dtypes(make, run, device):
    run.save(straight := train(build(make, device, torch.bfloat16)))
    resumed = run.restore(build(make, device, torch.bfloat16, seed=1))
    assert_identical(contents(train(resumed, 20)), contents(train(straight, 20)))


def test_a_model_in_a_new_dtype_trains_on_and_is_reported_at_the_next_save(run, device):
    run.save(train(build(torch.optim.AdamW, device)))
    resumed = train(run.restore(build(torch.optim.AdamW, device, torch.bfloat16)))
    with pytest.warns(UserWarning, match=r"other dtypes for 0\.weight in state\['model'\]"):
        run.save(resumed)
    run.save(train(resumed))


@needs_torchao
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["AdamW8bit", "AdamW4bit"])
def test_a_quantized_optimizer_resumes(kind, run, device):
    make = getattr(pytest.importorskip("torchao.optim"), kind)
    with torch.compiler.set_stance("force_eager"):
        run.save(straight := train(build(make, device, torch.bfloat16, width=64)))
        resumed = run.restore(build(make, device, torch.bfloat16, seed=1, width=64))
        moments = [each["optimizer"].state_dict()["state"][0] for each in (resumed, straight)]
        assert type(moments[0]["exp_avg"]) is type(moments[1]["exp_avg"]) is not torch.Tensor
        assert_identical(
            train(resumed)["model"].state_dict(), train(straight)["model"].state_dict()
        )


@needs_torchao
@pytest.mark.slow
def test_int8_weights_are_restored(run, device):
    quantization = pytest.importorskip("torchao.quantization")

    def quantized(seed):
        model = build(list, device, seed=seed, width=32)["model"]
        quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
        return {"model": model}

    run.save(saved := quantized(0))
    inputs = torch.randn(2, 32, device=device)
    assert_identical(run.restore(quantized(1))["model"](inputs), saved["model"](inputs))


def swapped(*order):
    return lambda parameters: torch.optim.AdamW([parameters[index] for index in order])


@pytest.mark.parametrize(
    ("make", "match"),
    [
        (swapped(0, 1, 2), r"groups have \[3\] parameters, and the saved groups have \[4\]"),
        (lambda p: torch.optim.SGD(p, 0.1), r"needs the options \[.*'momentum'.*of another kind"),
    ],
    ids=["fewer", "another kind"],
)
def test_an_optimizer_that_does_not_fit_is_refused_before_the_model_changes(make, match, run):
    run.save(train(build(torch.optim.AdamW)))
    before = contents(state := build(make, seed=1))
    with pytest.raises(ValueError, match=rf"model\.pt.*state\['optimizer'\]: .*{match}"):
        run.restore(state)
    assert_identical(contents(state), before)


@pytest.mark.parametrize("order", [(1, 0, 2, 3), (2, 1, 0, 3)], ids=["other", "equal shapes"])
def test_the_state_follows_its_parameters_into_another_order(order, run):
    run.save(straight := train(build(torch.optim.AdamW)))
    resumed = run.restore(build(swapped(*order), seed=1))
    assert_identical(contents(train(resumed))[0], contents(train(straight))[0])


def test_a_parameter_that_has_moved_to_another_group_is_refused(run):
    def grouped(*groups):
        return lambda p: torch.optim.AdamW([{"params": [p[n] for n in each]} for each in groups])

    run.save(train(build(grouped((0, 1), (2, 3)))))
    with pytest.raises(ValueError, match=r"parameter 0 was model\.0\.weight"):
        run.restore(build(grouped((2, 1), (0, 3))))


def test_shapes_are_compared_when_the_model_is_not_in_the_state(run):
    run.save({"optimizer": train(build(torch.optim.AdamW))["optimizer"]})
    with pytest.raises(ValueError, match=r"parameter 0 is \(4,\), and was \(4, 4\)"):
        run.restore({"optimizer": build(swapped(1, 0, 2, 3))["optimizer"]})


def adafactor(parameters):
    return pytest.importorskip("transformers.optimization").Adafactor(parameters)


@pytest.mark.parametrize("has_record", [True, False], ids=["today's file", "0.1.0's file"])
@pytest.mark.parametrize("make", [torch.optim.AdamW, torch.optim.Adafactor, adafactor])
def test_factored_states_load_and_a_new_order_is_followed_or_refused(make, has_record, path):
    with ckptio.CheckpointManager(path) as manager:
        manager.save(1, saved := train(build(make)))
        if not has_record:
            rezip(Path(manager.path(1)), lambda records: records.pop("ckptio/optimizers.json"))
        manager.restore(resumed := build(make, seed=1))
        assert_identical(contents(resumed), contents(saved))
        turned = build(lambda parameters: make(parameters[::-1]))
        if has_record:
            manager.restore(turned)
            assert_identical(contents(train(turned))[0], contents(train(saved))[0])
        elif make is not adafactor:  # Its shapes alone don't show the order.
            with pytest.raises(ValueError, match="its parameter 0"):
                manager.restore(turned)


def test_a_state_from_an_older_torch_with_an_option_of_the_users_loads(run):
    saved = train(build(torch.optim.AdamW))
    group = saved["optimizer"].param_groups[0]
    group["lr_scale"] = 2
    del group["differentiable"]
    run.save(saved)
    assert run.restore(build(torch.optim.AdamW))["optimizer"].param_groups[0]["lr_scale"] == 2


@pytest.mark.compat
def test_a_hook_that_rearranges_the_state_is_left_to_do_so(run):
    def reverse(optimizer, state):
        return state | {"state": {3 - n: value for n, value in state["state"].items()}}

    run.save(straight := train(build(torch.optim.AdamW)))
    resumed = build(swapped(3, 2, 1, 0), seed=1)
    resumed["optimizer"].register_load_state_dict_pre_hook(reverse)
    assert_identical(contents(train(run.restore(resumed)))[0], contents(train(straight))[0])


def test_inference_mode_around_a_save_or_a_restore_does_no_harm(run, device):
    straight = train(build(torch.optim.AdamW, device, width=300))
    with torch.inference_mode():
        run.save(straight)
    run.save(train(straight))
    resumed = build(torch.optim.AdamW, device, seed=1, width=300)
    with torch.inference_mode():
        run.restore(resumed)
    assert_identical(contents(train(resumed)), contents(train(straight)))


@pytest.mark.cuda
def test_the_tensors_that_a_cuda_graph_holds_get_the_saved_values(device, run):
    def stepped(seed):
        rate = torch.tensor(0.01 * seed, device=device)
        state = build(lambda p: torch.optim.AdamW(p, rate, fused=True), device, seed=seed)
        for _ in range(seed):
            state["model"](torch.randn(4, device=device)).sum().backward()
            state["optimizer"].step()
        return state

    def tensors(optimizer):
        moments = (each for state in optimizer.state.values() for each in state.values())
        return [optimizer.param_groups[0]["lr"], *moments]

    run.save(saved := stepped(1))
    held = tensors((live := stepped(2))["optimizer"])
    run.restore(live)
    assert list(map(id, tensors(live["optimizer"]))) == list(map(id, held))
    assert_identical(held, tensors(saved["optimizer"]))


@pytest.mark.cuda
def test_groups_that_share_one_rate_get_their_own_saved_ones(device, run):
    def state(*rates):
        groups = [{"params": [torch.ones(1, device=device)], "lr": rate} for rate in rates]
        return {"optimizer": torch.optim.SGD(groups)}

    one, two, shared = (torch.tensor(rate, device=device) for rate in (1.0, 2.0, 3.0))
    run.save(state(one, two))
    restored = run.restore(state(shared, shared))["optimizer"]
    assert [group["lr"].item() for group in restored.param_groups] == [1, 2]
