"""Pin host memory, so that copies from a GPU run at the bus's speed."""

import contextlib
import mmap
import os
import warnings
import weakref

import torch

_PORTABLE = 1  # cudaHostRegisterPortable: the memory counts as pinned for every GPU.


def pin(memory: torch.Tensor, device: torch.device, owner: object) -> None:
    """Pin a flat tensor of bytes for as long as `owner` lives. If the driver refuses, only warn.

    torch's pinned allocator would round up to a power of two, and keep the memory.
    """
    # The driver would fault the pages in one by one, under a lock.
    memory[:: mmap.PAGESIZE].zero_()
    runtime = torch.cuda.cudart()
    with torch.cuda.device(device):  # Or this thread would make a context on GPU 0.
        status = runtime.cudaHostRegister(memory.data_ptr(), len(memory), _PORTABLE)
        if int(status) == 0:
            weakref.finalize(owner, _unpin, memory, device, os.getpid()).atexit = False
            return
        # torch does not bind cudaGetLastError, but it calls that after each kernel launch.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device=device)
    warnings.warn(
        f"The CUDA driver refused to pin the memory for background saves "
        f"({runtime.cudaGetErrorString(status)}). They still work, but pause training for longer.",
        stacklevel=1,
    )


def _unpin(memory: torch.Tensor, device: torch.device, pid: int) -> None:
    if os.getpid() == pid:  # A forked child may not call CUDA.
        with torch.cuda.device(device):
            torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())
