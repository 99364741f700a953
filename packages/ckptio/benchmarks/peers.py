"""The other ways to save and load a flat dict of tensors, each with its default settings.

A loader that only maps its file has its tensors read, since a training run would read them too.
"""

import io
import os
from collections.abc import Callable
from typing import NamedTuple

import fastsafetensors
import flashpack.deserialization
import fsspec
import obstore
import safetensors.torch
import tensorizer
import torch
import torch.distributed.checkpoint as dcp
import torch_checkpointing
from lightning.fabric.utilities import cloud_io
from runai_model_streamer import SafetensorsStreamer
from s3torchconnector import S3Checkpoint, S3ClientConfig
from tensorizer.stream_io import open_stream
from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

import ckptio


class Peer(NamedTuple):
    """One with no `write` loads a safetensors file."""

    write: Callable | None
    load: Callable | None
    syncs: bool = False
    checks: bool = False

    def prepare(self, state, place):
        """Write the file that it loads."""
        if self.write:
            self.write(state, place)
            return
        with fsspec.open(place, "wb") as file:
            file.write(safetensors.torch.save(state))


def savers(peers):
    return {
        f"{name}, {'synced' if peer.syncs else 'not synced'}": peer
        for name, peer in peers.items()
        if peer.write
    }


def loaders(peers):
    return {
        f"{name}, {'checked' if peer.checks else 'not checked'}": peer
        for name, peer in peers.items()
        if peer.load
    }


def in_memory(tensors):
    return {name: tensor.clone() for name, tensor in tensors.items()}


def tensorizer_stream(place, mode):
    if not place.startswith("s3://"):
        return place
    # Its default endpoint is a public one.
    endpoint = os.environ["AWS_ENDPOINT_URL_S3"]
    login = os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
    return open_stream(place, mode, *login, endpoint, force_http=True, s3_signature_version="s3v4")


def tensorizer_save(state, place):
    serializer = tensorizer.TensorSerializer(tensorizer_stream(place, "wb"))
    serializer.write_state_dict(state)
    serializer.close()


def tensorizer_load(place):
    with tensorizer.TensorDeserializer(tensorizer_stream(place, "rb"), device="cpu") as tensors:
        return dict(tensors)


def streamer_load(place):
    os.environ["RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING"] = "0"
    with SafetensorsStreamer() as streamer:
        streamer.stream_file(place)
        return dict(streamer.get_tensors())


def fastsafetensors_load(path):
    with fastsafetensors.fastsafe_open(path, nogds=True) as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def checkpointing_manager():
    config = torch_checkpointing.CheckpointManager.Config.with_sync_save()
    config.storage_config = LocalFileSystemStorageConfig(use_direct_io=False)  # That fails here.
    return config.build()


def connector():
    return S3Checkpoint(
        os.environ["AWS_DEFAULT_REGION"],
        os.environ["AWS_ENDPOINT_URL_S3"],
        S3ClientConfig(force_path_style=True),
    )


def connector_save(state, url):
    with connector().writer(url) as file:
        torch.save(state, file)


def connector_load(url):
    with connector().reader(url) as file:
        return torch.load(file)


def in_obstore(url):
    bucket, _, key = url.removeprefix("s3://").partition("/")
    options = {"allow_http": True, "timeout": "10m"}
    endpoint = os.environ["AWS_ENDPOINT_URL_S3"]
    return obstore.store.S3Store(bucket, endpoint=endpoint, client_options=options), key


def obstore_save(state, url):
    file = io.BytesIO()  # Its own writer keeps buffers that torch reuses.
    torch.save(state, file)
    obstore.put(*in_obstore(url), file.getbuffer())


def obstore_load(url):
    return torch.load(io.BytesIO(obstore.get(*in_obstore(url)).bytes()))


def fsspec_save(state, url):
    with fsspec.open(url, "wb") as file:
        torch.save(state, file)


def fsspec_load(url):
    with fsspec.open(url) as file:
        return torch.load(file)


ON_A_DISK = {
    "ckptio": Peer(ckptio.save, ckptio.load, syncs=True, checks=True),
    "torch": Peer(torch.save, torch.load),
    "safetensors": Peer(
        safetensors.torch.save_file, lambda path: in_memory(safetensors.torch.load_file(path))
    ),
    "torch.distributed.checkpoint": Peer(
        lambda state, path: dcp.save(state, checkpoint_id=path), None, syncs=True
    ),
    "torch_checkpointing": Peer(
        lambda state, path: checkpointing_manager().save(path, {"model": state}),
        lambda path: checkpointing_manager().load(path, into={"model": None})["model"],
    ),
    "tensorizer": Peer(tensorizer_save, tensorizer_load),
    "flashpack": Peer(
        lambda state, path: flashpack.pack_to_file(state, path, target_dtype=None),
        lambda path: in_memory(flashpack.deserialization.revert_from_file(path)),
        syncs=True,
    ),
    "fastsafetensors": Peer(None, fastsafetensors_load),
    "Run:ai's streamer": Peer(None, streamer_load),
}

# The server decides when an upload is durable.
ON_S3 = {
    "ckptio": Peer(ckptio.save, ckptio.load, checks=True),
    "Lightning": Peer(cloud_io._atomic_save, cloud_io._load),
    "torch on fs.open": Peer(fsspec_save, fsspec_load),
    "torch on s3torchconnector": Peer(connector_save, connector_load),
    "torch on obstore": Peer(obstore_save, obstore_load),
    "tensorizer": Peer(tensorizer_save, tensorizer_load),
    "Run:ai's streamer": Peer(None, streamer_load),
}
