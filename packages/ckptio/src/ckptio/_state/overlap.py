"""Copy the tensors that only an optimizer changes during the next forward and backward pass."""

import time
from collections.abc import Callable

import torch
from torch.utils.hooks import RemovableHandle

from ckptio._base import torch_compat
from ckptio._base.threads import Task
from ckptio._state.entries import State
from ckptio._state.tensors import innermost, storage_of, tensors_in

# torch counts an in-place change only once it has ended. If no optimizer step comes to check the
# counts, the background job does so after this long.
_SETTLING_SECONDS = 1.0


class Overlap:
    """Makes optimizers wait, before their next step, for the copy of their tensors."""

    def __init__(self) -> None:
        self._hooks: dict[torch.optim.Optimizer, RemovableHandle] = {}
        self._begun: list[LateCopy] = []

    def prepare(self, state: State) -> "LateCopy":
        """Choose the tensors of `state` that a save may copy after it has returned."""
        self._settle()
        # A CUDA graph's replay runs no hook, so nothing would make that step wait.
        optimizers = {
            optimizer
            for optimizer in state.optimizers()
            if not any(group.get("capturable") for group in optimizer.param_groups)
        }
        for optimizer in optimizers - self._hooks.keys():
            # It stays until `close`, since removing a hook while the hooks run is an error.
            hook = torch.compiler.disable(lambda *arguments: self._settle())
            self._hooks[optimizer] = optimizer.register_step_pre_hook(hook)
        owned = [
            ([group["params"] for group in each.param_groups], list(each.state.values()))
            for each in optimizers
        ]
        return LateCopy(list(tensors_in(owned)), self._begun.append)

    def close(self) -> None:
        self._settle()
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def _settle(self) -> None:
        for each in list(self._begun):
            each.settle()
        self._begun[:] = [each for each in self._begun if not each.is_settled]


class LateCopy:
    """The tensors that one save copies late, and the check that nothing has changed them first.

    Attributes:
        addresses: Where their storages start.
    """

    def __init__(self, tensors: list[torch.Tensor], on_begin: Callable[["LateCopy"], None]) -> None:
        self._on_begin = on_begin
        self.addresses: set[int] = set()
        self._versions: list[tuple[torch.Tensor, int]] = []
        for tensor in tensors:
            inner = innermost(tensor)
            storage = storage_of(inner)
            # The rest of a larger storage may be a buffer, which a forward pass changes.
            if isinstance(storage, torch.UntypedStorage) and storage.nbytes() == inner.nbytes:
                self.addresses.add(storage.data_ptr())
                self._versions.append((tensor, torch_compat.version_of(tensor)))
        self._check = Task(self._check_versions)
        self._deadline = float("inf")

    @property
    def is_settled(self) -> bool:
        return self._check.is_done

    def begin(self, copy: Callable[[], None]) -> None:
        self._copy = Task(copy)
        self._on_begin(self)

    def keeps_waiting(self) -> bool:
        """Make the copy. Then tell whether the check should still be left to the next step."""
        self._copy.run()
        self._copy.wait()
        self._deadline = min(self._deadline, time.monotonic() + _SETTLING_SECONDS)
        return not self.is_settled and time.monotonic() < self._deadline

    def settle(self) -> None:
        """Finish the copy and the check. The tensors may change after this."""
        for task in self._copy, self._check:
            task.run()
            task.wait()

    def finish(self) -> None:
        """As `settle`, but raise if the copy is not what was saved."""
        self._copy.result()
        self._check.result()

    def _check_versions(self) -> None:
        versions = self._versions
        self._versions = []
        if changed := [each for each, was in versions if torch_compat.version_of(each) != was]:
            raise RuntimeError(
                "The step was not saved. With overlap=True, only an optimizer's step may change "
                f"its tensors after `save`, but something else has changed {len(changed)} of them, "
                f"the first of shape {tuple(changed[0].shape)}. Call manager.wait() before such a "
                "change, or turn overlap off."
            )
