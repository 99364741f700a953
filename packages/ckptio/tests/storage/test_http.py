"""Loading over HTTP, from good servers and poor ones."""

import functools
import os
import threading
import time
import traceback

import pytest
import safetensors.torch
import torch

import ckptio
from testkit.archives import damage_record, flip_bit
from testkit.compare import assert_identical

SIGNED = "X-Amz-Credential=a%2Fb%3D&X-Amz-Signature=" + "SECRET"
SERVERS = [
    {"ranges", "length", "etag", "date", "conditions"},
    {"ranges", "length", "etag"},
    {"length", "date", "conditions"},
    {"etag", "conditions"},
]


def publish(web, value, name="model.pt", age=100):
    (file := web.folder / name).parent.mkdir(exist_ok=True)
    state = {"a": torch.full((50_000,), value), "b": torch.full((500_000,), value)}
    torch.save(state, file)
    os.utime(file, (time.time() - age,) * 2)
    return state


def cached_files(hub):
    return list((hub / "hub" / "ckptio").glob("*"))


@pytest.mark.parametrize(
    "features", [*SERVERS, {"ranges"}, set()], ids=lambda names: "+".join(sorted(names))
)
@pytest.mark.parametrize("cache_dir", [None, False])
def test_any_server_will_do(cache_dir, features, web):
    web.features = features
    state = publish(web, 1, "é 100%.pt")
    assert_identical(ckptio.load(f"{web.url}/é 100%.pt", cache_dir=cache_dir), state)
    assert_identical(ckptio.load(f"{web.url}/é 100%.pt", keys=["a"]), {"a": state["a"]})


@pytest.mark.parametrize("features", SERVERS, ids=lambda names: "+".join(sorted(names)))
def test_an_unchanged_url_is_not_downloaded_again_and_a_changed_one_is(features, web, hub):
    web.features, url = features, f"{web.url}/model.pt"
    for value in 1, 2:
        state = publish(web, value, age=100 - value)
        assert_identical(ckptio.load(url), state)
        web.sent = 0
        assert_identical(ckptio.load(url), state)
        assert web.sent <= 1
        assert len(cached_files(hub)) == 1


@pytest.mark.parametrize(("features", "age"), [({"length"}, 100), ({"date", "conditions"}, -5)])
def test_nothing_is_kept_that_could_change_unnoticed(features, age, web, hub):
    web.features = features
    publish(web, 1, age=age)
    ckptio.load(f"{web.url}/model.pt")
    assert cached_files(hub) == []


def test_cache_dir_chooses_the_folder_or_none(web, hub, path):
    publish(web, 1)
    ckptio.load(f"{web.url}/model.pt", cache_dir=False)
    ckptio.load(f"{web.url}/model.pt", cache_dir=path.parent)
    assert (len(cached_files(hub)), len(os.listdir(path.parent))) == (0, 1)


def test_urls_that_end_alike_are_different_files(web, hub):
    web.features = {"length", "date", "conditions"}
    states = [publish(web, value, f"{value}/model.pt") for value in (1, 2)]
    for value, state in enumerate(states, 1):
        assert_identical(ckptio.load(f"{web.url}/{value}/model.pt"), state)
    ckptio.load(f"{web.url}/1/model.pt?revision=2")
    assert len(cached_files(hub)) == 3


def test_a_signed_query_is_sent_as_it_is_and_is_no_part_of_the_files_name(web, hub):
    state = publish(web, 1)
    assert_identical(ckptio.load(f"{web.url}/redirect/model.pt?{SIGNED}"), state)
    assert {target.partition("?")[2] for target in web.requests} == {SIGNED}
    ckptio.load(f"{web.url}/redirect/model.pt?{SIGNED}2")
    [file] = cached_files(hub)
    assert b"SECRET" not in file.read_bytes()


@pytest.mark.parametrize(
    ("faults", "error", "requests"),
    [
        ([404], FileNotFoundError, 1),
        ([403], PermissionError, 1),
        ([503] * 9, ConnectionError, 4),
        (["drop"] * 9, ConnectionError, 4),
    ],
)
def test_faults_raise_after_bounded_tries_and_show_no_secret(faults, error, requests, web, hub):
    publish(web, 1)
    web.features, web.faults = {"length", "etag"}, faults
    url = f"{web.url.replace('//', '//me:' + 'SECRET@')}/model.pt?{SIGNED}"
    with pytest.raises(error, match=r"model\.pt") as caught:
        ckptio.load(url)
    assert "SECRET" not in "".join(traceback.format_exception(caught.value))
    assert (len(web.requests), cached_files(hub)) == (requests, [])


@pytest.mark.parametrize("features", SERVERS[:3], ids=lambda names: "+".join(sorted(names)))
def test_passing_faults_are_retried(features, web):
    state = publish(web, 1)
    web.features, web.faults = features, [503, "drop", "drop"]
    assert_identical(ckptio.load(f"{web.url}/model.pt"), state)


def test_a_file_replaced_between_two_ranges_is_never_mixed(web):
    publish(web, 1)
    lock, replace = threading.Lock(), functools.cache(lambda: publish(web, 2))

    def replace_once():
        with lock:  # The tensors' ranges are fetched side by side, in any order.
            replace()

    web.faults = [None] * 6 + [replace_once] * 3
    loaded = ckptio.load(f"{web.url}/model.pt", cache_dir=False, verify=False)
    assert not web.faults
    assert_identical(loaded, publish(web, 2))


def test_a_damaged_copy_is_fetched_again_and_a_damaged_original_is_not_kept(web, hub):
    state, url = publish(web, 1), f"{web.url}/model.pt"
    ckptio.load(url)
    flip_bit(*cached_files(hub), 100_000)
    assert_identical(ckptio.load(url), state)
    damage_record(web.folder / "model.pt")
    with pytest.raises(ckptio.CorruptCheckpointError, match=f"{url} is damaged"):
        ckptio.load(url)
    assert cached_files(hub) == []


def test_chosen_keys_come_by_ranges(web):
    state = publish(web, 1)
    assert_identical(ckptio.load(f"{web.url}/model.pt", keys=["a"]), {"a": state["a"]})
    assert web.sent < 1.02 * state["a"].nbytes


@pytest.mark.parametrize("cache_dir", [None, False])
def test_other_formats_load_and_an_error_page_is_named(cache_dir, web):
    state = {"a": torch.arange(5)}
    torch.save(state, web.folder / "old.pt", _use_new_zipfile_serialization=False)
    safetensors.torch.save_file(state, web.folder / "a.safetensors")
    for name in ["a.safetensors", "old.pt"][: 2 if torch.__version__ >= "2.10" else 1]:
        assert_identical(ckptio.load(f"{web.url}/{name}", cache_dir=cache_dir), state)
    for text, what in ("<html>Sign in", "HTML page"), ("", "is empty"):
        (web.folder / "page.pt").write_text(text)
        with pytest.raises(ckptio.CorruptCheckpointError, match=what):
            ckptio.load(f"{web.url}/page.pt", cache_dir=cache_dir)


def test_a_download_reports_its_progress_once(web):
    publish(web, 1)
    calls, size = [], (web.folder / "model.pt").stat().st_size
    ckptio.load(f"{web.url}/model.pt", progress=lambda *counts: calls.append(counts))
    assert calls == sorted(calls)
    assert calls[-1] == (size, size)


def test_http_cannot_be_saved_to_or_mapped(web):
    with pytest.raises(ValueError, match="can only be loaded"):
        ckptio.save(1, f"{web.url}/model.pt")
    with pytest.raises(ValueError, match="local file"):
        ckptio.load(f"{web.url}/model.pt", mmap=True)


def test_a_download_by_ranges_starts_no_threads_whose_stacks_would_fill_a_memory_limit(web):
    state = {"weight": torch.zeros(16_000_000)}
    torch.save(state, web.folder / "model.pt")
    counts = []

    def count_threads(*_):
        counts.append(sum(each.name.startswith("ckptio") for each in threading.enumerate()))

    before = sum(each.name.startswith("ckptio") for each in threading.enumerate())
    loaded = ckptio.load(f"{web.url}/model.pt", cache_dir=False, progress=count_threads)
    assert_identical(loaded, state)
    assert max(counts) - before < 8
