"""A simulated machine with two GPUs, on which torch's real CUDA build runs.

`runtime.c` stands in for NVIDIA's libraries, and `kernels` computes each operator on the CPU. The
host can't read device memory, and a copy to pinned memory lands only at a sync. Kernels run at
once, so the order of streams and all timing are outside the simulation.
"""

import ctypes
import functools
from typing import NamedTuple

RUNTIME = "libsimulated_cuda.so"


class Counts(NamedTuple):
    """What this process has asked of the runtime. torch's own statistics have the device's bytes.

    Attributes:
        syncs: How often the host has waited for a device, a stream or an event.
        pinned_bytes: The host memory that is pinned now.
        contexts: The devices on which it has a context.
    """

    syncs: int
    pinned_bytes: int
    contexts: set[int]


def counts() -> Counts:
    syncs, pinned_bytes, *has_context = (ctypes.c_int64 * 4).in_dll(runtime(), "simulated_counts")
    return Counts(syncs, pinned_bytes, {index for index, has in enumerate(has_context) if has})


@functools.cache
def runtime() -> ctypes.CDLL:
    library = ctypes.CDLL(RUNTIME)
    library.simulated_host_view.argtypes = [ctypes.c_void_p]
    library.simulated_host_view.restype = ctypes.c_void_p
    return library
