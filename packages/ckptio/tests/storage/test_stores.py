"""Object stores keep the promises of a disk. S3 is a real server, the others emulators."""

import functools
import gc
import io
import logging
import multiprocessing
import threading
import traceback
import uuid
import weakref

import fsspec
import lightning.pytorch as pl
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from torch.utils.data import DataLoader

import ckptio
from ckptio._format.zip import writer
from ckptio._storage import s3 as s3_store
from ckptio.lightning import CheckpointIO, ExactResume
from testkit.archives import damage_record
from testkit.compare import assert_identical
from testkit.kill import Child, run_python
from testkit.proxy import Proxy
from testkit.trainers import make_loader, make_model, make_trainer, outcome
from testkit.zoo import ZOO

OLD = {"w": torch.zeros(100)}
ONE_TRY = {"config_kwargs": {"retries": {"total_max_attempts": 1}}}


@pytest.fixture
def bucket(s3):
    return s3.new_bucket()


@pytest.fixture(params=["s3", "az", "gs", "memory", "simplecache::s3", "simplecache::memory"])
def store(request):
    """The URL of an empty folder."""
    cache, _, protocol = request.param.rpartition("::")
    root = f"memory://{uuid.uuid4()}"
    if protocol != "memory":
        root = request.getfixturevalue(protocol).new_bucket()
    return f"{cache}::{root}/run" if cache else f"{root}/run"


@pytest.fixture
def proxy(s3):
    with Proxy(s3.port) as proxy:
        yield proxy


def large(value=1.0, device="cpu"):
    return [torch.full((2_500_000,), value, device=device) for _ in range(3)]


def behind(url):
    """Return the file system and path of `url` itself, past any cache."""
    filesystem, path = fsspec.core.url_to_fs(url.rpartition("::")[2])
    filesystem.invalidate_cache()
    return filesystem, path


def plain_load(url):
    filesystem, path = behind(url)
    with filesystem.open(path) as file:
        return torch.load(file)


def names_in(url):
    filesystem, path = behind(url)
    return sorted(name.rpartition("/")[2] for name in filesystem.ls(path, detail=False))


def test_small_and_large_files_replace_each_other(store, device):
    url = f"{store}/e[1] é.ckpt"
    for state in OLD, {kind: build(device) for kind, build in ZOO.items()}, [1]:
        ckptio.save(state, url)
        assert_identical(ckptio.load(url), state)
        assert_identical(plain_load(url), state)
    ckptio.save_async(state := large(device=device), url)
    assert_identical(ckptio.load(url), state)
    assert ckptio.verify(url).unchecked == 0
    assert names_in(store) == ["e[1] é.ckpt"]


@pytest.mark.parametrize("cache", ["simplecache", "filecache"])
def test_a_cache_with_a_folder_is_used_and_follows_our_saves(cache, path):
    url = f"{cache}::memory://{uuid.uuid4()}/a.pt"
    options = {"storage_options": {cache: {"cache_storage": str(path.parent)}}}
    for value in 1, 2:
        ckptio.save_async(value, url, **options)
        assert ckptio.load(url, **options) == value
        assert list(path.parent.iterdir())


@pytest.mark.parametrize("fault", [OSError, KeyboardInterrupt])
def test_an_interrupted_save_keeps_the_old_checkpoint(fault, store, monkeypatch, request):
    ckptio.save(OLD, url := f"{store}/a.pt")
    index_entry = writer._index_entry

    def fail_at_the_end(name, *args):
        if name == b"archive/version":
            raise fault
        return index_entry(name, *args)

    monkeypatch.setattr(writer, "_index_entry", fail_at_the_end)
    with pytest.raises(fault):
        ckptio.save(large(), url)
    assert_identical(plain_load(url), OLD)
    assert names_in(store) == ["a.pt"]
    if "s3" in store.partition("://")[0]:
        assert request.getfixturevalue("s3").open_uploads(store) == []


def test_a_file_system_that_commits_parts_gets_them_under_another_name(monkeypatch):
    ckptio.save(OLD, url := f"memory://{uuid.uuid4()}/a.pt")

    def write_half(self, source, target, **kwargs):
        self.pipe_file(target, b"half")
        raise ConnectionError

    monkeypatch.setattr(MemoryFileSystem, "put_file", write_half)
    with pytest.raises(OSError, match=r"a\.pt"):
        ckptio.save([1], url)
    assert_identical(plain_load(url), OLD)
    assert names_in(url.rpartition("/")[0]) == ["a.pt"]


@pytest.mark.slow
def test_sigkill_during_an_upload_keeps_the_old_checkpoint(s3, bucket):
    ckptio.save(OLD, url := f"{bucket}/a.pt")
    script = """
import sys, ckptio, torch
ckptio.save(torch.ones(8_000_000), sys.argv[1], storage_options={"endpoint_url": sys.argv[2]})
"""
    with Proxy(s3.port, rate=2e6) as slow, Child("-c", script, url, slow.url) as child:
        child.kill_when(lambda: slow.uploaded > 2e6)
    assert_identical(plain_load(url), OLD)


def test_parts_are_equal_and_never_too_many(s3, bucket, monkeypatch):
    for size in 1, 80 << 30, (80 << 30) + 1, 5 * 10**12:
        assert 5 << 20 <= s3_store.part_size(size) <= 5 << 30
        assert size / s3_store.part_size(size) <= 10_000
    monkeypatch.setattr(s3_store, "_MAX_PARTS", 3)
    monkeypatch.setattr(s3_store, "_IN_FLIGHT_BYTES", 1)
    ckptio.save(state := large() + large(), url := f"{bucket}/a.pt")
    where = {"Bucket": bucket.removeprefix("s3://"), "Key": "a.pt"}
    size = s3.client().size(url)
    heads = [s3.client().call_s3("head_object", PartNumber=n, **where) for n in (1, 2)]
    assert [(head["PartsCount"], head["ContentLength"]) for head in heads] == [
        (3, -(-size // 3))
    ] * 2
    assert_identical(plain_load(url), state)


def test_a_wrong_secret_raises_and_is_not_shown(bucket, caplog):
    caplog.set_level(logging.INFO)
    ckptio.save(OLD, url := f"{bucket}/a.pt")
    options = {"storage_options": {"key": "testkit", "secret": "wrong" + "-hunter2"}}
    for action in (
        lambda: ckptio.save(large(), url, **options),
        lambda: ckptio.save_async(1, url, **options).result(),
        lambda: ckptio.load(url, **options),
        lambda: ckptio.CheckpointManager(bucket, **options).restore({}),
    ):
        with pytest.raises(PermissionError, match=bucket) as caught:
            action()
        assert "hunter2" not in "".join(traceback.format_exception(caught.value)) + caplog.text
    assert_identical(plain_load(url), OLD)


@pytest.mark.parametrize("scheme", ["s3", "az", "gs"])
def test_a_missing_bucket_is_not_taken_for_a_new_run(scheme, request):
    bucket = request.getfixturevalue(scheme).new_bucket()
    for folder in bucket, f"{bucket}/new":
        assert ckptio.CheckpointManager(folder).restore({}) is None
    with pytest.raises(FileNotFoundError, match="no-such-bucket"):
        ckptio.CheckpointManager(f"{scheme}://no-such-bucket/run").restore({})
    with pytest.raises(FileNotFoundError, match="no-such-bucket"):
        ckptio.save(1, f"{scheme}://no-such-bucket/a.pt")
    with pytest.raises(FileNotFoundError, match=r"missing\.pt"):
        ckptio.load(f"{bucket}/missing.pt")


def test_a_passing_fault_is_retried_in_both_directions(bucket, proxy):
    cuts = [lambda: proxy.downloaded > 12e6, lambda: proxy.uploaded > 12e6]
    lock = threading.Lock()

    def cut_once_each_way():
        with lock:
            return cuts and cuts[-1]() and cuts.pop()

    proxy.should_cut = cut_once_each_way
    options = {"storage_options": {"endpoint_url": proxy.url}}
    ckptio.save(large(), url := f"{bucket}/a.pt", **options)
    assert_identical(ckptio.load(url, **options), large())
    assert not cuts


@pytest.mark.slow
def test_a_lasting_fault_raises_and_is_not_called_damage(bucket, proxy):
    ckptio.save(large(), url := f"{bucket}/a.pt")
    options = {"storage_options": {"endpoint_url": proxy.url, **ONE_TRY}}
    proxy.should_cut = lambda: proxy.downloaded > 5e6
    with pytest.raises(OSError, match=r"a\.pt"):
        ckptio.load(url, **options)
    proxy.should_cut = lambda: proxy.uploaded > 5e6
    with pytest.raises(OSError, match=r"a\.pt"):
        ckptio.save(large(2.0), url, **options)
    assert_identical(plain_load(url), large())


@pytest.mark.parametrize("store", ["s3", "az", "gs", "memory"], indirect=True)
@pytest.mark.parametrize("verify", [True, False])
def test_a_file_replaced_during_a_load_is_never_mixed(verify, store, monkeypatch):
    monkeypatch.setattr("ckptio._storage.ranged._WINDOW_BYTES", 4 << 20)
    ckptio.save(large(1.0), url := f"{store}/a.pt")
    replacements = [large(2.0)]

    def replace_once(storage, location):
        if replacements:
            ckptio.save(replacements.pop(), url)

    assert_identical(ckptio.load(url, replace_once, verify=verify), large(2.0))


def test_only_the_chosen_keys_are_downloaded(bucket, proxy):
    weights = {str(index): torch.randn(100_000) for index in range(12)}
    mixed = {name: {"w": w, "m": w + 1, "v": w + 2} for name, w in weights.items()}
    for save in ckptio.save, lambda obj, url: behind(url)[0].pipe(url, _torch_bytes(obj)):
        save(mixed, url := f"{bucket}/a.pt")
        proxy.downloaded = 0
        keys = [(name, "w") for name in weights]
        loaded = ckptio.load(url, keys=keys, storage_options={"endpoint_url": proxy.url})
        assert_identical({name: part["w"] for name, part in loaded.items()}, weights)
        assert 4.8e6 < proxy.downloaded < 4.8e6 * 1.02


def _torch_bytes(obj):
    torch.save(obj, buffer := io.BytesIO())
    return buffer.getvalue()


def test_a_users_cached_listing_neither_misleads_nor_goes_stale(bucket):
    filesystem = ckptio.get_filesystem(bucket)
    ckptio.save(1, f"{bucket}/a.pt")
    filesystem.ls(bucket)
    ckptio.save(OLD, f"{bucket}/b.pt")
    assert len(filesystem.ls(bucket)) == 2
    fsspec.filesystem("s3", skip_instance_cache=True).pipe(f"{bucket}/a.pt", _torch_bytes(OLD))
    assert_identical(ckptio.load(f"{bucket}/a.pt"), OLD)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_use_s3(bucket):
    manager = ckptio.CheckpointManager(bucket)
    manager.save(1, {"n": 1})
    manager.wait()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: (manager.save(2, {"n": 2}), manager.close())
    )
    child.start()
    child.join(60)
    assert (child.exitcode, manager.steps()) == (0, [1, 2])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("scheme", ["s3", "gs"])  # adlfs never lets go of a client.
def test_a_worker_that_reads_a_store_does_not_close_its_parents_client(scheme, request):
    ckptio.save(7, url := f"{request.getfixturevalue(scheme).new_bucket()}/a.pt")
    client = weakref.ref(ckptio.get_filesystem(url))

    def read(urls):
        value = ckptio.load(urls[0])
        gc.collect()
        return value, client() is not None

    loader = DataLoader([url], num_workers=1, collate_fn=read, multiprocessing_context="fork")
    assert list(loader) == [(7, True)]
    assert ckptio.load(url) == 7


@pytest.mark.slow
@pytest.mark.compat
def test_exit_finishes_an_upload(s3, bucket):
    script = """
import sys, ckptio, torch
ckptio.save_async(torch.ones(5_000_000), sys.argv[1], storage_options={"endpoint_url": sys.argv[2]})
"""
    run_python("-c", script, f"{bucket}/a.pt", f"http://localhost:{s3.port}")
    assert plain_load(f"{bucket}/a.pt").sum() == 5_000_000


def test_the_manager_keeps_falls_back_and_sets_aside(store, path):
    store += "[1]"
    options = {"keep_last": 2, "keep_best": 1, "monitor": "loss"}
    with ckptio.CheckpointManager(store, **options) as manager:
        for step, loss in enumerate([5, 1, 4, 3, 2]):
            manager.save(step, {"w": torch.tensor(step)}, {"loss": loss})
    assert (manager.steps(), manager.best_step()) == ([1, 3, 4], 1)
    filesystem, newest = behind(manager.path(4))
    path.write_bytes(filesystem.cat_file(newest))
    damage_record(path)
    filesystem.put_file(str(path), newest)
    with ckptio.CheckpointManager(store, **options) as manager:
        with pytest.warns(UserWarning, match="Skipping step 4"):
            assert manager.restore(state := {"w": torch.tensor(0)}) == state["w"] == 3
        manager.save(5, state)
    assert [name[10:] for name in names_in(store)] == ["1.pt", "3.pt", "4.pt.stale", "5.pt"]


@pytest.mark.filterwarnings("ignore:.*(many workers|is not empty|LeafSpec|GPU available)")
def test_lightning_saves_deletes_and_resumes_on_s3(bucket, device, tmp_path):
    def fit(epochs, folder, resume=None):
        torch.manual_seed(epochs if resume else 0)
        callbacks = [ExactResume(), pl.callbacks.ModelCheckpoint(folder, "e[{epoch}]")]
        plugins = [CheckpointIO(background=True)]
        trainer = make_trainer(pl, device, tmp_path, callbacks, plugins=plugins, max_epochs=epochs)
        trainer.fit(make_model(pl), make_loader(), make_loader(shuffle=False), ckpt_path=resume)
        return trainer

    best = fit(2, f"{bucket}/run").checkpoint_callback.best_model_path
    assert_identical(outcome(fit(4, f"{bucket}/run", best)), outcome(fit(4, tmp_path)))
    assert names_in(f"{bucket}/run") == [".ckptio", "e[epoch=3].ckpt"]


@pytest.mark.parametrize("store", ["s3", "memory"], indirect=True)
def test_progress_counts_up_to_the_total(store, path):
    for target in f"{store}/a.pt", path:
        for action in functools.partial(ckptio.save, large()), ckptio.load:
            calls = []
            action(target, progress=lambda *counts, calls=calls: calls.append(counts))
            assert calls == sorted(calls)
            assert len(calls) > 2
            assert calls[-1][0] == calls[-1][1] >= 30_000_000


@pytest.mark.parametrize(
    ("progress", "terminal", "quiet_seconds", "shown"),
    [
        (None, True, 0, True),
        (None, True, 99, False),
        (None, False, 0, False),
        (False, True, 0, False),
        (True, False, 99, True),
    ],
)
def test_a_bar_shows_for_long_work_on_a_terminal(
    progress, terminal, quiet_seconds, shown, path, capsys, monkeypatch
):
    monkeypatch.setattr("sys.stderr.isatty", lambda: terminal)
    monkeypatch.setattr("ckptio._storage.progress._QUIET_SECONDS", quiet_seconds)
    ckptio.save(OLD, path, progress=progress)
    assert ("100%" in capsys.readouterr().err) == shown


def test_an_upload_whose_last_reply_is_lost_counts_as_done(s3, monkeypatch):
    request = s3_store._S3Object._request

    async def twice(self, method, **arguments):  # As the client does when no reply comes.
        if method == "complete_multipart_upload":
            await request(self, method, **arguments)
        return await request(self, method, **arguments)

    monkeypatch.setattr(s3_store._S3Object, "_request", twice)
    with ckptio.CheckpointManager(f"{s3.new_bucket()}/run", keep_last=1) as manager:
        for step in 1, 2:
            manager.save(step, {"w": torch.ones(2_000_000)})
    assert manager.steps() == [2]


def test_a_large_step_is_set_aside_in_parts(s3, monkeypatch):
    monkeypatch.setattr(s3_store, "COPIED_PART_BYTES", 5 << 20)
    state = {"w": torch.rand(3_000_000)}
    with ckptio.CheckpointManager(folder := f"{s3.new_bucket()}/run") as manager:
        manager.save(1, {})
        manager.save(2, state)
        manager.restore({}, 1)
        manager.save(2, {})
    assert_identical(ckptio.load(f"{folder}/step-000002.pt.stale"), state)
