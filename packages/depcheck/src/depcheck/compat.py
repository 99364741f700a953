"""PaddleNLP's `import_utils`, under the same names and signatures."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, TypeVar, overload

from depcheck import _install
from depcheck._check import check
from depcheck._lazy import import_object
from depcheck._locate import attributes, locate
from depcheck._names import is_import_name, normalize
from depcheck._owners import owner_of
from depcheck._requirement import Requirement
from depcheck._swap import Swap
from depcheck._wrapping import wrap

__all__ = [
    "_is_package_available",
    "auto_dynamic_graph_pybind",
    "dynamic_graph_pybind_context",
    "import_module",
    "install_package",
    "is_datasets_available",
    "is_fast_tokenizer_available",
    "is_g2p_en_available",
    "is_package_available",
    "is_paddle_available",
    "is_paddle_cuda_available",
    "is_paddlenlp_ops_available",
    "is_protobuf_available",
    "is_psutil_available",
    "is_sentencepiece_available",
    "is_tiktoken_available",
    "is_tokenizers_available",
    "is_torch_available",
    "is_transformers_available",
    "pybind_ops_list",
    "uninstall_package",
]

_Method = TypeVar("_Method")

pybind_ops_list = [
    "update_inputs_v2",
    "save_output",
    "set_preids_token_penalty_multi_scores",
    "rebuild_padding_v2",
    "append_attention",
    "save_output_dygraph",
    "per_token_group_quant",
    "per_tensor_quant_fp8",
]
# The `cache_dir` that each distribution was installed into. `uninstall_package` has no such
# argument, so it looks here.
_cache_dirs: dict[str, str] = {}


def is_package_available(package_name: str) -> bool:
    """Say whether this module exists as a file. Built-in modules and namespace packages don't."""
    module = locate(package_name) if is_import_name(package_name) else None
    return module is not None and module.file is not None


@overload
def _is_package_available(pkg_name: str, return_version: Literal[False] = False) -> bool: ...
@overload
def _is_package_available(pkg_name: str, return_version: Literal[True]) -> tuple[bool, str]: ...
def _is_package_available(pkg_name: str, return_version: bool = False) -> bool | tuple[bool, str]:
    """Say whether this import name belongs to an installed distribution, and at which version."""
    module = locate(pkg_name) if is_import_name(pkg_name) else None
    owner = owner_of(module) if module and check(pkg_name) else None
    version = owner.version if owner else None
    return (version is not None, version or "N/A") if return_version else version is not None


def is_datasets_available() -> bool:
    return is_package_available("datasets")


def is_protobuf_available() -> bool:
    return is_package_available("google.protobuf")


def is_paddle_available() -> bool:
    return is_package_available("paddle")


def is_paddle_cuda_available() -> bool:
    """Say whether paddle sees a CUDA device. This imports paddle."""
    return is_paddle_available() and bool(import_object("paddle.device.cuda.device_count")() > 0)


def is_g2p_en_available() -> bool:
    return _is_package_available("g2p_en")


def is_sentencepiece_available() -> bool:
    return _is_package_available("sentencepiece")


def is_tiktoken_available() -> bool:
    return is_package_available("tiktoken")


def is_psutil_available() -> bool:
    return is_package_available("psutil")


def is_torch_available() -> bool:
    return is_package_available("torch")


def is_fast_tokenizer_available() -> bool:
    return is_package_available("fast_tokenizer")


def is_tokenizers_available() -> bool:
    return is_package_available("tokenizers")


def is_paddlenlp_ops_available() -> bool:
    return is_package_available("paddlenlp_ops")


def is_transformers_available() -> bool:
    return is_package_available("transformers")


def install_package(
    package_name: str,
    version: str | None = None,
    module_name: str | None = None,
    cache_dir: str | None = None,
) -> None:
    """Install from the index `$PYPI_MIRROR`, if set, so that the next import gets this version.

    `cache_dir` is a folder to install into, and goes on `sys.path`.
    """
    requirement = f"{package_name}=={version}" if version else package_name
    index_url = os.environ.get("PYPI_MIRROR")
    _, outdated = _install.install_quietly(requirement, cache_dir or None, index_url)
    name = Requirement(requirement).name
    if cache_dir:
        _cache_dirs[normalize(name)] = os.path.abspath(cache_dir)
    _unload(module_name or name.replace("-", "_"))
    _install.warn_to_restart([module for module in outdated if module in sys.modules])


def uninstall_package(package_name: str, module_name: str | None = None) -> None:
    """Uninstall the package if it is installed, so that the next import fails."""
    cache_dir = _cache_dirs.get(normalize(package_name))
    was_cached = cache_dir is not None and _install.uninstall(package_name, target=cache_dir)
    if was_cached or _install.uninstall(package_name):
        _unload(module_name or package_name.replace("-", "_"))


def import_module(module_name: str) -> Any:
    """Return the attribute `"package.attribute"`, or None if it or a module it needs is absent."""
    if "." not in module_name:
        raise ValueError(f"{module_name!r} has no dot. Name an attribute, as in 'os.getcwd'.")
    try:
        return import_object(module_name, default=None)
    except ModuleNotFoundError:
        return None


@contextmanager
def dynamic_graph_pybind_context() -> Iterator[None]:
    """Swap `paddlenlp_ops` ops for their `f_` versions, unless DYNAMIC_INFERENCE_MODE is off."""
    is_on = os.environ.get("DYNAMIC_INFERENCE_MODE", "1").lower() in ("1", "true", "t", "yes", "y")
    alternatives = {name: f"f_{name}" for name in pybind_ops_list if is_on}
    with Swap("paddlenlp_ops", alternatives, strict=False):
        yield


def auto_dynamic_graph_pybind(func: _Method) -> _Method:
    """Run a method in `dynamic_graph_pybind_context()`."""
    wrapped: _Method = wrap(func, dynamic_graph_pybind_context, dynamic_graph_pybind_context)
    return wrapped


def _unload(name: str) -> None:
    """Remove a module and its submodules from `sys.modules`."""
    parent, _, child = name.rpartition(".")
    if attributes(parent).get(child, ...) is sys.modules.get(name):
        del attributes(parent)[child]  # Or `from parent import child` would still find it.
    for each in list(sys.modules):
        if each == name or each.startswith(f"{name}."):
            sys.modules.pop(each, None)
