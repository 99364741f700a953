"""A server that stops answering ends a transfer, and one that is only slow does not."""

import contextlib
import socket
import threading

import pytest
import torch

import ckptio
from ckptio._storage import stalls
from testkit.compare import assert_identical
from testkit.proxy import Proxy
from testkit.waiting import wait_until

pytestmark = pytest.mark.slow

OLD, LARGE = {"n": 1}, [torch.ones(3_000_000) for _ in range(4)]


@pytest.fixture
def impatient(monkeypatch):
    """Returns a block in which a stall is a matter of seconds."""

    @contextlib.contextmanager
    def block(seconds=1.5):
        with monkeypatch.context() as patch:
            patch.setattr(stalls, "STALL_SECONDS", seconds)
            yield

    return block


@pytest.mark.parametrize("scheme", ["s3", "az", "gs"])
@pytest.mark.compat
def test_every_kind_of_request_gives_up_on_a_frozen_server(scheme, request, impatient):
    server = request.getfixturevalue(scheme)
    ckptio.save(OLD, url := f"{(bucket := server.new_bucket())}/a.pt")
    with server.thawing(), impatient():
        server.freeze()
        for action in (
            lambda: ckptio.save(LARGE, url),
            lambda: ckptio.load(url),
            lambda: ckptio.CheckpointManager(bucket).restore({}),
        ):
            with pytest.raises(TimeoutError, match=f"{bucket}.*stopped answering"):
                action()
    assert ckptio.verify(url).unchecked == 0  # The server may yet get a request, but only whole.


@pytest.mark.parametrize("moment", ["before", "during"])
def test_a_stalled_upload_is_aborted_when_the_server_is_back(moment, s3, impatient):
    ckptio.save(OLD, url := f"{s3.new_bucket()}/a.pt")
    with Proxy(s3.port) as proxy:
        options = {"storage_options": {"endpoint_url": proxy.url}}
        proxy.should_cut = lambda: proxy.uploaded > 8e6 and moment == "during" and s3.freeze()
        with s3.thawing(), impatient():
            if moment == "before":
                s3.freeze()
            with pytest.raises(TimeoutError):
                ckptio.save(LARGE, url, **options)
            proxy.should_cut, answered = lambda: False, proxy.downloaded
        wait_until(lambda: proxy.downloaded > answered and not s3.open_uploads(url))
    assert ckptio.load(url) == OLD


def test_one_connection_that_hangs_is_replaced(s3, impatient):
    with Proxy(s3.port) as proxy, impatient(6):
        chosen, released = threading.Lock(), threading.Event()
        proxy.should_cut = lambda: (
            proxy.uploaded > 8e6 and chosen.acquire(blocking=False) and released.wait()
        )
        url = f"{s3.new_bucket()}/a.pt"
        ckptio.save(LARGE, url, storage_options={"endpoint_url": proxy.url})
        released.set()
    assert chosen.locked()
    assert_identical(ckptio.load(url), LARGE)


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_slow_download_is_no_stall(scheme, request, impatient):
    server = request.getfixturevalue(scheme)
    ckptio.save(state := torch.ones(1_500_000), url := f"{server.new_bucket()}/a.pt")
    with Proxy(server.port, rate=1.5e6) as proxy, impatient(3):  # One request takes four seconds.
        assert_identical(ckptio.load(url, storage_options={"endpoint_url": proxy.url}), state)


def test_an_upload_that_buffers_hide_is_no_stall(s3, impatient):
    url, state = f"{s3.new_bucket()}/a.pt", torch.ones(250_000)
    with Proxy(s3.port, rate=3e5) as proxy, impatient(4.5):  # The socket takes it all at once.
        ckptio.save(state, url, storage_options={"endpoint_url": proxy.url})
    assert_identical(ckptio.load(url), state)


def test_a_web_server_that_never_answers(impatient):
    pytest.importorskip("aiohttp")
    with socket.create_server(("127.0.0.1", 0)) as server, impatient():
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.pt"
        with pytest.raises(TimeoutError, match=r"a\.pt.*stopped answering"):
            ckptio.load(url)
