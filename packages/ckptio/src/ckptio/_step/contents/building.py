"""Turn a part of a tree of stand-ins into real values, with its dense tensors `Deferred`."""

import collections
import pickle
from typing import Any

import torch

from ckptio._base import torch_compat
from ckptio._format.pickles import inert
from ckptio._format.pickles.hardening import restricted_unpickler
from ckptio._format.pickles.unpickling import refusal
from ckptio._state.deferred import Backlog, Stored
from ckptio._step.chunks import Sharding
from ckptio._step.contents.files import Contents
from ckptio._step.contents.leaves import Dense, as_dense
from ckptio._step.contents.ranges import Storages
from ckptio._step.skeleton import meta
from ckptio._step.twins import empty_like


class StoredTensor(Stored):
    """A dense tensor in any checkpoint. `like` has its shape and dtype, on the meta device."""

    def __init__(
        self, storages: Storages, dense: Dense, like: torch.Tensor, sharding: Sharding
    ) -> None:
        self.dense = dense
        self._storages = storages
        self._like = like
        self._sharding = sharding

    def storage(self) -> torch.UntypedStorage:
        return self._like.untyped_storage()

    def check(self) -> None:
        is_tensor = torch.is_tensor(self.twin) and not torch.nn.parameter.is_lazy(self.twin)
        target = self.twin if is_tensor and self.twin.shape == self.dense.shape else self._like
        for chunk in self._sharding.chunks_of(target):
            self._storages.check(self.dense, chunk)

    def copy_into(self, target: torch.Tensor) -> None:
        for chunk in () if target.is_meta else self._sharding.chunks_of(target):
            self._storages.fill(self.dense, chunk)
        torch.autograd.graph.increment_version(target)

    def read(self) -> torch.Tensor:
        new: torch.Tensor = empty_like(self._like, self.twin, on_host=False)
        self.copy_into(new)
        return new


class StoredTensors(Backlog):
    """Those of one checkpoint."""

    def check(self) -> None:
        tensor: Any
        for tensor in self.waiting():
            tensor.stored.check()


class Builder:
    """What is shared in the checkpoint is shared among the values that one builder returns.

    Attributes:
        backlog: The tensors that it has deferred.
    """

    def __init__(self, contents: Contents) -> None:
        self.backlog = StoredTensors()
        self._contents = contents
        self._sharding = Sharding()
        self._built: dict[int, tuple[Any, Any]] = {}  # With the stand-in, which keeps its id.

    def build(self, node: Any) -> Any:
        if id(node) in self._built:
            return self._built[id(node)][0]
        kind = type(node)
        if kind is tuple:
            return tuple(map(self.build, node))
        if kind not in (dict, collections.OrderedDict, list):
            return self._leaf(node)
        result: Any = kind()
        self._built[id(node)] = result, node
        if kind is list:
            result += map(self.build, node)
        else:
            result.update((self.build(key), self.build(value)) for key, value in node.items())
        if kind is collections.OrderedDict:
            vars(result).update(self.build(vars(node)))  # A state dict's `_metadata`.
        return result

    def _leaf(self, node: Any) -> Any:
        if type(node) is inert.Call and (tensor := as_dense(node)):
            like = meta(tensor.shape, tensor.dtype)
            stored = StoredTensor(self._contents, tensor, like, self._sharding)
            return self.backlog.add(like, stored)
        stand_ins = inert.Call, inert.Global, inert.StorageRef, inert.LargeValue
        return self._unpickled(node) if type(node) in stand_ins else node

    def _unpickled(self, node: Any) -> Any:
        """Leave any other object to torch's restricted unpickler."""
        refs: list[inert.StorageRef] = []

        def number(ref: inert.StorageRef) -> tuple[Any, ...]:
            refs.append(ref)
            return *ref.fields[:2], len(refs) - 1

        def storage(fields: tuple[Any, ...]) -> object:
            ref = refs[fields[2]]
            return torch_compat.typed(self._contents.read(ref), ref.claim.dtype)

        unpickler = restricted_unpickler(inert.put_together(node, 2, number))
        unpickler.persistent_load = storage
        try:
            with torch_compat.rebuilding_tensors("cpu", weights_only=True):
                return unpickler.load()
        except pickle.UnpicklingError as error:
            raise refusal(self._contents.name, error, "read that entry with ckptio.load") from None
