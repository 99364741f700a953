"""A file is called corrupt for its structure or a checksum, and not for any error in loading."""

import argparse
import random
from pathlib import Path

import pytest
import torch

import ckptio
from testkit.archives import rezip
from testkit.parsers import targets

TARGETS = targets()
FUZZED = sorted(Path(__file__).with_name("fuzzed").iterdir())


class Fragile:
    def __init__(self):
        self.weight = torch.ones(2)

    def __setstate__(self, state):
        raise IndexError("its own")


class Changed:
    def __reduce__(self):
        return Changed, ("an argument that it no longer takes",)


def edit_pickle(path, old, new):
    def edit(records):
        assert old in records["data.pkl"]
        records["data.pkl"] = records["data.pkl"].replace(old, new)

    rezip(path, edit)


@pytest.mark.parametrize("file", FUZZED, ids=lambda file: file.name[:20])
def test_what_fuzzing_has_found_loads_or_is_refused(file):
    TARGETS[file.name.partition("-")[0]](file.read_bytes())


@pytest.mark.parametrize("name", TARGETS)
def test_mutated_input_loads_or_is_refused(name):
    if name == "safetensors":
        pytest.importorskip("safetensors")
    generator, target = random.Random(0), TARGETS[name]
    for _ in range(400):
        data = bytearray(generator.choice(target.seeds))
        data[generator.randrange(len(data))] = generator.choice(data)
        target(bytes(data))


@pytest.mark.parametrize("weights_only", [True, False])
@pytest.mark.parametrize(
    ("old", "new"),
    [(b"(K\x07t", b"(K\x70t"), (b"(K\x07t", b"(Nt"), (b"\x89c", b"c"), (b"tQK\x00", b"tQ\x86")],
    ids=["a shape past the storage", "no shape", "an argument too few", "a wrong argument"],
)
def test_a_tensor_that_cannot_be_rebuilt_is_damage_only_without_a_checksum(
    old, new, weights_only, path
):
    ckptio.save([torch.zeros(7)], path)
    edit_pickle(path, old, new)
    with pytest.raises(Exception) as expected:  # noqa: PT011
        torch.load(path, weights_only=weights_only)
    with pytest.raises(expected.type) as found:
        ckptio.load(path, weights_only=weights_only)
    assert found.type is expected.type
    with pytest.raises(ckptio.CorruptCheckpointError, match="describes no valid"):
        ckptio.load(path, weights_only=weights_only, verify=False)


@pytest.mark.parametrize("weights_only", [True, False])
@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize(("cls", "error"), [(Fragile, IndexError), (Changed, TypeError)])
def test_an_error_from_the_users_class_stays_its_own(cls, error, legacy, weights_only, path):
    torch.save([torch.ones(1), cls()], path, _use_new_zipfile_serialization=not legacy)
    with torch.serialization.safe_globals([cls]), pytest.raises(error):
        ckptio.load(path, weights_only=weights_only)


def test_what_this_machine_lacks_is_no_corruption(path):
    ckptio.save([argparse.Namespace(), torch.ones(1)], path)
    with pytest.raises(ZeroDivisionError):
        ckptio.load(path, lambda storage, location: 1 / 0, weights_only=False)
    edit_pickle(path, b"cpu", b"xpu")
    with pytest.raises(RuntimeError, match="XPU") as caught:
        ckptio.load(path, weights_only=False)
    assert type(caught.value) is RuntimeError
    edit_pickle(path, b"Namespace", b"Namespice")
    with pytest.raises(AttributeError, match="Namespice"):
        ckptio.load(path, weights_only=False)


def test_a_restore_does_not_skip_a_sound_step_from_an_unknown_device(path):
    with ckptio.CheckpointManager(path, background=False) as manager:
        for step in 1, 2:
            manager.save(step, {"history": [torch.ones(1)]})
        edit_pickle(Path(manager.path(2)), b"cpu", b"qpu")
        with pytest.raises(RuntimeError, match="qpu") as caught:
            manager.restore({"history": []})
    assert caught.type is RuntimeError
