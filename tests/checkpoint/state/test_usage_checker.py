"""What a loop does with its loader is resumed exactly, or refused. A healthy one never is."""

import itertools

import pytest
import torch
from torch.utils.data import DataLoader

from resil.checkpoint import Checkpointer, CheckpointError, Epochs
from resil.core.ipc import remarks


@pytest.fixture
def run(tmp_path):
    """`run(loop)` returns what one start of the script has trained on."""
    remarks._topics_logged.clear()

    def run(loop, stop=None, *, make=None, scaled=False, folder="ckpt", others=None, steps=48):
        torch.manual_seed(0)
        data = make() if make else DataLoader(range(12), shuffle=True)
        weight, seen = torch.ones((), requires_grad=True), []
        optimizer = torch.optim.SGD([weight])
        scaler = torch.amp.GradScaler("cpu", 2.0**18, enabled=scaled)
        state = {"data": data, "scaler": scaler, **(others or {})}
        with Checkpointer(tmp_path / folder, state) as checkpoints:
            done = checkpoints.restore()
            for step, batch in zip(range(done + 1, steps + 1), loop(data, done), strict=False):
                optimizer.zero_grad()
                scaler.scale(weight.half().float()).backward()
                scaler.step(optimizer)
                scaler.update()
                seen.append((batch.tolist(), torch.rand(()).item()))
                checkpoints.snapshot(step)
                if step == stop:
                    checkpoints.save(step)
                    break
        return seen

    return run


def plain(loader, done):
    while True:
        yield from loader


def accumulating(loader, done):
    while True:
        batches = iter(loader)
        while group := list(itertools.islice(batches, 5)):
            yield torch.cat(group)


def by_its_length(loader, done):
    while True:
        yield from itertools.islice(loader, len(loader))


def dropping_some(loader, done):
    return (batch for batch in plain(loader, done) if batch % 3)


def cutting_by_the_step(loader, done):
    yield from itertools.islice(loader, 5 - done % 5)
    yield from cutting_short(loader, done)


def looking_once(loader, done):
    next(iter(loader))
    yield from plain(loader, done)


def looking_before_each_pass(loader, done):
    while True:
        next(iter(loader))
        yield from loader


def looking_and_keeping(loader, done):
    next(examples := iter(loader))
    yield from plain(loader, done)
    del examples


def prefetching(loader, done):
    while True:
        yield from (batch for batch, _ in itertools.pairwise(loader))


def prefetching_across_passes(loader, done):
    return (batch for batch, _ in itertools.pairwise(plain(loader, done)))


def cutting_short(loader, done):
    while True:
        yield from itertools.islice(loader, 5)


def zipping(loader, done):
    while True:
        yield from (batch for _, batch in zip(range(5), loader, strict=False))


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize(
    "loop", [plain, accumulating, by_its_length, dropping_some, cutting_by_the_step, looking_once]
)
def test_a_healthy_loop_is_exact(run, loop, scaled):
    parts = [run(loop, stop, scaled=scaled) for stop in (1, 4, 7, 13, 18, 24, 27, None)]
    assert list(itertools.chain(*parts)) == run(loop, scaled=scaled, folder="whole")


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("loop", [plain, accumulating, by_its_length])
def test_an_ordinary_one_gets_no_warning(run, loop, scaled, caplog):
    run(loop, 4, scaled=scaled)
    run(loop, scaled=scaled)
    assert all("resuming after" in line for line in caplog.messages)


def test_a_look_before_each_pass_is_exact(run):
    parts = [run(looking_before_each_pass, stop) for stop in (4, 17, None)]
    assert list(itertools.chain(*parts)) == run(looking_before_each_pass, folder="whole")


@pytest.mark.parametrize(("loop", "stop"), [(looking_and_keeping, 4), (looking_once, 12)])
def test_an_example_that_cannot_be_given_back_is_refused(run, loop, stop):
    run(loop, stop)
    with pytest.raises(CheckpointError, match="'data' has given the script an example batch"):
        run(loop)


def test_epochs_keeps_the_restored_pass_from_an_example_batch(run):
    def loop(epochs, done):
        next(iter(epochs.loader))
        return epochs.batches()

    def make():
        return Epochs(DataLoader(range(9), shuffle=True))

    parts = run(loop, 4, make=make) + run(loop, make=make)
    assert parts == run(loop, make=make, folder="whole")


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("stop", [1, 6, 10, 17, 40])
@pytest.mark.parametrize("loop", [prefetching, prefetching_across_passes])
def test_batches_ahead_of_their_step_are_refused_at_the_resume(run, loop, stop, scaled, caplog):
    run(loop, stop, scaled=scaled)
    assert stop == 1 or "ahead of their step" in caplog.text
    with pytest.raises(CheckpointError, match="'data' gives the loop batches ahead"):
        run(loop, scaled=scaled)


def test_a_batch_that_is_taken_before_the_snapshot_is_refused_at_once(tmp_path):
    loader, optimizer = DataLoader(range(9)), torch.optim.SGD([torch.ones(1)])
    refusal = pytest.raises(CheckpointError, match="ahead of their step")
    with refusal, Checkpointer(tmp_path, {"data": loader}) as checkpoints:
        next(batches := iter(loader))
        for step in range(1, 4):
            optimizer.step()
            next(batches)
            checkpoints.snapshot(step)


@pytest.mark.parametrize("stop", [2, 7, 12, 15])
@pytest.mark.parametrize("loop", [cutting_short, zipping])
def test_a_cut_pass_that_goes_on_for_too_long_is_refused(run, loop, stop, caplog):
    run(loop, stop)
    assert stop < 5 or "cuts the passes of the loader 'data' short" in caplog.text
    with pytest.raises(CheckpointError, match="'data' has its passes cut after 5 batches"):
        run(loop)


def test_a_validation_that_is_cut_short_begins_a_new_pass(run):
    def attempt(stop, folder):
        validation = DataLoader(range(100), shuffle=True)

        def loop(loader, done):
            for batch in plain(loader, done):
                yield batch + sum(itertools.islice(validation, 2))

        return run(loop, stop, others={"validation": validation}, folder=folder)

    assert attempt(4, "parts") + attempt(None, "parts") == attempt(None, "whole")


def test_persistent_workers_outside_the_state(run):
    def attempt(stop, folder):
        validation = DataLoader(range(3), num_workers=1, persistent_workers=True)

        def loop(loader, done):
            for step, batch in enumerate(plain(loader, done), done):
                yield batch + sum(validation) if step % 4 == 3 else batch

        return run(loop, stop, folder=folder, steps=12)

    parts = [attempt(stop, "parts") for stop in (2, 5, 6, None)]
    assert list(itertools.chain(*parts)) == attempt(None, "whole")
