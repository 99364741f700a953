"""GPT-2 to and from MinIO, beside the other clients."""

import contextlib
import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import fsspec
import peers
import torch

import ckptio
from testkit.bench import Report, extra_memory, race
from testkit.kill import Child
from testkit.proxy import Proxy
from testkit.s3 import S3Server
from testkit.server import MISSING_SERVER
from testkit.workloads import gpt2_weights, with_adamw_state

DELAY, RATE = 0.02, 10e6


@contextlib.contextmanager
def slow_link(server):
    """Send new S3 clients through a proxy, which has a process of its own."""
    with Child("-m", "testkit.proxy", server.port, DELAY, RATE, timeout=3600) as proxy:
        proxy.wait_for("\n")
        fsspec.get_filesystem_class("s3").clear_instance_cache()
        endpoints = dict.fromkeys(["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"], proxy.output.strip())
        with mock.patch.dict(os.environ, endpoints):
            yield
    fsspec.get_filesystem_class("s3").clear_instance_cache()


def prepare(state, bucket):
    """Give each peer an object in its own format, and return their URLs."""
    urls = {}
    for number, (name, peer) in enumerate(peers.ON_S3.items()):
        urls[name] = f"{bucket}/{number}.{'pt' if peer.write else 'safetensors'}"
        peer.prepare(state, urls[name])
        loaded = peer.load(urls[name])
        if not all(torch.equal(loaded[key], tensor) for key, tensor in state.items()):
            raise AssertionError(f"{name} has loaded other values than were saved.")
    return urls


def compare(report, title, state, urls, target, **options):
    every = peers.ON_S3.items()
    saves = {name: partial(peer.write, state, urls[name]) for name, peer in every if peer.write}
    loads = {name: partial(peer.load, urls[name]) for name, peer in every}
    forget = ckptio.get_filesystem(urls["ckptio"]).invalidate_cache
    for verb, contenders in ("save", saves), ("load; only ckptio checks", loads):
        seconds = race(contenders, before=forget, **options)
        report.times(f"GPT-2, {title}: {verb}", seconds)
        ours = seconds.pop("ckptio")
        report.at_most("times as long as the best peer", ours / min(seconds.values()), target)


def memory(report, title, state, url):
    jobs = {"save": partial(ckptio.save, state, url), "load": partial(ckptio.load, url)}
    sizes = {name: extra_memory(job) / 1e6 for name, job in jobs.items()}
    report.figures(f"{title}: extra memory", {name: f"{mb:.0f} MB" for name, mb in sizes.items()})
    report.at_most("in MB", max(sizes.values()), 512)


def partial_load(report, server, state, url):
    with Proxy(server.port) as counter:
        ckptio.load(url, keys=["state_dict"], storage_options={"endpoint_url": counter.url})
    size = sum(weight.nbytes for weight in state["state_dict"].values())
    figures = {"downloaded": f"{counter.downloaded:,} B", "their size": f"{size:,} B"}
    report.figures("The weights out of GPT-2 with AdamW state", figures)
    report.at_most("times their size", counter.downloaded / size, 1.1)


def main(server):
    report = Report()
    state = gpt2_weights()
    urls = prepare(state, server.new_bucket())
    url = urls["ckptio"]
    compare(report, "loopback", state, urls, 1.1, rounds=3)
    with slow_link(server):
        # One round: the peers that use one connection take a minute each.
        title = f"{DELAY * 1000:.0f} ms and {RATE / 1e6:.0f} MB/s a connection"
        compare(report, title, state, urls, 1, rounds=1, warm_up=False)
        state = with_adamw_state(state)
        if sys.platform == "linux":
            memory(report, "GPT-2 with AdamW state, on that link", state, url)
    ckptio.save(state, url)
    partial_load(report, server, state, url)


if __name__ == "__main__":
    if not S3Server.is_installed():
        sys.exit(f"This benchmark needs `minio` on the PATH, {MISSING_SERVER}.")
    with tempfile.TemporaryDirectory() as folder, S3Server(Path(folder, "s3")) as server:
        main(server)
