"""The rest of an epoch, for a run that goes on with another batch size or accumulation."""

from typing import Any

from accelerate import skip_first_batches
from torch.utils.data import BatchSampler, IterableDataset, SequentialSampler

from ckptio._loader.order import Rest
from ckptio._loader.prepared import is_seeded_by_epoch


def loader_after(trainer: Any, samples: int, samples_per_batch: int) -> Any:
    """Return a new training loader that leaves out an epoch's first `samples`.

    A batch here is what all ranks take together.
    """
    loader = trainer.get_train_dataloader()
    batch_sampler = getattr(loader, "batch_sampler", None)
    batch_sampler = getattr(batch_sampler, "batch_sampler", batch_sampler)  # Inside a rank's shard.
    if isinstance(getattr(loader, "dataset", None), IterableDataset):
        # Workers take turns, batch by batch.
        if samples % samples_per_batch == 0 and trainer.args.dataloader_num_workers <= 1:
            return skip_first_batches(loader, samples // samples_per_batch)
    elif type(batch_sampler) is BatchSampler:
        sampler = batch_sampler.sampler
        if type(sampler) is SequentialSampler or is_seeded_by_epoch(sampler):
            batch_sampler.sampler = Rest(sampler, samples)
            return loader
    raise ValueError(
        "The batch size, the accumulation or the number of ranks has changed in the middle of an "
        f"epoch, and this loader can't go on after its first {samples} samples. Resume with the "
        "old settings, or pass ignore_data_skip=True to start the epoch again."
    )
