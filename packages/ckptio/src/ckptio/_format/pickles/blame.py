"""Tell whether an error from unpickling means a malformed file, or has another cause.

When in doubt it is another cause, because a restore passes over a file that is called corrupt.
"""

import pickle
import traceback

import torch

from ckptio._base.errors import damaged, unreadable
from ckptio._format.pickles.scan import Scan

_RESTRICTED = "torch._weights_only_unpickler"
# What tensors and plain values are rebuilt from. A class from anywhere else can raise by itself.
_BUILT_IN = {
    "torch",
    "torch._utils",
    "torch._tensor",
    "torch.storage",
    "torch.nn.parameter",
    "torch.serialization",
    _RESTRICTED,
    "builtins",
    "__builtin__",
    "collections",
    "_codecs",
}
_OF_THE_MACHINE = (
    MemoryError,
    ImportError,
    OSError,
    Warning,
    torch.cuda.OutOfMemoryError,
    getattr(torch, "AcceleratorError", MemoryError),
)
_PLACING = "default_restore_location"
# These functions fail if the machine lacks a device or a class, or run a subclass's own code.
_NEED_MORE = ("_rebuild_device", "_rebuild_wrapper", "_set_obj_state", "find_class", _PLACING)


def raise_if_malformed(error: Exception, found: Scan, name: str, record: str | None) -> None:
    """Judge an error that was caught right around the unpickling, by the code that raised it."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][1:]
    modules = {str(frame.f_globals.get("__name__")) for frame in frames}
    functions = {frame.f_code.co_name for frame in frames}
    if _PLACING in functions and (unknown := sorted(filter(_is_unknown, found.locations))):
        problem = (
            f"has tensors on {unknown[0][:40]!r}, which this torch does not know as a device. "
            "Import its package, or pass map_location='cpu'. If there is none, the file is damaged."
        )
        raise unreadable(name, problem, record) from error
    if (
        isinstance(error, _OF_THE_MACHINE)
        or any(module not in _BUILT_IN and not module.startswith("encodings") for module in modules)
        or any(function.startswith(_NEED_MORE) for function in functions)
    ):
        return
    others = found.modules - _BUILT_IN
    if _RESTRICTED in modules:
        others &= _allowed_modules()
    if isinstance(error, pickle.UnpicklingError):
        is_malformed = _RESTRICTED not in modules  # Otherwise it is a refusal.
    else:  # Compiled code leaves no frame, so outside torch's functions any class may have raised.
        is_malformed = "torch._utils" in modules or not others
    if is_malformed:
        fact = f"describes no valid object ({type(error).__name__}: {str(error)[:200]})"
        raise damaged(name, fact if record else f"it {fact}", record) from error


def _is_unknown(location: str) -> bool:
    try:
        torch.device(location)
    except (RuntimeError, ValueError, TypeError):
        return True
    return False


def _allowed_modules() -> set[str]:
    return {
        each[1].rpartition(".")[0] if isinstance(each, tuple) else each.__module__
        for each in torch.serialization.get_safe_globals()
    }
