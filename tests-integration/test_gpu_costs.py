"""What the packages cost a GPU: syncs, contexts, and device and pinned memory."""

import gc
import itertools
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import ckptio
import ckptio.distributed
import schedcb
from statecache import StateCacher
from testkit.bench import extra_gpu_memory
from testkit.compare import assert_identical
from testkit.disk import Disk
from testkit.kill import join_ranks, leave_ranks, run_python, run_ranks
from testkit.simulated_cuda import counts

MB = 1 << 20


def make_state(layers=2, width=8, kind=torch.optim.AdamW, device="cuda", steps=1):
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers))).to(device)
    model[0].requires_grad_(False)
    optimizer = kind([each for each in model.parameters() if each.requires_grad])
    state = {"model": model, "optimizer": optimizer, "rng": ckptio.RNGState()}
    for _ in range(steps):
        train(state)
    return state


def train(state):
    weight = state["model"][0].weight
    state["model"](torch.randn(2, len(weight), device=weight.device)).sum().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()


def syncs_of(work):
    before = counts().syncs
    work()
    return counts().syncs - before


def with_manager(**options):
    def save(state, folder):
        with ckptio.CheckpointManager(folder, **options) as manager:
            manager.save(1, state)

    return save


SAVES = {
    "save": lambda state, folder: ckptio.save(state["model"].state_dict(), folder / "a"),
    "save_async": lambda state, at: ckptio.save_async(
        state["model"].state_dict(), at / "a"
    ).result(),
    "manager": with_manager(),
    "in the foreground": with_manager(background=False),
    "overlap": with_manager(overlap=True),
    "frozen_once": with_manager(frozen_once=True),
    "sharded": ckptio.distributed.save,
    "statecache": lambda state, folder: StateCacher().store("a", state["model"].state_dict()),
}


@pytest.mark.simulated
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.NAdam])
@pytest.mark.parametrize("overlap", [False, True])
def test_a_step_between_saves_has_no_sync(kind, overlap, tmp_path, monkeypatch):
    # The count is of the whole process, so leave out the thread that reads a witness's samples.
    monkeypatch.setattr("ckptio._run.resume_check.ResumeCheck._submit", lambda *args: None)
    state = make_state(kind=kind)
    schedule = schedcb.ExponentialLR(0.9, interval="step", warmup=2).attach(state["optimizer"])
    state |= {"schedule": schedule, "loader": ckptio.ResumableLoader(DataLoader(range(4)))}

    def epoch():
        for step, _ in enumerate(state["loader"], 2):
            train(state)
            assert not manager.should_save(step)

    with ckptio.CheckpointManager(tmp_path, save_every="1h", overlap=overlap) as manager:
        manager.save(1, state)
        manager.wait()
        assert syncs_of(epoch) == 0
        manager.restore(state)
        assert syncs_of(epoch) == 0


@pytest.mark.simulated
@pytest.mark.parametrize("way", SAVES)
def test_a_save_syncs_no_more_often_for_more_tensors(way, tmp_path):
    def syncs(layers):
        state = make_state(layers, width=80)
        for layer in state["model"][: layers // 2]:
            layer.requires_grad_(False)
        return syncs_of(lambda: SAVES[way](state, tmp_path / str(layers)))

    assert syncs(40) == syncs(4) <= 8


@pytest.mark.cuda
@pytest.mark.parametrize("way", SAVES)
def test_a_save_holds_no_second_copy_on_the_gpu(way, tmp_path):
    state = make_state(width=2048)
    # The checksums of frozen tensors need room for 4 Mi words and their factors, at any size.
    allowed = 100 * MB if way == "frozen_once" else MB
    assert extra_gpu_memory(lambda: SAVES[way](state, tmp_path)) <= allowed


@pytest.mark.cuda
@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("steps", [0, 1])
def test_a_restore_holds_no_second_copy_on_the_gpu(sharded, steps, tmp_path):
    saved = make_state(width=1024) | {"average": {"w": torch.randn(MB, device="cuda")}}
    live = make_state(width=1024, steps=steps) | {"average": {"w": torch.zeros(MB, device="cuda")}}
    SAVES["sharded" if sharded else "manager"](saved, tmp_path)
    restore = ckptio.distributed.restore if sharded else restore_with_manager
    new_moments = 0 if steps else 8 * MB
    assert extra_gpu_memory(lambda: restore(live, tmp_path)) < new_moments + MB
    assert_identical(live["optimizer"].state_dict(), saved["optimizer"].state_dict())
    assert_identical(live["average"], saved["average"])


def restore_with_manager(state, folder):
    ckptio.CheckpointManager(folder).restore(state)


@pytest.mark.cuda
def test_nor_does_a_restore_of_dtensors(tmp_path):
    assert "done" in run_ranks(1, __file__, "dtensors", tmp_path)[0]


def restore_dtensors(folder):
    from torch.distributed.tensor import DTensor, Shard

    def sharded_state(seed):
        torch.manual_seed(seed)
        weight = DTensor.from_local(torch.randn(MB, device="cuda"), mesh, [Shard(0)])
        model = nn.ParameterList([weight])
        optimizer = torch.optim.AdamW(model.parameters())
        model[0].grad = weight
        optimizer.step()
        optimizer.zero_grad()
        return {"model": model, "optimizer": optimizer}

    def values(state):
        weight = state["model"][0]
        return [each.to_local() for each in (weight, state["optimizer"].state[weight]["exp_avg"])]

    mesh = torch.distributed.DeviceMesh.from_group(dist.group.WORLD, "cuda")
    saved, live, fresh = sharded_state(0), sharded_state(1), sharded_state(2)
    fresh["optimizer"].state.clear()
    ckptio.distributed.save(saved, folder)
    assert extra_gpu_memory(lambda: ckptio.distributed.restore(live, folder)) < MB
    assert extra_gpu_memory(lambda: ckptio.distributed.restore(fresh, folder)) < 9 * MB
    for state in live, fresh:
        assert_identical(values(state), values(saved))
    print("done")


@pytest.mark.simulated
def test_a_manager_pins_one_snapshot_until_it_is_closed(tmp_path):
    state = {"w": torch.ones(4 * MB, device="cuda")}
    gc.collect()
    before = counts().pinned_bytes
    with ckptio.CheckpointManager(tmp_path) as manager:
        for step in 1, 2, 3:
            manager.save(step, state)
        assert 16 * MB < counts().pinned_bytes - before < 17 * MB
    assert counts().pinned_bytes == before


@pytest.mark.simulated
def test_a_rank_on_the_second_gpu_makes_no_context_on_the_first(tmp_path):
    assert "contexts: {1}" in run_python(__file__, "contexts", tmp_path)


def use_the_second_gpu(folder):
    torch.cuda.set_device(1)
    state = make_state(width=80)
    folders = (folder / str(number) for number in itertools.count())
    for save in SAVES.values():
        save(state, next(folders))
    restore_with_manager(state, folder / "2")
    ckptio.load(folder / "0" / "a")
    ckptio.release_buffers()
    print("contexts:", counts().contexts)


@pytest.mark.cuda
def test_a_trainers_background_save_leaves_nothing_on_the_gpu(tmp_path, monkeypatch):
    pytest.importorskip("accelerate")
    import transformers

    from ckptio.transformers import prepare_trainer
    from testkit import finetuning

    def experts():
        """`save_pretrained` converts the experts' weights, which makes copies of them."""
        sizes = {"hidden_size": 64, "intermediate_size": 1024, "num_hidden_layers": 1}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
        config = transformers.MixtralConfig(vocab_size=32, num_local_experts=4, **sizes, **heads)
        return transformers.MixtralForCausalLM._from_config(config, experts_implementation="eager")

    def measure(state, control):
        allocated.append(torch.cuda.memory_allocated())
        if state.global_step == 2:  # The save after step 2 is still being written.
            disk.is_free.set()

    allocated = []
    disk = Disk(monkeypatch.setattr)
    disk.only = "model.safetensors"
    disk.hold()
    callbacks = [finetuning.on(step_begin=measure)]
    options = {"model": experts, "callbacks": callbacks, "max_steps": 3, "save_steps": 2}
    gc.collect()
    prepare_trainer(finetuning.make_trainer(tmp_path, "cuda", **options)).train()
    assert allocated[2] - allocated[1] < MB // 4


if __name__ == "__main__":
    from pathlib import Path

    if sys.argv[1] == "contexts":
        use_the_second_gpu(Path(sys.argv[2]))
    else:
        join_ranks()
        restore_dtensors(Path(sys.argv[2]))
        leave_ranks()
