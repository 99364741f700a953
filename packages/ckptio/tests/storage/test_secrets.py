"""Credentials reach no file and no message, and a file's access does not widen."""

import copy
import os
import pickle
import struct
import sys
import types
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

import ckptio
from ckptio.lightning import CheckpointIO

OPTIONS = {
    "secret": "MARKER",
    "client_kwargs": {"aws_session_token": "MARKER", "region_name": "r1"},
}


@pytest.fixture(params=["manager", "plugin"])
def holder(request, path):
    if request.param == "plugin":
        return CheckpointIO(storage_options=OPTIONS)
    return ckptio.CheckpointManager(path, mirror="sftp://me:MARKER@host/a", storage_options=OPTIONS)


def test_a_pickle_and_yaml_have_the_other_options_but_no_secret(holder):
    yaml = pytest.importorskip("yaml")
    for stored in pickle.dumps(holder), yaml.dump({"hparams": holder}).encode():
        assert (b"MARKER" in stored, b"r1" in stored) == (False, True)
    assert type(pickle.loads(pickle.dumps(holder))) is type(holder)


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda each: each])
def test_a_copy_and_a_spawned_process_get_them(clone, holder):
    spawned = pickle.loads(ForkingPickler.dumps(clone(holder)))
    assert bytes(ForkingPickler.dumps(spawned)).count(b"MARKER") >= 1


def test_a_manager_inside_a_listed_object_is_left_out(holder, path):
    with ckptio.CheckpointManager(path) as manager:
        manager.save(1, {"trainer": types.SimpleNamespace(helper=holder, epoch=3)})
        manager.restore({"trainer": (trainer := types.SimpleNamespace(helper=holder, epoch=0))})
    assert (trainer.helper is holder, trainer.epoch) == (True, 3)
    assert b"MARKER" not in (path / "step-000001.pt").read_bytes()


@pytest.mark.parametrize("password", ["MARKER", "MARKER/SECOND", "a+MARKER/x=="])
def test_a_login_in_a_url_is_in_no_message(password, s3):
    with pytest.raises((OSError, ValueError)) as caught:
        ckptio.load(f"s3://KEY:{password}@bucket/a.pt")
    assert not any(word in str(caught.value) for word in ("MARKER", "SECOND"))
    assert "s3://bucket/a.pt" in str(caught.value)


@pytest.mark.skipif(os.name != "posix", reason="needs modes")
@pytest.mark.parametrize(("query", "is_private"), [("?X-Amz-Signature=a", True), ("", False)])
def test_a_download_that_took_credentials_is_cached_for_its_user_alone(query, is_private, web, hub):
    torch.save({}, web.folder / "a.pt")
    os.utime(web.folder / "a.pt", (0, 0))
    mask = os.umask(0o022)
    try:
        ckptio.load(f"{web.url}/a.pt{query}")
    finally:
        os.umask(mask)
    (cached,) = (hub / "hub" / "ckptio").iterdir()
    assert cached.stat().st_mode & 0o777 == (0o600 if is_private else 0o644)


@pytest.mark.skipif(sys.platform != "linux", reason="sets a POSIX ACL")
def test_a_replaced_file_keeps_its_acl(path):
    # The owner, one named user, the group with no rights, the mask, and the others.
    entries = [(1, 6, -1), (2, 4, 12345), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *each) for each in entries)
    ckptio.save({}, path)
    try:
        os.setxattr(path, "system.posix_acl_access", acl)
    except OSError:
        pytest.skip("this file system has no ACLs")
    ckptio.save({"new": 1}, path)
    assert os.getxattr(path, "system.posix_acl_access") == acl
