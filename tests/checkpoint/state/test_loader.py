"""Stop each common loop at every step, twice, and compare with an unbroken run."""

import contextlib
import functools
import itertools
import json
import random

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from resil.checkpoint import Checkpointer, CheckpointError, Epochs, list_checkpoints
from resil.checkpoint._state.state import State
from resil.checkpoint._state.tree import key_of
from resil.core import UsageError

ITEMS, PER_EPOCH, STEPS = list(range(6)), 3, 9


class Noisy(data.Dataset):
    def __len__(self):
        return len(ITEMS)

    def __getitem__(self, index):
        return index + torch.rand(())


class Buckets:
    """Shuffles with Python's generator, and only at its first batch."""

    def __len__(self):
        return PER_EPOCH

    def __iter__(self):
        order = random.sample(ITEMS, len(ITEMS))
        yield from (order[start : start + 2] for start in range(0, len(order), 2))


class Stream(data.IterableDataset):
    position = passes = 0

    def __iter__(self):
        while self.position < len(ITEMS):
            self.position += 1
            yield self.position + 10 * self.passes
        self.position, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"position": self.position, "passes": self.passes}

    def load_state_dict(self, state):
        vars(self).update(state)


class Augmented(data.Dataset):
    """Draws from each global generator, and from one of its own."""

    def __init__(self):
        self.transform = {"own": np.random.default_rng(3)}

    def __len__(self):
        return len(ITEMS)

    def __getitem__(self, index):
        noise = torch.rand(()).item(), random.random(), np.random.rand()
        return torch.tensor([index, *noise, self.transform["own"].random()])


class SelfShuffling(data.Sampler):
    """Each epoch's order depends on all earlier ones."""

    def __init__(self):
        self.order, self.dice, self.rounds = ITEMS.copy(), random.Random(1), 0

    def __len__(self):
        return len(ITEMS)

    def __iter__(self):
        self.dice.shuffle(self.order)
        self.rounds += 1
        return iter(self.order[self.rounds % 2 :] + self.order[: self.rounds % 2])


class EagerBuckets(Buckets):
    def __iter__(self):
        return iter(list(super().__iter__()))


class Buffered(data.IterableDataset):
    """Shuffles with numpy's global generator as it goes, in each worker's share."""

    def __iter__(self):
        info = data.get_worker_info()
        waiting = ITEMS[2:] if info and info.id else ITEMS[: 2 if info else None]
        while waiting:
            yield waiting.pop(np.random.randint(len(waiting))) + np.random.rand()


class Stateless(data.IterableDataset):
    """Only a pass shows that its iterator has no state either."""

    def __iter__(self):
        return iter(ITEMS)


class Doubling(DataLoader):
    def __iter__(self):
        for batch in super().__iter__():
            yield from batch.chunk(2)


class Filing(StatefulDataLoader):
    def state_dict(self):
        return {"ours": super().state_dict()}

    def load_state_dict(self, state):
        super().load_state_dict(state["ours"])

    def __iter__(self):
        return (batch + 100 for batch in super().__iter__())


class Wrapping(data.Sampler):
    """As Lightning's does on several ranks, it draws all of another sampler at once."""

    def __init__(self):
        self.inner = [data.RandomSampler(ITEMS, generator=seeded())]

    def __iter__(self):
        return iter(list(self.inner[0]))


def accelerated(**options):
    """It loads a batch ahead, and the sampler draws once more when it runs out."""
    from accelerate.data_loader import DataLoaderShard

    return DataLoaderShard(ITEMS, batch_size=2, shuffle=True, generator=seeded(), **options)


def from_datasets(**options):
    """Such a stream keeps the state that it is given, for every later pass."""
    import datasets

    stream = datasets.Dataset.from_dict({"item": ITEMS}).to_iterable_dataset()
    return StatefulDataLoader(stream, 2, collate_fn=items_of, **options)


def items_of(rows):
    return torch.tensor([row["item"] for row in rows])


def reseed(worker):
    data.get_worker_info().dataset.transform["own"] = np.random.default_rng(torch.initial_seed())


def distributed(kind=data.DistributedSampler):
    return {"sampler": kind(list(range(12)), 2, 1)}


def seeded():
    return torch.Generator().manual_seed(5)


LOADERS = {
    "in order": lambda: StatefulDataLoader(ITEMS, 2),
    "shuffled": lambda: StatefulDataLoader(Noisy(), 2, shuffle=True),
    "own generator": lambda: StatefulDataLoader(ITEMS, 2, shuffle=True, generator=seeded()),
    "torch's sampler": lambda: StatefulDataLoader(ITEMS, 2, sampler=data.RandomSampler(ITEMS)),
    "weighted": lambda: StatefulDataLoader(
        ITEMS, 2, sampler=data.WeightedRandomSampler([1.0] * 6, 6, generator=seeded())
    ),
    "buckets": lambda: StatefulDataLoader(ITEMS, batch_sampler=Buckets()),
    "stream": lambda: StatefulDataLoader(Stream(), 2),
    "stateless stream": lambda: StatefulDataLoader(Stateless(), 2),
    "buffered": lambda: StatefulDataLoader(Buffered(), 2),
    "distributed": lambda: StatefulDataLoader(range(12), 2, **distributed()),
    "stateful distributed": lambda: StatefulDataLoader(
        range(12), 2, **distributed(StatefulDistributedSampler)
    ),
    "eager buckets": lambda: StatefulDataLoader(ITEMS, batch_sampler=EagerBuckets()),
    "wrapping": lambda: StatefulDataLoader(ITEMS, 2, sampler=Wrapping()),
    "own key": lambda: Filing(ITEMS, 2, shuffle=True),
    "plain": lambda: DataLoader(ITEMS, 2),
    "plain shuffled": lambda: DataLoader(Augmented(), 2, shuffle=True),
    "plain own generator": lambda: DataLoader(ITEMS, 2, shuffle=True, generator=seeded()),
    "plain weighted": lambda: DataLoader(
        ITEMS, 2, sampler=data.WeightedRandomSampler([1.0] * 6, 6)
    ),
    "plain buckets": lambda: DataLoader(ITEMS, batch_sampler=Buckets()),
    "plain eager buckets": lambda: DataLoader(ITEMS, batch_sampler=EagerBuckets()),
    "plain unbatched": lambda: DataLoader(torch.arange(3), None, shuffle=True),
    "plain self-shuffling": lambda: DataLoader(ITEMS, 2, sampler=SelfShuffling()),
    "plain distributed": lambda: DataLoader(range(12), 2, **distributed()),
    "plain stream": lambda: DataLoader(Stream(), 2),
    "plain buffered": lambda: DataLoader(Buffered(), 2),
    "subclass": lambda: Doubling(ITEMS[:5], 4, shuffle=True),
}
WITH_WORKERS = {
    "workers": lambda: StatefulDataLoader(range(12), 2, num_workers=2, **distributed()),
    "persistent": lambda: StatefulDataLoader(
        ITEMS, 2, shuffle=True, num_workers=1, persistent_workers=True
    ),
    "wrapping workers": lambda: StatefulDataLoader(ITEMS, 2, sampler=Wrapping(), num_workers=1),
    "stateless stream workers": lambda: StatefulDataLoader(Stateless(), 2, num_workers=1),
    "buffered workers": lambda: StatefulDataLoader(Buffered(), 2, num_workers=2),
    "datasets": from_datasets,
    "datasets persistent": lambda: from_datasets(num_workers=1, persistent_workers=True),
    "accelerate": accelerated,
    "accelerate workers": lambda: accelerated(num_workers=1, prefetch_factor=1),
    "plain workers": lambda: DataLoader(Augmented(), 2, True, num_workers=2, worker_init_fn=reseed),
    "plain persistent": lambda: DataLoader(
        Augmented(), 2, True, num_workers=2, worker_init_fn=reseed, persistent_workers=True
    ),
    "plain eager persistent": lambda: DataLoader(
        Augmented(), batch_sampler=EagerBuckets(), num_workers=2, persistent_workers=True
    ),
    "plain stream workers": lambda: DataLoader(Buffered(), 2, num_workers=2),
    "plain stream persistent": lambda: DataLoader(
        Buffered(), 2, num_workers=2, persistent_workers=True
    ),
}


def set_epoch(loader, epoch):
    getattr(loader.sampler, "set_epoch", int)(epoch)


def epoch_from_step(loader, step, state):
    for epoch in itertools.count(step // PER_EPOCH):
        set_epoch(loader, epoch)
        yield from loader


def counting_from_zero(loader, step, state):
    for epoch in itertools.count():
        set_epoch(loader, epoch)
        yield from loader


def asking_the_sampler(loader, step, state):
    while True:
        yield from loader
        set_epoch(loader, getattr(loader.sampler, "epoch", 0) + 1)


def with_epochs(loader, step, state):
    return state["data"].batches()


def with_work_between_epochs(loader, step, state):
    for _ in state["data"]:
        yield from loader
        torch.rand(())


def cutting_epochs_short(loader, step, state):
    for epoch in state["data"]:
        yield from itertools.islice(loader, 2 * (epoch + 1) - max(step, 2 * epoch))


LOOPS = [epoch_from_step, counting_from_zero, asking_the_sampler]
EPOCH_LOOPS = [with_epochs, with_work_between_epochs, cutting_epochs_short]


def seed_all(seed):
    for set_seed in (torch.manual_seed, random.seed, np.random.seed):
        set_seed(seed)


def run(make_loader, loop, stops):
    """A copy through JSON and cloned tensors stands for the disk, which other tests cover."""
    trace, saved = [], None
    for stop in (*stops, STEPS):
        seed_all(0 if saved is None else stop)
        loader = make_loader()
        members = {"data": Epochs(loader) if loop in EPOCH_LOOPS else loader}
        state = State(members, ())
        if saved:
            restoration = state.prepare(saved[0])
            for where, target in restoration.targets.items():
                target.copy_(saved[1][key_of(where)])
            state.apply(restoration)
        batches = loop(loader, len(trace), members)
        while len(trace) < stop:
            trace.append((next(batches).tolist(), torch.rand(()).item(), random.random()))
            state.capture()  # looking must change nothing
        structure, tensors = state.capture()
        saved = (
            json.loads(json.dumps(structure)),
            {key_of(w): t.clone() for w, t in tensors.items()},
        )
    return trace


# A stream that is cut short has passes of other lengths than that loop reckons with.
PAIRS = [
    p
    for p in itertools.product(LOADERS, LOOPS + EPOCH_LOOPS)
    if p[0] not in ("stream", "plain stream") or p[1] != cutting_epochs_short
]


@pytest.mark.parametrize(("loader", "loop"), PAIRS)
def test_a_loop_resumes_exactly_from_any_two_stops(loader, loop, caplog):
    unbroken = run(LOADERS[loader], loop, ())
    for first in range(STEPS):
        for second in {first, first + 1, min(first + 3, STEPS)}:
            assert run(LOADERS[loader], loop, (first, second)) == unbroken, (first, second)
    assert not [record for record in caplog.records if record.name.startswith("resil")]


@pytest.mark.parametrize("loop", [epoch_from_step, with_epochs, cutting_epochs_short])
@pytest.mark.parametrize("loader", WITH_WORKERS)
@pytest.mark.thorough
def test_so_does_one_with_workers(loader, loop, caplog):
    unbroken = run(WITH_WORKERS[loader], loop, ())
    for stops in ((1, 2), (3, 4), (5, 6)):
        assert run(WITH_WORKERS[loader], loop, stops) == unbroken, stops
    assert not [record for record in caplog.records if record.name.startswith("resil")]


@pytest.mark.parametrize("loader", LOADERS | WITH_WORKERS)
def test_being_in_the_state_changes_no_batch(loader):
    make_loader = (LOADERS | WITH_WORKERS)[loader]
    seed_all(0)
    batches = epoch_from_step(make_loader(), 0, None)
    alone = [(next(batches).tolist(), torch.rand(()).item(), random.random()) for _ in range(STEPS)]
    assert run(make_loader, epoch_from_step, ()) == alone


def test_a_save_after_the_pass_resumes_in_the_next_epoch(tmp_path):
    def train(until):
        torch.manual_seed(0)
        epochs = Epochs(LOADERS["shuffled"](), 3)
        with Checkpointer(tmp_path / str(bool(stops)), {"data": epochs}) as checkpoints:
            checkpoints.restore()
            for epoch in epochs:
                yield epoch, [batch.tolist() for batch in epochs.loader]
                checkpoints.save(epoch + 1)
                if epoch == until:
                    break

    stops = ()
    unbroken = list(train(None))
    stops = (0, 1, None, None)
    assert [each for stop in stops for each in train(stop)] == unbroken
    assert [epoch for epoch, _ in unbroken] == [0, 1, 2]


@pytest.mark.parametrize("kind", ["in order", "plain"])
def test_an_iterator_from_before_the_restore_is_refused(tmp_path, kind):
    def start():
        loader = LOADERS[kind]()
        checkpoints, batches = Checkpointer(tmp_path, {"data": loader}), iter(loader)
        with checkpoints:
            checkpoints.restore()
            next(batches)
            checkpoints.save(1)

    start()
    with pytest.raises(CheckpointError, match=r"Call iter\(loader\) after restore"):
        start()


def test_epochs_wants_a_loader():
    with pytest.raises(UsageError, match="needs a DataLoader, and was given a list"):
        Epochs(ITEMS)


def test_an_empty_loader_does_not_spin_for_ever():
    with pytest.raises(UsageError, match="no batch"):
        next(Epochs(StatefulDataLoader(ITEMS, 10, drop_last=True)).batches())


def test_a_loop_that_counts_from_0_again_goes_on_after_a_save_between_epochs(tmp_path):
    def epochs(count):
        sampler = torch.utils.data.DistributedSampler(range(6), 1, 0)
        loader, seen = StatefulDataLoader(range(6), 2, sampler=sampler), []
        with Checkpointer(tmp_path, {"data": loader}) as checkpoints:
            done = checkpoints.restore()
            for epoch in range(count):
                sampler.set_epoch(epoch)
                seen += {sampler.epoch for _ in loader}
            checkpoints.save(done + count)
        return seen

    assert [epochs(2), epochs(2)] == [[0, 1], [2, 3]]


def zipping(epochs, other, work):
    for _ in epochs:
        for pair in zip(epochs.loader, other, strict=False):
            work(torch.cat(pair), may_stop=False)
        work(torch.zeros(1))


def peeking_first(epochs, other, work):
    next(iter(epochs.loader))
    for _ in epochs:
        for batch in epochs.loader:
            work(batch)


def peeking_in_the_loop(epochs, other, work):
    for _ in epochs:
        for batch in epochs.loader:
            work(batch + next(iter(epochs.loader)))


def mining(epochs, other, work):
    for _ in epochs:
        for batch in epochs.loader:
            epochs.loader.sampler.weights[batch.long()] *= 0.01
            work(batch)


def reweighting_the_middle(epochs, other, work):
    for epoch in epochs:
        for batch in epochs.loader:
            work(batch)
        epochs.loader.sampler.weights[500 + epoch] = 1e4


def growing_the_images(epochs, other, work):
    for epoch in epochs:
        for batch in epochs.loader:
            work(batch)
        if epoch == 0:
            epochs.loader.dataset.scale = 2


class Scaled(data.Dataset):
    def __init__(self):
        self.scale, self.dice = 1, np.random.RandomState(np.random.PCG64(1))
        self.unsaved = random.SystemRandom()

    def __len__(self):
        return 2000

    def __getitem__(self, index):
        return index * self.scale + self.dice.rand()


def jitter(items, dice):
    return torch.tensor(items) + dice.random() / 2


class Stopped(Exception):
    pass


def stop_and_go_on(loop, folder, stop):
    trace = []
    for last in (stop, None):
        seed_all(0)
        sampler = data.WeightedRandomSampler(torch.ones(2000), 6)
        collate = functools.partial(jitter, dice=random.Random(1))
        epochs = Epochs(DataLoader(Scaled(), 2, sampler=sampler, collate_fn=collate), 4)
        other = DataLoader(torch.arange(10.0), 2, shuffle=True)
        checkpoints = Checkpointer(folder, {"data": epochs, "other": other})

        def work(batch, may_stop=True, last=last, checkpoints=checkpoints):
            trace.append((batch.tolist(), torch.rand(()).item()))
            if may_stop and last and len(trace) >= last:
                checkpoints.save(len(trace))
                raise Stopped

        with contextlib.suppress(Stopped), checkpoints:
            checkpoints.restore()
            loop(epochs, other, work)
            break
    return trace


@pytest.mark.parametrize(
    "loop",
    [
        zipping,
        peeking_first,
        peeking_in_the_loop,
        mining,
        reweighting_the_middle,
        growing_the_images,
    ],
)
def test_what_a_loop_does_with_its_loader_besides_is_resumed_too(loop, tmp_path, caplog):
    unbroken = stop_and_go_on(loop, tmp_path / "unbroken", None)
    for stop in (4, 6, 8):
        assert stop_and_go_on(loop, tmp_path / str(stop), stop) == unbroken, stop
    assert all("resuming after" in line for line in caplog.messages)


@pytest.mark.parametrize("stop", [4, 11], ids=["in the first steps", "later"])
def test_a_stop_in_an_epochs_second_pass_is_refused(tmp_path, caplog, stop):
    def twice(epochs, other, work):
        for _ in epochs:
            list(epochs.loader)
            for batch in epochs.loader:
                work(batch)

    with pytest.raises(CheckpointError, match="gone through more than once"):
        stop_and_go_on(twice, tmp_path, stop)
    is_late = stop == 11
    assert ("will be refused" in caplog.text) == bool(list_checkpoints(tmp_path)) == is_late
