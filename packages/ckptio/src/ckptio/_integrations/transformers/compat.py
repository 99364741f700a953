"""The private names of transformers that ckptio reads or replaces. `mixin` overrides its methods.

The Trainer has no storage plugin, and no public way to set where a resume begins. Checked against
transformers 5.3 to 5.27.
"""

import contextlib
import importlib
import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from ckptio._state.tensors import is_sharded

try:
    import safetensors.torch
    import transformers
    from transformers import modeling_utils
    from transformers import trainer as trainer_module
except ImportError as error:
    raise ImportError(
        "ckptio.transformers needs transformers and accelerate. Install the `transformers` extra "
        "of ckptio, or run `pip install transformers accelerate`."
    ) from error

_METHODS = (
    "_init_training_state",
    "_prepare_for_training",
    "_run_epoch",
    "_maybe_log_save_evaluate",
    "_finalize_training",
    "_evaluate",
    "_save_checkpoint",
    "_push_from_checkpoint",
    "_get_output_dir",
    "_load_from_checkpoint",
    "_load_best_model",
    "_issue_warnings_after_load",
    "_load_optimizer_and_scheduler",
    "_load_rng_state",
    "_hp_search_setup",
)
_NEEDED = [
    *((trainer_module.Trainer, name) for name in _METHODS),
    (trainer_module, "skip_first_batches"),
    (modeling_utils, "safe_save_file"),
]
# Whether the `on_save` of a built-in integration reads the folder. Any other is assumed to.
_READS_FOLDER: dict[str, Callable[[Any], bool]] = {
    "TrainerCallback.on_save": lambda callback: False,
    "TrackioCallback.on_save": lambda callback: False,
    "WandbCallback.on_save": lambda callback: bool(callback._log_model == "checkpoint"),
    "MLflowCallback.on_save": lambda callback: bool(getattr(callback, "_log_artifacts", True)),
}


def require_private_names() -> None:
    if missing := [name for owner, name in _NEEDED if not hasattr(owner, name)]:
        raise RuntimeError(
            f"ckptio needs {', '.join(missing)} from the Trainer, which transformers "
            f"{transformers.__version__} lacks. Use transformers 5.3 or later; if you do, upgrade "
            "ckptio."
        )


def require_supported(trainer: Any) -> None:
    """Refuse the settings under which the Trainer writes its checkpoints in other ways."""
    kind = trainer.accelerator.distributed_type.value
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    has_fsdp = trainer.is_fsdp_enabled or trainer.args.fsdp
    parameters = () if trainer.model is None else trainer.model.parameters()
    uses = {
        "FSDP's first version": has_fsdp and not trainer.accelerator.is_fsdp2,
        "DeepSpeed": trainer.is_deepspeed_enabled or trainer.args.deepspeed,
        "a sharded model": not has_fsdp and any(map(is_sharded, parameters)),
        "parallelism_config": parallelism
        and parallelism.total_size > parallelism.data_parallel_size,
        kind: kind not in ("NO", "FSDP") and not kind.startswith("MULTI_"),
    }
    if name := next((name for name, is_used in uses.items() if is_used), None):
        raise NotImplementedError(
            f"prepare_trainer supports one process, DDP and FSDP2, and this Trainer uses {name}. "
            "Leave it unprepared."
        )
    if trainer.args.enable_jit_checkpoint:
        raise ValueError(
            "enable_jit_checkpoint saves in place and in the middle of a step. Turn it off, and "
            "pass stop_signals=[signal.SIGTERM] to prepare_trainer."
        )


def reads_folder_on_save(callback: Any) -> bool:
    name = getattr(callback.on_save, "__qualname__", "")
    return _READS_FOLDER.get(name, lambda callback: True)(callback)


def overrides(owner: object, base: type, *names: str) -> bool:
    """Tell whether a subclass of `base` overrides one of these methods.

    It may read the files that the inherited method wrote, so they can't be written later.
    """
    subclasses = [cls for cls in type(owner).__mro__ if cls not in base.__mro__]
    users = [cls for cls in subclasses if not cls.__module__.startswith("ckptio.")]
    return any(name in vars(cls) for cls in users for name in names)


@contextlib.contextmanager
def diverted_writes(
    trainer: Any,
    optimizer: Callable[..., bool],
    weights: Callable[..., bool],
    shards: Callable[..., bool],
) -> Iterator[None]:
    """Offer these the calls of `torch.save`, safetensors' `save_file`, and the sharded `save`.

    One that returns True has taken over the write.
    """
    stock = trainer_module.Trainer
    model = trainer.accelerator.unwrap_model(trainer.model)
    writers: list[tuple[Any, str, Callable[..., bool]]] = []
    if not overrides(trainer, stock, "_save_optimizer_and_scheduler"):
        writers += [(torch, "save", optimizer)]
        if trainer.is_fsdp_enabled:
            writers += [(importlib.import_module("torch.distributed.checkpoint"), "save", shards)]
    if not (
        overrides(trainer, stock, "save_model", "_save")
        or overrides(model, modeling_utils.PreTrainedModel, "save_pretrained")
    ):
        writers += [(modeling_utils, "safe_save_file", weights)]
        writers += [(safetensors.torch, "save_file", weights)]
    with contextlib.ExitStack() as stack:
        for owner, name, offer in writers:
            stack.enter_context(_offered(owner, name, offer))
        yield


def skipping_nothing_of(loader: object) -> contextlib.AbstractContextManager[object]:
    """Keep the Trainer from rebuilding `loader`, which is at the right batch already."""
    return _offered(trainer_module, "skip_first_batches", lambda each, *_: each is loader and each)


def unlogged_loss(trainer: Any) -> dict[str, Any]:
    return {"sum": trainer._tr_loss.cpu().clone(), "since": trainer._globalstep_last_logged}


def set_unlogged_loss(trainer: Any, saved: dict[str, Any]) -> None:
    """Make the next logged loss the average over its whole interval."""
    trainer._tr_loss.copy_(saved["sum"])
    trainer._globalstep_last_logged = saved["since"]
    trainer._total_loss_scalar -= saved["sum"].item()  # `train_loss` covers only this process.


def batch_size(trainer: Any) -> int:
    return int(trainer._train_batch_size)


def loading_all(trainer: Any, model: Any, folder: str) -> contextlib.AbstractContextManager[object]:
    """Also load the weights that `save_pretrained` has renamed, which the Trainer passes over."""
    return mock.patch.object(
        trainer,
        "_issue_warnings_after_load",
        lambda result: _load_missing(model, folder, result.missing_keys),
    )


def load_added_adapter(trainer: Any, model: Any, folder: str) -> bool:
    """Load the adapter that `add_adapter` has put into a model. Tell whether there is one."""
    has_file = os.path.exists(os.path.join(folder, "adapter_model.safetensors"))
    if trainer.is_fsdp_enabled or not (has_file and vars(model).get("_hf_peft_config_loaded")):
        return False
    import peft

    saved = peft.load_peft_weights(folder, "cpu")
    weights = {name.removeprefix("base_model.model."): each for name, each in saved.items()}
    (name,) = model.active_adapters()
    if lost := sorted(peft.get_peft_model_state_dict(model, adapter_name=name).keys() - weights):
        raise refusal(folder, f"has no weights for {lost[:5]}")
    peft.set_peft_model_state_dict(model, weights, name)
    return True


def refusal(folder: str, fact: str, other_way: str = "") -> ValueError:
    return ValueError(
        f"{folder} {fact}, so the run can't go on from it. To start a new run from its weights, "
        f"load them with from_pretrained, and train in another output_dir.{other_way}"
    )


def _load_missing(model: Any, folder: str, missing: list[str]) -> None:
    state = model.state_dict()
    loaded = {each.data_ptr() for name, each in state.items() if name not in missing}
    ignored = getattr(model, "_keys_to_ignore_on_save", None) or ()
    lost = [
        name for name in missing if state[name].data_ptr() not in loaded and name not in ignored
    ]
    if lost and isinstance(model, modeling_utils.PreTrainedModel):
        options = {"config": model.config, "dtype": model.dtype, "output_loading_info": True}
        twin, report = type(model).from_pretrained(folder, **options)
        saved = twin.state_dict()
        found = {n: saved[n] for n in lost if n in saved and n not in report["missing_keys"]}
        model.load_state_dict(found, strict=False)
        lost = [name for name in lost if name not in found]
    if lost:
        raise refusal(folder, f"has no weights for {lost[:5]}")


def _offered(
    owner: Any, name: str, offer: Callable[..., Any]
) -> contextlib.AbstractContextManager[object]:
    """Replace a function by one that calls `offer` first, and is done if that returns something."""
    original = getattr(owner, name)

    def replacement(*args: Any, **kwargs: Any) -> Any:
        result = offer(*args, **kwargs)
        return original(*args, **kwargs) if result is False else result

    return mock.patch.object(owner, name, replacement)
