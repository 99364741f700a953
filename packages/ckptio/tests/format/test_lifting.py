"""Plain tensors take a short cut past torch's unpickler, and come out as it would give them."""

import io
import pickle
import zipfile

import pytest
import torch

import ckptio
from ckptio._format.pickles.lifting import lift
from testkit.compare import assert_identical


def pickle_in(path):
    with zipfile.ZipFile(path) as archive:
        return archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))


def with_pickle(path, pickled):
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in records.items():
            archive.writestr(name, pickled if name.endswith("data.pkl") else data)


@pytest.mark.compat
@pytest.mark.parametrize("save", [ckptio.save, torch.save])
def test_every_plain_tensor_is_lifted(save, path):
    flat = torch.arange(70_000.0)
    same = torch.ones(2, 3, 4, 5).transpose(1, 2)
    plain = [flat, flat[300:], same, torch.tensor(1), torch.zeros(3).to(torch.float8_e4m3fn)]
    # The names and strings that those have put into the pickle's memo are needed again.
    others = [same, "cpu", "storage", flat.clone().requires_grad_(), torch.nn.Linear(2, 2).weight]
    save([*plain, *others], path)
    tensors = lift(pickle_in(path))[1]
    assert [each.shape for each in tensors] == [*(each.shape for each in plain), (2, 2)]
    assert [each.is_argument for each in tensors] == [False] * len(plain) + [True]
    loaded = ckptio.load(path)
    assert_identical(loaded, torch.load(path))
    assert loaded[2] is loaded[5]


def test_opcodes_inside_a_string_are_left_alone(path):
    ckptio.save(torch.ones(1), path)
    opcodes = pickle_in(path)[2:-1]
    text = pickle.BINUNICODE + len(opcodes).to_bytes(4, "little") + opcodes
    pickled = b"\x80\2" + text + pickle.STOP
    assert lift(pickled) == (pickled, [])


@pytest.mark.parametrize(
    ("name", "other"),
    [
        (b"ctorch._utils\n", b"cbuiltins\n"),
        (b"ctorch\nFloatStorage", b"cbuiltins\nFloatStorage"),
        (b"ccollections\nOrderedDict", b"ccollections\nUserDict"),
    ],
)
def test_what_torch_refuses_in_a_tensors_place_is_refused(name, other, path):
    ckptio.save(torch.ones(3), path)
    with_pickle(path, pickle_in(path).replace(name, other))
    with pytest.raises(pickle.UnpicklingError):
        torch.load(io.BytesIO(path.read_bytes()))
    with pytest.raises(pickle.UnpicklingError):
        ckptio.load(path)
