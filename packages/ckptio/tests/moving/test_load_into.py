"""`load_into` fills a live object from any checkpoint, or changes nothing."""

import argparse
import copy
import json
import pickle
import warnings

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

import ckptio
import ckptio.distributed
from testkit.compare import assert_identical

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


def make_model(seed=0, device="cpu", classes=4):
    torch.manual_seed(seed)
    with torch.device(device):
        layers = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, classes)
    return nn.Sequential(*layers)


def trained(device="cpu"):
    model = make_model(device=device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.5)
    model(torch.randn(3, 4, device=device)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def as_folder(tensors, folder, save=safetensors.torch.save_file, stem="model.safetensors"):
    folder.mkdir()
    weight_map = {name: f"part-{number % 2}" for number, name in enumerate(tensors)}
    for file in set(weight_map.values()):
        save({n: tensors[n] for n in tensors if weight_map[n] == file}, folder / file)
    (folder / f"{stem}.index.json").write_text(json.dumps({"weight_map": weight_map}))


def with_manager(state, path, **options):
    with ckptio.CheckpointManager(path, **options) as manager:
        manager.save(7, state)


def frozen(model):
    model = copy.deepcopy(model)
    model[0].requires_grad_(False)
    return model


WRITERS = {
    "torch": lambda model, path: torch.save(model.state_dict(), path),
    "legacy": lambda model, path: torch.save(
        model.state_dict(), path, _use_new_zipfile_serialization=False
    ),
    "lightning": lambda model, path: torch.save(
        {"state_dict": model.state_dict(), "hyper_parameters": argparse.Namespace(a=1)}, path
    ),
    "ddp and compile": lambda model, path: torch.save(
        {f"module._orig_mod.{key}": each for key, each in model.state_dict().items()}, path
    ),
    "safetensors": lambda model, path: safetensors.torch.save_file(model.state_dict(), path),
    "hugging face": lambda model, path: as_folder(model.state_dict(), path),
    "hugging face, bin": lambda model, path: as_folder(
        model.state_dict(), path, torch.save, "pytorch_model.bin"
    ),
    "dcp": lambda model, path: dcp.save({"model": model.state_dict()}, checkpoint_id=path),
    "dcp, at the top": lambda model, path: dcp.save(
        model.state_dict() | {"train_state": {"step": 3}, "epoch": 1}, checkpoint_id=path
    ),
    "run": lambda model, path: with_manager({"model": model, "step": 7}, path),
    "run, frozen": lambda model, path: with_manager({"m": frozen(model)}, path, frozen_once=True),
    "sharded": lambda model, path: ckptio.distributed.save({"model": model}, path),
}


@pytest.mark.parametrize("source", WRITERS)
@pytest.mark.parametrize("is_meta", [False, True])
def test_every_source_fills_a_module(source, is_meta, path, device):
    saved, _ = trained()
    WRITERS[source](saved, path)
    model = make_model(1, "meta" if is_meta else device)
    parameters = list(model.parameters())
    ckptio.load_into(model, path)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert_identical(model.cpu().state_dict(), saved.state_dict())


@pytest.mark.parametrize("source", ["torch", "hugging face", "dcp", "run", "sharded"])
def test_a_url_works_as_a_path(source, path, tmp_path):
    WRITERS[source](saved := make_model(), path)
    url = f"memory://{tmp_path.name}/a"
    ckptio.get_filesystem(url).put(str(path), url, recursive=True)
    ckptio.load_into(model := make_model(1), url)
    assert_identical(model.state_dict(), saved.state_dict())


@given(
    shape=st.lists(st.integers(0, 5), max_size=3),
    layouts=st.tuples(*[st.sampled_from(["plain", "transposed", "strided", "offset"])] * 2),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
@settings(max_examples=60)
def test_any_layout_is_copied_in_pieces_as_torch_copies_it(
    shape, layouts, dtype, path, monkeypatch
):
    def holder(layout, dtype):
        tensor = torch.randn([*shape, 2]).to(dtype)[..., 1]
        if layout == "transposed":
            tensor = torch.randn(shape[::-1]).to(dtype).permute(list(range(len(shape)))[::-1])
        elif layout != "strided":
            tensor = torch.randn([2, *shape]).to(dtype)[1]
        module = nn.Module()
        module.register_buffer("a", tensor.clone() if layout == "plain" else tensor)
        return module

    monkeypatch.setattr("ckptio._step.contents.ranges._PIECE_BYTES", 16)
    saved, live = holder(layouts[0], torch.float32), holder(layouts[1], dtype)
    torch.save(saved.state_dict(), path)
    ckptio.load_into(live, path)
    assert torch.equal(live.a, saved.a.to(dtype))


@pytest.mark.parametrize("source", ["torch", "dcp", "run", "sharded", "hugging face, bin"])
def test_damage_in_the_last_tensor_changes_nothing(source, path):
    saved = make_model()
    nn.init.constant_(saved[3].weight, 1234.5)
    WRITERS[source](saved, path)
    marker = torch.full([4], 1234.5).numpy().tobytes()
    for file in filter(lambda each: each.is_file(), [path, *path.rglob("*")]):
        file.write_bytes(file.read_bytes().replace(marker, bytes(16), 1))
    with pytest.raises(ckptio.CorruptCheckpointError):
        ckptio.load_into(model := make_model(1), path)
    assert_identical(model.state_dict(), make_model(1).state_dict())


@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_a_mismatch_changes_nothing(where, path):
    WRITERS["safetensors"](make_model(), path)
    model = make_model(1, where, classes=9)
    with pytest.raises(ValueError, match=r"size mismatch for 3\.weight"):
        ckptio.load_into(model, path)
    assert_identical(model.state_dict(), make_model(1, where, classes=9).state_dict())


def test_without_strict_it_loads_what_fits_but_never_nothing(path):
    WRITERS["torch"](saved := make_model(), path)
    with pytest.warns(UserWarning, match=r"3\.weight"):
        ckptio.load_into(model := make_model(1, classes=9), path, strict=False)
    assert_identical(model[:3].state_dict(), saved[:3].state_dict())
    with pytest.raises(ValueError, match="No part of"):
        ckptio.load_into(nn.Linear(4, 4), path, strict=False)


def test_without_strict_nothing_is_left_on_the_meta_device(path):
    WRITERS["torch"](saved := make_model(), path)
    model = make_model(1, "meta", classes=9)
    with pytest.raises(ValueError, match=r"3\.weight.*would stay on the meta device"):
        ckptio.load_into(model, path, strict=False)
    assert model[0].weight.is_meta
    model[3] = make_model(1, classes=9)[3]
    with pytest.warns(UserWarning, match=r"3\.weight"):
        ckptio.load_into(model, path, strict=False)
    assert_identical(model[:3].state_dict(), saved[:3].state_dict())


def test_key_and_rename_choose_the_tensors(path):
    saved, average = make_model(), make_model(2)
    torch.save({"model": saved.state_dict(), "ema": {"weights": average.state_dict()}}, path)
    layer = nn.Linear(4, 4)
    ckptio.load_into(
        layer, path, key=("ema", "weights"), rename=lambda n: n[2:] if n[0] == "2" else None
    )
    assert_identical(dict(layer.state_dict()), dict(average[2].state_dict()))
    with pytest.raises(KeyError, match="Did you mean 'model'"):
        ckptio.load_into(layer, path, key="modle")
    with pytest.raises(ValueError, match="rename gives weight to"):
        ckptio.load_into(layer, path, key="model", rename=lambda name: name[2:])


def test_an_error_shows_what_the_checkpoint_has(path):
    torch.save({"net.weight": torch.ones(1, 1)}, path)
    with pytest.raises(ValueError, match=r"weight was not saved.*such as net\.weight.*rename="):
        ckptio.load_into(nn.Linear(1, 1), path)
    torch.save(nn.Linear(1, 1), path)
    with pytest.raises(ValueError, match=r"holds a pickled .*Linear"):
        ckptio.load_into(nn.Linear(1, 1), path)


def test_of_two_state_dicts_none_is_guessed(path):
    with_manager({"model": make_model(), "ema": make_model(1)}, path)
    with pytest.raises(ValueError, match=r"several state dicts, \['model', 'ema'\].*key="):
        ckptio.load_into(make_model(), path)


@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_a_tied_weight_that_was_saved_once_stays_tied(where, path):
    tensors = make_model().state_dict()
    safetensors.torch.save_file({k: v for k, v in tensors.items() if k != "3.weight"}, path)
    model = make_model(1, where)
    model[3].weight = model[0].weight
    ckptio.load_into(model, path)
    assert model[3].weight is model[0].weight
    assert torch.equal(model[3].weight, tensors["0.weight"])


def test_a_load_hook_gets_the_saved_values(path):
    def transpose(module, state, *args):
        if "kernel" in state:
            state["weight"] = state.pop("kernel").T * 2

    torch.save({"kernel": (kernel := torch.randn(2, 3))}, path)
    layer = nn.Linear(2, 3, bias=False)
    layer.register_load_state_dict_pre_hook(transpose)
    ckptio.load_into(layer, path)
    assert torch.equal(layer.weight, kernel.T * 2)


def test_what_would_stay_on_the_meta_device_is_refused(path):
    saved, optimizer = trained()
    with_manager({"model": saved, "optimizer": optimizer}, path)
    model = make_model(device="meta")
    with pytest.raises(ValueError, match=r"meta device.*to_empty"):
        ckptio.CheckpointManager(path).restore({"model": model})
    with pytest.raises(ValueError, match="meta device"):
        ckptio.load_into(torch.optim.AdamW(model.parameters()), path)
    model.register_buffer("angles", torch.ones(2, device="meta"), persistent=False)
    with pytest.raises(ValueError, match="the buffer angles is on the meta device"):
        ckptio.load_into(model, path)
    assert model[0].weight.is_meta


def by_torch(**options):
    def write(model, optimizer, path):
        weights, states = get_state_dict(model, optimizer, options=StateDictOptions(**options))
        top = weights if options else {"model": weights}
        dcp.save(top | {"optimizer": states}, checkpoint_id=path)

    return write


def with_torchs_names(model, optimizer, path):
    states = optimizer.state_dict()
    states["param_groups"][0]["param_names"] = [name for name, _ in model.named_parameters()]
    torch.save({"model": model.state_dict(), "optimizer": states}, path)


NAMED = {
    "get_state_dict": by_torch(),
    "torchtitan": by_torch(flatten_optimizer_state_dict=True),
    "param_names": with_torchs_names,
    "run": lambda m, o, path: with_manager({"model": m, "optimizer": o}, path),
    "sharded": lambda m, o, path: ckptio.distributed.save({"model": m, "optimizer": o}, path),
}


@pytest.mark.parametrize("source", NAMED)
@pytest.mark.parametrize("start", ["fresh", "stepped", "meta", "alone"])
def test_an_optimizer_is_matched_by_name_and_takes_the_same_next_step(source, start, path):
    def step(model, optimizer):
        model(torch.arange(8.0).view(2, 4)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    saved = trained()
    NAMED[source](*saved, path)
    model = make_model(1, "meta" if start == "meta" else "cpu")
    members = list(model.named_parameters() if start == "alone" else model.parameters())[::-1]
    optimizer = torch.optim.AdamW([{"params": members[:3]}, {"params": members[3:]}])
    if start == "stepped":
        step(model, optimizer)
    if start == "alone":
        ckptio.load_into(model, path)
        ckptio.load_into(optimizer, path)
    else:
        ckptio.load_into({"optimizer": optimizer, "model": model}, path)
    step(*saved)
    step(model, optimizer)
    assert_identical(model.state_dict(), saved[0].state_dict())


def test_named_state_is_never_given_to_unnamed_parameters(path):
    NAMED["get_state_dict"](*trained(), path)
    with pytest.raises(ValueError, match="in one state with its model"):
        ckptio.load_into(torch.optim.AdamW(make_model().parameters()), path)


@pytest.mark.parametrize("save", [torch.save, lambda it, path: dcp.save(it, checkpoint_id=path)])
def test_a_whole_state_comes_from_a_plain_training_script(save, path, device):
    def state_of(model, optimizer):
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        return {"state_dict": model, "optimizers": [optimizer], "scheduler": scheduler}

    saved = state_of(*trained(device))
    saved["scheduler"].last_epoch = 5
    plain = {name: saved[name].state_dict() for name in ("state_dict", "scheduler")}
    save(plain | {"optimizers": [saved["optimizers"][0].state_dict()], "epoch": 5}, path)
    model = make_model(1, device)
    state = state_of(model, torch.optim.AdamW(model.parameters())) | {"epoch": 0}
    ckptio.load_into(state, path)
    assert state["epoch"] == state["scheduler"].last_epoch == 5
    assert_identical(*(each["optimizers"][0].state_dict()["state"] for each in (state, saved)))


@pytest.mark.parametrize("save", [with_manager, ckptio.distributed.save])
def test_the_ordinary_values_of_a_step_come_back_as_they_were(save, path):
    generator = np.random.default_rng(0)
    save({"seen": {"counts": np.arange(3)}, "generator": generator, "model": make_model()}, path)
    state = {"seen": None, "generator": np.random.default_rng(1)}
    ckptio.load_into(state, path)
    assert_identical(state["seen"], {"counts": np.arange(3)})
    assert state["generator"].random() == generator.random()
    ckptio.load_into(counts := np.zeros(3, int), path, key=("seen", "counts"))
    assert counts.tolist() == [0, 1, 2]
    with pytest.raises(TypeError, match="must be a dict"):
        ckptio.load_into(0, path, key="seen")


def test_a_run_gives_its_newest_sound_step(path):
    model = make_model()
    with warnings.catch_warnings(), ckptio.CheckpointManager(path) as manager:
        warnings.simplefilter("ignore")
        manager.save(1, {"model": model})
        model[0].weight.data.fill_(torch.nan)
        manager.save(2, {"model": model})
    with pytest.warns(UserWarning, match="Step 2 .* NaN"):
        ckptio.load_into(model, path)
    assert_identical(model.state_dict(), make_model().state_dict())


class Touch:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return open, (str(self.file), "w")


def test_nothing_that_a_checkpoint_names_is_run(path):
    marker = path.with_name("marker")
    torch.save({"model": make_model().state_dict(), "extra": Touch(marker)}, path)
    with pytest.raises(pickle.UnpicklingError):
        ckptio.load_into({"extra": None}, path)
    WRITERS["dcp"](make_model(), folder := path.with_name("folder"))
    (folder / ".metadata").write_bytes(pickle.dumps(Touch(marker)))
    with pytest.raises(ckptio.CorruptCheckpointError, match=r"\.metadata"):
        ckptio.load_into(make_model(), folder)
    assert not marker.exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", r"index\.json is damaged"),
        ('{"weight_map": []}', r"index\.json is damaged"),
        ('{"weight_map": {"a": 1}}', r"index\.json is damaged"),
        ('{"weight_map": {"a": "../outside"}}', "leads out of the folder"),
        ('{"weight_map": {"a": "/outside"}}', "leads out of the folder"),
        ('{"weight_map": {"a": "part-2"}}', "part-2 is missing"),
        ('{"weight_map": {"a": "part-1"}}', "part-1 is damaged: it lacks a"),
    ],
)
def test_a_malformed_index_names_the_file(text, message, path):
    WRITERS["hugging face"](make_model(), path)
    (path / "model.safetensors.index.json").write_text(text)
    with pytest.raises(ckptio.CorruptCheckpointError, match=message):
        ckptio.load_into(make_model(), path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_that_windows_has_saved_works(encoding, path):
    WRITERS["hugging face"](saved := make_model(), path)
    index = path / "model.safetensors.index.json"
    index.write_text(index.read_text(), encoding)
    ckptio.load_into(model := make_model(1), path)
    assert_identical(model.state_dict(), saved.state_dict())


@pytest.mark.parametrize(("source", "file"), [("hugging face", "part-1"), ("dcp", "__0_0.distcp")])
def test_a_shard_that_is_cut_off_is_named(source, file, path):
    WRITERS[source](make_model(), path)
    (path / file).write_bytes((path / file).read_bytes()[:-9])
    with pytest.raises(ckptio.CorruptCheckpointError, match=file):
        ckptio.load_into(make_model(), path)


def test_a_path_in_torchs_metadata_cannot_leave_the_folder(path):
    WRITERS["dcp"](make_model(), path)
    data = (path / ".metadata").read_bytes()
    (path / ".metadata").write_bytes(data.replace(b"__0_0.distcp", b"../_0.distcp"))
    with pytest.raises(ckptio.CorruptCheckpointError, match="leads out of the folder"):
        ckptio.load_into(make_model(), path)


def test_the_restores_take_torchs_own_folder_and_never_delete_it(path):
    saved, optimizer = trained()
    NAMED["get_state_dict"](saved, optimizer, path / "step-000001")
    ckptio.distributed.restore({"model": (model := make_model(1))}, path / "step-000001")
    assert_identical(model.state_dict(), saved.state_dict())
    state = {"model": (model := make_model(2)), "optimizer": torch.optim.AdamW(model.parameters())}
    with ckptio.CheckpointManager(path, keep_last=1) as manager:
        assert manager.restore(state) == 1
        assert_identical(state["optimizer"].state_dict()["state"], optimizer.state_dict()["state"])
        manager.save(2, state)
        manager.save(3, state)
        assert manager.steps() == [1, 3]


def test_a_restore_that_would_load_nothing_raises(tmp_path):
    torch.save({"state_dict": make_model().state_dict()}, tmp_path / "step-000400.pt")
    with pytest.raises(ValueError, match=r"No part of.*no entry for \['model'\]"):
        ckptio.CheckpointManager(tmp_path).restore({"model": make_model()}, strict=False)


@pytest.mark.parametrize(
    "name",
    [
        *("checkpoint_400.pth", "last.ckpt", "epoch=3-step=400.ckpt", "400.pt", "model_12.pt"),
        *("resnet_epoch10.pth.tar", "step-1/", "checkpoint-500/", "global_step20/"),
    ],
)
def test_a_manager_does_not_start_afresh_beside_another_tools_checkpoints(name, tmp_path):
    (tmp_path / name).mkdir() if name.endswith("/") else (tmp_path / name).touch()
    with pytest.raises(FileExistsError, match=rf"load_into\(state, '.*{name.rstrip('/')}'\)"):
        ckptio.CheckpointManager(tmp_path).restore({"model": make_model()})


def test_other_files_do_not_keep_a_run_from_starting(tmp_path):
    names = "resnet50.pth", "vocab_32000.pt", "model-00001-of-00002.safetensors", "epoch_1.png"
    for name in *names, "config.json", "blast.pt", "1":
        (tmp_path / name).touch()
    assert ckptio.CheckpointManager(tmp_path).restore({"model": make_model()}) is None
