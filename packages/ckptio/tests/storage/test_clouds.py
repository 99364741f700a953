"""What is particular to one store: its rights, its settings and its way to replace an object."""

import contextlib
import hashlib
import importlib
import io
import os
import types

import pytest
import torch

import ckptio
from ckptio._storage.locate import locate
from testkit.compare import assert_identical

LARGE = {"w": torch.arange(3_000_000.0)}


def run_and_go_back(folder, **options):
    """Use every request of a manager: list, write, read, delete and rename."""
    with ckptio.CheckpointManager(folder, keep_last=2, **options) as manager:
        assert manager.restore({}) is None
        for step in 1, 2, 3:
            manager.save(step, LARGE if step == 1 else {"n": step})
    with ckptio.CheckpointManager(folder, keep_last=2, **options) as manager:
        assert manager.restore(state := {"n": 0}, step=2) == state["n"] == 2
        manager.save(4, state)
    assert manager.steps() == [2, 4]


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_container_sas_is_enough_for_a_run_and_for_a_mirror(az, tmp_path):
    options = az.container_options(container := az.new_bucket())
    run_and_go_back(f"{container}/run", storage_options=options)
    run_and_go_back(tmp_path / "run", mirror=f"{container}/mirror", storage_options=options)
    assert ckptio.CheckpointManager(f"{container}/mirror").steps()[-1] == 4


def test_a_sas_without_the_right_raises_and_is_not_shown(az):
    read_only = az.container_options(container := az.new_bucket(), "rl")
    with pytest.raises(PermissionError, match=container) as caught:
        ckptio.save(1, f"{container}/a.pt", storage_options=read_only)
    assert read_only["connection_string"].rpartition("sig=")[2][:12] not in str(caught.value)
    with pytest.raises(PermissionError):
        ckptio.CheckpointManager(az.new_bucket(), storage_options=read_only).restore({})


@pytest.mark.parametrize("outcome", ["success", "failed"])
def test_a_rename_on_azure_keeps_the_original_until_the_copy_is_done(outcome, az, monkeypatch):
    client = importlib.import_module("azure.storage.blob.aio").BlobClient
    ckptio.save(1, (old := locate(f"{az.new_bucket()}/old")).address)
    statuses, properties = [outcome, "pending"], client.get_blob_properties

    async def slow_copy(self, **options):
        found = await properties(self, **options)
        if self.blob_name == "new" and statuses:
            found.copy.status = statuses.pop()
        return found

    monkeypatch.setattr(client, "get_blob_properties", slow_copy)
    failure = pytest.raises(OSError, match="could not be copied")
    with contextlib.nullcontext() if outcome == "success" else failure:
        old.rename(old.parent().child("new"))
    assert (statuses, old.kind()) == ([], None if outcome == "success" else "file")


def test_rights_over_objects_are_enough_in_an_empty_gcs_bucket(gs):
    with pytest.raises(OSError, match="Forbidden"):
        ckptio.get_filesystem(bucket := gs.new_bucket()).call("GET", f"b/{bucket[5:]}")
    run_and_go_back(f"{bucket}/run")


def test_a_failed_save_to_a_zonal_bucket_keeps_the_old_checkpoint(gs, monkeypatch):
    """Gcsfs takes its own path for zonal buckets, with a stand-in for the gRPC writer."""
    extended = pytest.importorskip("gcsfs").GCSFileSystem
    if not hasattr(extended, "_uses_grpc_write_path"):
        pytest.skip("this gcsfs has no zonal buckets, or writes to them in another way")
    plain, is_failing = importlib.import_module("gcsfs.core").GCSFileSystem(token="anon"), False

    async def open_writer(filesystem, bucket, key, **options):
        async def append(chunk):
            if is_failing:
                raise ConnectionError
            await plain._pipe_file(f"{bucket}/{key}", chunk)

        async def close(finalize_on_close):
            assert finalize_on_close or is_failing

        await plain._pipe_file(f"{bucket}/{key}", b"")  # Opening replaces the object.
        return types.SimpleNamespace(append=append, close=close, bucket_name="", object_name="")

    monkeypatch.setattr(extended, "_uses_grpc_write_path", lambda self, layout: True)
    monkeypatch.setattr(extended, "_init_aaow", open_writer)
    ckptio.save(1, url := f"{gs.new_bucket()}/last.pt")
    ckptio.save(2, url)
    is_failing = True
    with pytest.raises(OSError, match=r"last\.pt"):
        ckptio.save(3, url)
    assert ckptio.load(url) == 2
    assert len(ckptio.get_filesystem(url).ls(url.rpartition("/")[0], refresh=True)) == 1


@pytest.mark.parametrize("algorithm", ["CRC32", "SHA1", "SHA256"])
def test_s3_takes_a_checksum_algorithm(algorithm, s3):
    options = {"storage_options": {"s3_additional_kwargs": {"ChecksumAlgorithm": algorithm}}}
    for state in {"n": 1}, LARGE:
        ckptio.save(state, url := f"{s3.new_bucket()}/a.pt", **options)
        assert_identical(ckptio.load(url, **options), state)
        where = {"Bucket": url.split("/")[2], "Key": "a.pt", "ChecksumMode": "ENABLED"}
        assert f"Checksum{algorithm}" in s3.client().call_s3("head_object", **where)


def test_every_s3_request_says_that_the_requester_pays(s3):
    session, payers = importlib.import_module("aiobotocore.session").AioSession(), {}

    def note(params, model, **details):
        payers.setdefault(model.name, set()).add(params["headers"].get("x-amz-request-payer"))

    session.register("before-call.s3", note)
    options = {"requester_pays": True, "session": session}
    run_and_go_back(f"{s3.new_bucket()}/run", storage_options=options)
    assert {"UploadPart", "GetObject", "CopyObject", "DeleteObject"} <= payers.keys()
    assert payers == {name: {"requester"} for name in payers}


@pytest.fixture
def hub_repo(monkeypatch):
    """The real file system for `hf://`, on a repository of one file that is held in memory."""
    hub = pytest.importorskip("huggingface_hub")
    repo = types.SimpleNamespace(data=b"", fetched=0)

    def describe(*args, **options):
        oid = hashlib.sha1(repo.data).hexdigest()
        return [hub.hf_api.RepoFile(path="a.pt", size=len(repo.data), oid=oid)]

    def fetch(file, start, end):
        repo.fetched += len(data := repo.data[start:end])
        return data

    def put(state):
        ckptio.save(state, buffer := io.BytesIO())
        repo.data = buffer.getvalue()

    repo.put, repo.url = put, f"hf://tests/{os.urandom(4).hex()}/a.pt"
    monkeypatch.setattr(hub.HfApi, "repo_info", lambda *args, **options: None)
    monkeypatch.setattr(hub.HfApi, "list_repo_tree", describe)
    monkeypatch.setattr(hub.HfApi, "get_paths_info", describe)
    monkeypatch.setattr(hub.HfFileSystemFile, "_fetch_range", fetch)
    return repo


def test_a_load_from_the_hub_fetches_each_byte_once(hub_repo):
    hub_repo.put(state := [torch.randn(2_500_000) for _ in range(3)])
    assert_identical(ckptio.load(hub_repo.url), state)
    assert hub_repo.fetched < 1.01 * len(hub_repo.data)


def test_a_file_on_the_hub_that_is_replaced_by_one_of_its_size_is_never_mixed(
    hub_repo, monkeypatch
):
    monkeypatch.setattr("ckptio._storage.ranged._WINDOW_BYTES", 4 << 20)
    old, new = ([torch.full((2_500_000,), value) for _ in range(3)] for value in (1.0, 2.0))
    hub_repo.put(old)
    assert_identical(ckptio.load(hub_repo.url, lambda *_: hub_repo.put(new), verify=False), new)
