"""What a loop or a data set does that a resume cannot follow gets one warning, and no more."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, Subset

from resil.checkpoint import Checkpointer, Epochs
from resil.checkpoint._state.data.sampler_state import warn_once


@pytest.fixture
def run(tmp_path, caplog):
    """`run(loop, loader)` returns what was said besides the resume itself."""
    warn_once.cache_clear()

    def run(loop, data=None, stop=None, scaled=False):
        caplog.clear()
        data = DataLoader(range(12)) if data is None else data
        weight = torch.ones((), requires_grad=True)
        optimizer = torch.optim.SGD([weight])
        scaler = torch.amp.GradScaler("cpu", 2.0**18, enabled=scaled)
        with Checkpointer(tmp_path, {"data": data}) as checkpoints:
            first = checkpoints.restore() + 1
            for step, _ in enumerate(loop(data), first):
                optimizer.zero_grad()
                scaler.scale(weight.half().float()).backward()
                scaler.step(optimizer)
                scaler.update()
                checkpoints.snapshot(step)
                if step == stop:
                    checkpoints.save(step)
                    break
        return [each for each in caplog.messages if "resuming after" not in each]

    return run


def plain(loader):
    for _ in range(3):
        yield from loader


def accumulating(loader):
    for _ in range(3):
        for index, batch in enumerate(loader, 1):
            if index % 5 == 0 or index == len(loader):
                yield batch


def two_updates_a_batch(loader):
    for batch in plain(loader):
        yield from (batch, batch)


def by_its_length(loader):
    for _ in range(3):
        yield from itertools.islice(loader, len(loader))


def peeking(loader):
    next(iter(loader))
    yield from plain(loader)


def prefetching(loader):
    for _ in range(3):
        yield from itertools.pairwise(loader)


def cutting_short(loader):
    for _ in range(3):
        yield from itertools.islice(loader, 5)


def zipping(loader):
    for _ in range(3):
        yield from zip(range(7), loader, strict=False)


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("loop", [plain, accumulating, two_updates_a_batch, by_its_length])
def test_an_ordinary_loop_gets_no_warning(run, loop, scaled):
    assert run(loop, stop=4, scaled=scaled) == run(loop, scaled=scaled) == []


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize(
    ("loop", "said"),
    [(prefetching, "ahead of their step"), (cutting_short, "short"), (zipping, "short")],
)
def test_a_loop_is_warned_before_any_fault(run, loop, said, scaled):
    assert [said in each for each in run(loop, scaled=scaled)] == [True]


def test_so_is_one_that_takes_its_next_batch_before_it_saves(tmp_path, caplog):
    warn_once.cache_clear()
    loader, optimizer = DataLoader(range(9)), torch.optim.SGD([torch.ones(1)])
    with Checkpointer(tmp_path, {"data": loader}) as checkpoints:
        next(batches := iter(loader))
        for step in range(1, 6):
            optimizer.step()
            next(batches)
            checkpoints.snapshot(step)
    assert caplog.text.count("ahead of their step") == 1


def test_an_example_batch_that_takes_the_restored_pass(run):
    assert run(peeking, stop=4) == []
    assert ["restored pass was dropped" in each for each in run(peeking)] == [True]


def test_epochs_keeps_the_restored_pass_from_an_example_batch(run):
    def loop(epochs):
        next(iter(epochs.loader))
        return epochs.batches()

    assert [run(loop, Epochs(DataLoader(range(9)), 2), stop) for stop in (4, None)] == [[], []]


def test_persistent_workers_outside_the_state(work):
    work.script("""
        import torch
        from resil.checkpoint import Checkpointer
        for name in ("both", "one"):
            loaders = [
                torch.utils.data.DataLoader([0], num_workers=1, persistent_workers=True)
                for _ in range(2)
            ]
            print(name, file=sys.stderr)
            with Checkpointer(name, {"data": loaders if name == "both" else loaders[0]}):
                for _ in range(2):
                    torch.optim.SGD([torch.ones(1)]).step()
    """)
    both, _, one = work.python("train.py").expect(0).partition("one\n")
    assert [each.count("is not in the Checkpointer's state") for each in (both, one)] == [0, 1]


class Curriculum:
    """Its state lies in an object of its own."""

    def __init__(self):
        self.pace = type("Pace", (), {"level": 0})()

    def __iter__(self):
        return iter(range(6))

    def state_dict(self):
        return {"level": self.pace.level}


class Weighted:
    def __init__(self):
        self.weights = np.ones(100_000)

    def __iter__(self):
        return iter(range(6))


def raise_the_level(loader):
    loader.sampler.pace.level += 1


def change_one_weight(loader):
    loader.sampler.weights[1] += 1


def shuffle_the_data_set(loader):
    random.Random(0).shuffle(loader.dataset.indices)


@pytest.mark.parametrize(
    ("sampler", "change", "named"),
    [
        (Curriculum, raise_the_level, "sampler.state_dict()"),
        (Weighted, change_one_weight, "sampler.weights"),
        (Weighted, shuffle_the_data_set, "dataset.indices"),
    ],
)
def test_a_change_that_was_not_saved_is_named_at_the_resume(run, sampler, change, named):
    def loop(loader):
        for _ in range(3):
            yield from loader
            change(loader)

    def loader():
        return DataLoader(Subset(range(9), list(range(9))), sampler=sampler())

    assert run(loop, loader(), stop=3) == run(loop, loader(), stop=8) == []
    assert [named in each for each in run(loop, loader())] == [True]


def test_a_count_in_a_worker_is_named_at_the_resume(work):
    work.script("""
        import torch
        from resil.checkpoint import Checkpointer
        class Counting(torch.utils.data.Dataset):
            def __init__(self):
                self.calls = 0
            def __getitem__(self, index):
                self.calls += 1
                return self.calls
        for _ in range(2):
            print("start", file=sys.stderr)
            loader = torch.utils.data.DataLoader(Counting(), sampler=range(9), num_workers=2)
            with Checkpointer("ckpt", {"data": loader}) as checkpoints:
                step, batches = checkpoints.restore(), iter(loader)
                checkpoints.save(step + len([next(batches) for _ in range(4)]))
    """)
    starts = work.python("train.py").expect(0).split("start\n")[1:]
    assert [each.count("changes its calls in a loader process") for each in starts] == [0, 1]


DICE = np.random.default_rng()


def jitter(value):
    return value + DICE.random()


class Compose:
    def __init__(self, *steps):
        self.steps = list(steps)

    def __call__(self, value):
        return sum(step(value) for step in self.steps)


class Augmented(Dataset):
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
    def batches(folder, count):
        loader = DataLoader(Subset(Augmented(), range(9)), num_workers=workers)
        with Checkpointer(tmp_path / folder, {"data": loader}) as checkpoints:
            step = checkpoints.restore()
            taken = list(itertools.islice(loader, count))
            checkpoints.save(step + count)
        return taken

    assert batches("broken", 3) + batches("broken", 3) == batches("whole", 6)
