"""What ResumableLoader costs beside a bare DataLoader, and how long it takes to resume."""

import collections
import os
import random
import statistics
import zlib
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, DistributedSampler

from ckptio import ResumableLoader
from testkit.bench import Report, race


class Images(Dataset):
    """Decompresses an image of 256 x 256, crops it to 224 x 224, and flips it at random."""

    def __init__(self, length):
        pixels = torch.randint(16, (3 * 256 * 256,), generator=torch.Generator().manual_seed(0))
        self.length, self.file = length, zlib.compress(bytes(pixels.tolist()))

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        image = torch.frombuffer(bytearray(zlib.decompress(self.file)), dtype=torch.uint8)
        top, left = torch.randint(32, (2,)).tolist()
        image = image.view(3, 256, 256)[:, top : top + 224, left : left + 224]
        return image.flip(2) if random.random() < 0.5 else image, index


class Folder(Images):
    """Has a list of paths and labels, as ImageFolder does. While `is_blank`, it loads nothing."""

    is_blank = False

    def __init__(self, length):
        super().__init__(length)
        self.samples = [(f"{index}.jpg", index % 1000) for index in range(length)]

    def __getitem__(self, index):
        return "" if self.is_blank else super().__getitem__(index)


class Video(Dataset):
    """One of many parts. Its transform has a generator of its own, as albumentations' have."""

    def __init__(self, images, seed):
        self.images, self.rng = images, np.random.default_rng(seed)

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return *self.images[index], self.rng.random()


def compare(loader, rounds):
    """Return the median wall time and CPU time of an epoch, bare and wrapped."""
    cpu = collections.defaultdict(list)

    def epoch(name, batches):
        start = sum(os.times()[:4])  # With the workers', which have ended by the second reading.
        for _batch in batches:  # As in training, a batch lives until the next one is there.
            pass
        cpu[name].append(sum(os.times()[:4]) - start)

    loaders = {"DataLoader": loader, "ResumableLoader": ResumableLoader(loader)}
    jobs = {name: partial(epoch, name, each) for name, each in loaders.items()}
    wall = race(jobs, rounds=rounds, warm_up=False)
    return wall, {name: statistics.median(times) for name, times in cpu.items()}


def throughput(report, title, dataset, workers, rounds):
    loader = DataLoader(dataset, batch_size=32, shuffle=True, num_workers=workers)
    wall, cpu = compare(loader, rounds)
    rows = {
        name: f"{len(dataset) / wall[name]:.0f} images/s, {cpu[name]:.2f} s of CPU time"
        for name in wall
    }
    report.figures(f"{title} in batches of 32, {workers} workers", rows)
    report.at_least(
        "share of the bare throughput", wall["DataLoader"] / wall["ResumableLoader"], 0.95
    )


def overhead(report):
    wall, _ = compare(DataLoader(range(10_000), shuffle=True), rounds=3)
    rows = {name: f"{seconds / 10:.3f} ms" for name, seconds in wall.items()}
    report.figures("A batch of one integer, no workers", rows)


def resume(report):
    def build(options):
        return ResumableLoader(DataLoader(images, batch_size=32, num_workers=2, **options))

    def first_batch(options, state):
        loader = build(options)
        loader.load_state_dict(state)
        next(batches := iter(loader))
        return batches  # So that stopping the workers is not timed.

    images, jobs = Folder(1_000_000), {}
    orders = {
        "shuffle=True": {"shuffle": True},
        "DistributedSampler": {"sampler": DistributedSampler(images, 1, 0)},
    }
    for name, options in orders.items():
        loader = build(options)
        images.is_blank = True
        batches = iter(loader)
        collections.deque(islice(batches, len(loader) - 1), maxlen=0)
        images.is_blank = False
        jobs[name] = partial(first_batch, options, loader.state_dict())
        del batches
    seconds = race(jobs, rounds=3)
    report.times(
        "A million images, 2 workers: from a new loader to the epoch's last batch", seconds
    )
    report.at_most("seconds to resume", max(seconds.values()), 1)


if __name__ == "__main__":
    report = Report()
    for workers in 0, 2:
        throughput(report, "2,048 images", Images(2048), workers, rounds=11)
    one_image = Images(1)
    parts = ConcatDataset([Video(one_image, seed) for seed in range(10_000)])
    for workers in 0, 2:
        throughput(report, "10,000 parts with a generator each", parts, workers, rounds=5)
    overhead(report)
    resume(report)
