"""Other libraries' datasets, transforms and loaders give the same run bare, wrapped and resumed."""

import io
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

import ckptio
from testkit.compare import assert_identical

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("error::UserWarning:ckptio", "ignore:This DataLoader will create"),
]
WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
all_workers = pytest.mark.parametrize("workers", WORKERS, ids=str)


def started(build):
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    return build()


def train(loader, first_epoch=0, *, after_each=lambda: None, before_epoch=lambda epoch: None):
    events = []
    for epoch in range(first_epoch, 3):
        before_epoch(epoch)
        for batch in loader:
            events.append((batch, torch.rand(())))
            after_each()
        events.append("end")
        after_each()
    return events


def assert_invisible(build, set_epoch=lambda loader, epoch: None):
    """Compare the three runs, and return the batches of each epoch."""
    bare = started(build)
    expected = train(bare, before_epoch=lambda epoch: set_epoch(bare, epoch))
    loader, files = ckptio.ResumableLoader(started(build)), []

    def save():
        files.append(io.BytesIO())
        torch.save(loader.state_dict(), files[-1])

    assert_identical(train(loader, after_each=save), expected)
    length = len(expected) // 3
    for done in 2, length - 1, length, 2 * length - 2:
        resumed = ckptio.ResumableLoader(started(build))
        resumed.load_state_dict(torch.load(io.BytesIO(files[done - 1].getvalue())))
        assert_identical(train(resumed, resumed.epoch), expected[done:])
    return [[batch for batch, _ in expected[n * length :][: length - 1]] for n in range(3)]


@pytest.fixture
def wds():
    return pytest.importorskip("webdataset")


@pytest.fixture
def shards(wds, tmp_path):
    with wds.ShardWriter(str(tmp_path / "%d.tar"), maxcount=8, verbose=0) as writer:
        for index in range(32):
            writer.write({"__key__": str(index), "cls": index})
    return sorted(map(str, tmp_path.glob("*.tar")))


def number_of(sample):
    return int(sample["cls"])


def with_noise(number):
    return number + random.random() / 2


@all_workers
def test_webdatasets_detshuffle(wds, shards, workers):
    def build():
        dataset = wds.WebDataset(shards, shardshuffle=4, detshuffle=True, seed=0)
        dataset = dataset.compose(wds.detshuffle(10, 5)).map(number_of).map(with_noise)
        return DataLoader(dataset, 4, **workers)

    orders = {tuple(torch.cat(epoch).int().tolist()) for epoch in assert_invisible(build)}
    has_new_copies = workers == {"num_workers": 2}  # Their counters start again in each epoch.
    assert len(orders) == (1 if has_new_copies else 3)


@all_workers
def test_a_webloader_that_shuffles_between_workers(wds, shards, workers):
    def build():
        dataset = wds.WebDataset(shards, shardshuffle=False, resampled=True)
        dataset.pipeline[0] = wds.ResampledShards(shards, deterministic=True, seed=0)
        dataset = dataset.map(number_of).map(with_noise).batched(4, collation_fn=list)
        loader = wds.WebLoader(dataset, batch_size=None, **workers).unlisted()
        return loader.shuffle(6, rng=random.Random(0)).batched(3, collation_fn=list).with_epoch(7)

    assert_invisible(build)


def test_webdatasets_clock_seeded_shuffle_is_told_what_to_pass(wds, shards):
    def build(**options):
        dataset = wds.WebDataset(shards, shardshuffle=False).shuffle(20, **options)
        return DataLoader(dataset.map(number_of), 4)

    batches = iter(loader := ckptio.ResumableLoader(build()))
    next(batches)
    next(batches)
    (resumed := ckptio.ResumableLoader(build())).load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="pass seed= to the shuffle of WebDataset"):
        list(resumed)
    assert_invisible(lambda: build(seed=0))


@pytest.fixture
def streaming(tmp_path, monkeypatch):
    monkeypatch.setenv("LITDATA_DISABLE_VERSION_CHECK", "1")
    litdata = pytest.importorskip("litdata")
    cache = litdata.streaming.Cache(str(tmp_path / "data"), chunk_size=8)
    for index in range(32):
        cache[index] = index
    cache.done()
    cache.merge()
    return litdata, lambda: litdata.StreamingDataset(str(tmp_path / "data"), shuffle=True)


@pytest.mark.parametrize("workers", [0, 2])
def test_litdatas_dataset_in_a_plain_loader(streaming, workers):
    _, dataset = streaming
    assert_invisible(
        lambda: DataLoader(dataset(), 4, num_workers=workers),
        lambda loader, epoch: loader.dataset.set_epoch(epoch),
    )


@pytest.mark.parametrize("workers", [0, 2])
def test_litdatas_loader(streaming, workers):
    litdata, dataset = streaming
    assert_invisible(
        lambda: litdata.StreamingDataLoader(dataset(), batch_size=4, num_workers=workers)
    )


def test_litdatas_loader_goes_straight_into_the_manager(streaming, tmp_path):
    litdata, dataset = streaming
    list(loader := litdata.StreamingDataLoader(dataset(), batch_size=4))
    batches = iter(loader)
    for _ in range(4):
        next(batches)
    with ckptio.CheckpointManager(tmp_path / "run") as manager:
        manager.save(1, {"loader": loader})
    rest = list(batches)
    resumed = litdata.StreamingDataLoader(dataset(), batch_size=4)
    ckptio.CheckpointManager(tmp_path / "run").restore({"loader": resumed})
    assert_identical(list(resumed), rest)


IMAGE = np.arange(64, dtype=np.float32).reshape(8, 8, 1)


class Segmentation(Dataset):
    def __init__(self, transform, target_transform):
        self.transform, self.target_transform = transform, target_transform

    def __len__(self):
        return 24

    def __getitem__(self, index):
        pair = self.transform(image=IMAGE), self.target_transform(image=IMAGE)
        return [each["image"] + index for each in pair]


def assert_aligned_and_random(epochs):
    images, masks = map(torch.cat, zip(*epochs[0], strict=True))
    assert torch.equal(images, masks)
    assert len({tuple((each - each.min()).flatten().tolist()) for each in images}) > 1


@all_workers
def test_albumentations_keeps_images_and_masks_aligned(workers, monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    albumentations = pytest.importorskip("albumentations")

    def transform():
        steps = [albumentations.RandomCrop(4, 4), albumentations.HorizontalFlip()]
        return albumentations.Compose(steps, seed=1)

    def build():
        return DataLoader(Segmentation(transform(), transform()), 3, shuffle=True, **workers)

    assert_aligned_and_random(assert_invisible(build))


@pytest.fixture
def monai():
    return pytest.importorskip("monai")


def zipped_volumes(monai):
    def volumes():
        steps = [monai.transforms.RandSpatialCrop(4), monai.transforms.RandFlip(0.5)]
        transform = monai.transforms.Compose([*steps, monai.transforms.ToTensor(track_meta=False)])
        data = [IMAGE.reshape(1, 8, 8) + index for index in range(24)]
        return monai.data.Dataset(data, transform.set_random_state(1))

    return monai.data.ZipDataset([volumes(), volumes()])


@all_workers
def test_monais_zip_dataset_stays_aligned(monai, workers):
    epochs = assert_invisible(lambda: DataLoader(zipped_volumes(monai), 3, shuffle=True, **workers))
    assert_aligned_and_random(epochs)


@all_workers
@pytest.mark.parametrize("name", ["DataLoader", "ThreadDataLoader"])
def test_monais_loaders(monai, name, workers):
    def build():
        dataset = zipped_volumes(monai).data[0]
        return getattr(monai.data, name)(dataset, batch_size=3, shuffle=True, **workers)

    assert_invisible(build)


@pytest.mark.parametrize("workers", [0, 2])
def test_torchdatas_loader(workers):
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    assert_invisible(lambda: stateful(range(24), 2, shuffle=True, num_workers=workers))
