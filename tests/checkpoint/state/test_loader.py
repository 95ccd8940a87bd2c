"""Stop each common loop at every step, twice, and compare with an unbroken run."""

import itertools
import json
import random

import pytest
import torch
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from resil.checkpoint import Checkpointer, Epochs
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
    "distributed": lambda: StatefulDataLoader(range(12), 2, **distributed()),
    "stateful distributed": lambda: StatefulDataLoader(
        range(12), 2, **distributed(StatefulDistributedSampler)
    ),
}
WITH_WORKERS = {
    "workers": lambda: StatefulDataLoader(range(12), 2, num_workers=2, **distributed()),
    "persistent": lambda: StatefulDataLoader(
        ITEMS, 2, shuffle=True, num_workers=1, persistent_workers=True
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


def run(make_loader, loop, stops):
    """A copy through JSON and cloned tensors stands for the disk, which other tests cover."""
    trace, saved = [], None
    for stop in (*stops, STEPS):
        torch.manual_seed(0 if saved is None else stop)
        random.seed(0 if saved is None else stop)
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
    if p != ("stream", cutting_epochs_short)
]


@pytest.mark.parametrize(("loader", "loop"), PAIRS)
def test_a_loop_resumes_exactly_from_any_two_stops(loader, loop):
    unbroken = run(LOADERS[loader], loop, ())
    for first in range(STEPS):
        for second in {first, first + 1, min(first + 3, STEPS)}:
            assert run(LOADERS[loader], loop, (first, second)) == unbroken, (first, second)


@pytest.mark.parametrize("loop", [epoch_from_step, with_epochs])
@pytest.mark.parametrize("loader", WITH_WORKERS)
def test_so_does_one_with_workers(loader, loop):
    unbroken = run(WITH_WORKERS[loader], loop, ())
    for stops in ((1, 2), (3, 4), (5, 6)):
        assert run(WITH_WORKERS[loader], loop, stops) == unbroken, stops


@pytest.mark.parametrize("loader", LOADERS)
def test_being_in_the_state_changes_no_batch(loader):
    torch.manual_seed(0)
    random.seed(0)
    batches = epoch_from_step(LOADERS[loader](), 0, None)
    alone = [(next(batches).tolist(), torch.rand(()).item(), random.random()) for _ in range(STEPS)]
    assert run(LOADERS[loader], epoch_from_step, ()) == alone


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


def test_an_iterator_from_before_the_restore_is_pointed_out(tmp_path, caplog):
    for _ in range(2):
        loader = LOADERS["in order"]()
        batches = iter(loader)
        with Checkpointer(tmp_path, {"data": loader}) as checkpoints:
            step = checkpoints.restore()
            assert ("call iter(loader) after restore()" in caplog.text) == bool(step)
            next(batches)
            checkpoints.save(1)


def test_a_plain_loader_is_refused_with_the_fix(tmp_path):
    with pytest.raises(UsageError, match=r"state\['data'\] is a DataLoader.*StatefulDataLoader"):
        Checkpointer(tmp_path, {"data": data.DataLoader(ITEMS)})
    with pytest.raises(UsageError, match="StatefulDataLoader"):
        Epochs(data.DataLoader(ITEMS))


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
