"""Data with state in awkward places. Each is stopped at many steps, and must go on exactly."""

import itertools
import random
import time

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from resil.checkpoint import Checkpointer, CheckpointError, Epochs

SIZE = 8


def batches(folder, make, stop=None, between=lambda loader, epoch: None, count=3):
    """Return the batches of one start of the script, which saves and ends after step `stop`."""
    torch.manual_seed(0)
    random.seed(0)
    epochs, seen = Epochs(make(), count), []
    with Checkpointer(folder, {"data": epochs}) as checkpoints:
        step = checkpoints.restore()
        for epoch in epochs:
            for batch in epochs.loader:
                seen.append((batch.tolist(), random.random()))
                if step + len(seen) == stop:
                    checkpoints.save(stop)
                    return seen
            between(epochs.loader, epoch)
    return seen


def require_exact(tmp_path, make, stops, **options):
    whole = batches(tmp_path / "whole", make, **options)
    parts = [batches(tmp_path / "parts", make, stop, **options) for stop in (*stops, None)]
    assert list(itertools.chain(*parts)) == whole


class Rows(data.Dataset):
    def __len__(self):
        return SIZE


class LateDice(Rows):
    dice = None

    def __getitem__(self, index):
        self.dice = self.dice or random.Random(0)
        return self.dice.random()


class Counter:
    calls = 0


class Counting(Rows):
    def __init__(self):
        self.calls = 0

    def __getitem__(self, index):
        self.calls += 1
        return self.calls


class CountingInside(Rows):
    def __init__(self):
        self.steps = [Counter()]

    def __getitem__(self, index):
        self.steps[0].calls += 1
        return self.steps[0].calls


class Sharded(Rows):
    """The number of its open shard is of no use without the shard."""

    def __init__(self, start=0):
        self.start, self.number, self.shard = start, -1, None

    def __getitem__(self, index):
        if self.number != index // 4:
            self.number, self.shard = index // 4, {i: self.start + i for i in range(index, SIZE)}
        return self.shard[index]


class Cached(Rows):
    def __init__(self):
        self.is_cached, self.cache = [False] * SIZE, {}

    def __getitem__(self, index):
        if not self.is_cached[index]:
            self.is_cached[index], self.cache[index] = True, index
        return self.cache[index]


class SharedCache(Rows):
    def __init__(self):
        self.is_cached = torch.zeros(SIZE).share_memory_()
        self.cache = torch.zeros(SIZE, 1).share_memory_()

    def __getitem__(self, index):
        if not self.is_cached[index]:
            self.is_cached[index], self.cache[index] = 1, index
        return self.cache[index].clone()


class Link:
    def __init__(self, inner):
        self.inner = inner


class FarDice(Rows):
    """Its generator is at the end of a long list, and many objects deep."""

    def __init__(self):
        link = random.Random(0)
        for _ in range(10):
            link = Link(link)
        self.links = [*range(100), link]

    def __getitem__(self, index):
        link = self.links[-1]
        while isinstance(link, Link):
            link = link.inner
        return link.random()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [LateDice, Counting, Sharded, Cached, SharedCache, FarDice])
def test_what_loading_does_to_a_data_set(tmp_path, kind, workers):
    require_exact(tmp_path, lambda: DataLoader(kind(), 2, num_workers=workers), (3, 4, 6), count=2)


@pytest.mark.parametrize("is_persistent", [False, True])
def test_a_count_deep_inside_a_worker(tmp_path, is_persistent):
    def make():
        return DataLoader(CountingInside(), 2, num_workers=2, persistent_workers=is_persistent)

    require_exact(tmp_path, make, (3, 4, 6), count=2)


def test_shards_that_the_last_batch_did_not_touch(tmp_path):
    def make():
        both = data.ConcatDataset([Sharded(), Sharded(100)])
        return DataLoader(both, sampler=[0, 8, 9, 1, 10, 2], num_workers=1)

    require_exact(tmp_path, make, (3,), count=1)


class EpochShuffle:
    """As WebDataset's `detshuffle` does, it counts the epochs in each worker."""

    def __init__(self):
        self.epoch = -1

    def run(self, items):
        self.epoch += 1
        return random.Random(self.epoch).sample(items, len(items))


class Pipeline(data.IterableDataset):
    def __init__(self):
        self.stages = [EpochShuffle()]

    def __iter__(self):
        yield from self.stages[0].run(share_of(range(SIZE)))


class CountingAtItsEnd(data.IterableDataset):
    def __init__(self):
        self.epoch, self.files = 0, list(range(SIZE))

    def __iter__(self):
        random.Random(0).shuffle(self.files)
        yield from (file + 100 * self.epoch for file in share_of(self.files))
        self.epoch += 1


def share_of(items):
    info = data.get_worker_info()
    return list(items)[info.id :: info.num_workers] if info else list(items)


@pytest.mark.parametrize("kind", [Pipeline, CountingAtItsEnd])
def test_a_stream_that_counts_its_epochs_in_persistent_workers(tmp_path, kind):
    def make():
        return DataLoader(kind(), 2, num_workers=2, persistent_workers=True)

    require_exact(tmp_path, make, (4, 5, 7, 10))


class Scaled(Rows):
    def __init__(self):
        self.scale, self.offsets = 1, [0] * SIZE

    def __getitem__(self, index):
        return index * self.scale + self.offsets[index]


def test_a_change_that_persistent_workers_do_not_see(tmp_path):
    def grow(loader, epoch):
        loader.dataset.scale = epoch + 2

    def make():
        return DataLoader(Scaled(), 2, num_workers=1, persistent_workers=True)

    require_exact(tmp_path, make, (4, 6, 10), between=grow)


def test_such_a_change_to_a_list_is_named_and_the_resume_refused(tmp_path, caplog):
    def shift(loader, epoch):
        loader.dataset.offsets[0] += 1

    def make():
        return DataLoader(Scaled(), num_workers=1, persistent_workers=True)

    batches(tmp_path, make, 12, shift)
    assert "a resume will be refused, as the loader 'data' has persistent workers" in caplog.text
    with pytest.raises(CheckpointError, match=r"changed dataset\.offsets"):
        batches(tmp_path, make)


class Heaviest:
    def __init__(self, weights):
        self.weights = weights

    def __iter__(self):
        return iter([int(np.argmax(self.weights))] * 2)


@pytest.mark.parametrize("kind", [list, np.array])
def test_one_changed_value_among_many(tmp_path, kind):
    def reweigh(loader, epoch):
        loader.sampler.weights[50_001 + epoch] = epoch + 2

    def make():
        return DataLoader(range(100_000), sampler=Heaviest(kind([1] * 100_000)))

    require_exact(tmp_path, make, (3, 5), between=reweigh)


def test_a_data_set_that_the_loop_shuffles(tmp_path):
    def shuffle(loader, epoch):
        random.shuffle(loader.dataset.indices)

    def make():
        return DataLoader(data.Subset(range(SIZE), list(range(SIZE))), 2)

    require_exact(tmp_path, make, (4, 6, 10), between=shuffle)


class Noisy(data.IterableDataset):
    """It draws from the generator that the loop uses, but its order does not depend on that."""

    def __iter__(self):
        return (item + random.random() for item in range(SIZE))


def test_a_stream_that_only_augments_with_the_global_generator(tmp_path, caplog):
    require_exact(tmp_path, lambda: DataLoader(Noisy(), 2), (3, 6))
    assert all("resuming after" in line for line in caplog.messages)


class Uneven(Rows):
    def __getitem__(self, index):
        time.sleep(0.1 * (index == 0))
        return index


def test_batches_that_may_come_in_any_order(tmp_path):
    def make():
        return DataLoader(Uneven(), num_workers=2, in_order=False)

    seen = batches(tmp_path, make, 3, count=1) + batches(tmp_path, make, count=1)
    assert sorted(batch[0] for batch, _ in seen) == list(range(SIZE))


class Shares(data.IterableDataset):
    def __iter__(self):
        return iter(share_of(range(40)))


def accelerated(size, workers):
    from accelerate.data_loader import BatchSamplerShard, DataLoaderShard

    batcher = data.BatchSampler(data.RandomSampler(range(40)), size, False)
    return DataLoaderShard(
        range(40), batch_sampler=BatchSamplerShard(batcher, 1, 0, even_batches=False)
    )


CHANGEABLE = {
    "shuffled": lambda size, workers: DataLoader(range(40), size, True, num_workers=workers),
    "own sampler": lambda size, workers: DataLoader(
        range(40), size, sampler=data.SubsetRandomSampler(range(40)), num_workers=workers
    ),
    "stream": lambda size, workers: DataLoader(Shares(), size, num_workers=workers),
    "persistent stream": lambda size, workers: DataLoader(
        Shares(), size, num_workers=workers, persistent_workers=bool(workers)
    ),
    "stateful": lambda size, workers: StatefulDataLoader(
        range(40), size, True, num_workers=workers
    ),
    "accelerate": accelerated,
}


@pytest.mark.parametrize("changes", [[(4, 0), (3, 0), (7, 0)], [(4, 2), (4, 0), (3, 1)]], ids=str)
@pytest.mark.parametrize("kind", CHANGEABLE)
def test_other_settings_in_mid_epoch_train_on_each_sample_once(tmp_path, kind, changes):
    seen = []
    for settings, stop in zip(changes, (3, 5, None), strict=True):
        seen += batches(tmp_path, lambda s=settings: CHANGEABLE[kind](*s), stop, count=2)
    samples = [sample for batch, _ in seen for sample in batch]
    assert sorted(samples[:40]) == sorted(samples[40:]) == list(range(40))
    assert max(len(batch) for batch, _ in seen[-3:]) == changes[-1][0]


DICE = np.random.default_rng()


def jitter(value):
    return value + DICE.random()


class Compose:
    def __init__(self, *steps):
        self.steps = list(steps)

    def __call__(self, value):
        return sum(step(value) for step in self.steps)


class Augmented(data.Dataset):
    """Its generators are in its module, in its class, and in a closure deep in its transform."""

    shared = random.Random()

    def __init__(self):
        DICE.bit_generator.state = np.random.PCG64(0).state
        self.shared.seed(0)
        enclosed = random.Random(0)
        self.transform = Compose(Compose(lambda _: enclosed.random()))

    def __getitem__(self, index):
        return [jitter(index), self.shared.random(), self.transform(index)]


@pytest.mark.parametrize("workers", [0, 1])
def test_generators_that_only_the_code_names_are_saved_too(tmp_path, workers):
    def taken_from(folder, count):
        loader = DataLoader(data.Subset(Augmented(), range(9)), num_workers=workers)
        with Checkpointer(tmp_path / folder, {"data": loader}) as checkpoints:
            step = checkpoints.restore()
            taken = list(itertools.islice(loader, count))
            checkpoints.save(step + count)
        return taken

    assert taken_from("broken", 3) + taken_from("broken", 3) == taken_from("whole", 6)
