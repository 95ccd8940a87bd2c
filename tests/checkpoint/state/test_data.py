"""What a resume of a plain loader loads, and how it is refused where it cannot be exact."""

import copy
import itertools
import pickle
import random
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from resil.checkpoint import Checkpointer, CheckpointError
from resil.checkpoint._state.data import replay

ITEMS = list(range(40))


def resumed(folder, before, after=None, done=5, each_step=lambda: None):
    """Return the rest of the pass in which a run was saved, and that of its resume."""
    with Checkpointer(folder, {"data": (loader := before())}) as checkpoints:
        batches = iter(loader)
        for _ in itertools.islice(batches, done):
            each_step()
        checkpoints.save(done)
        expected = [each.tolist() for each in batches]
    with Checkpointer(folder, {"data": (loader := (after or before)())}) as checkpoints:
        checkpoints.restore()
        return expected, [each.tolist() for each in loader]


class Logged(data.Dataset):
    def __init__(self, file):
        self.file = file

    def __len__(self):
        return len(ITEMS)

    def __getitem__(self, index):
        with open(self.file, "a") as log:
            print(index, file=log)
        return index


@pytest.mark.parametrize("count", [0, 2])
def test_no_skipped_sample_is_loaded(tmp_path, count):
    before, after = (
        lambda name=name: DataLoader(Logged(tmp_path / name), 2, True, num_workers=count)
        for name in ("before", "after")
    )
    expected, rest = resumed(tmp_path / "ckpt", before, after)
    assert rest == expected
    loaded = sorted(map(int, (tmp_path / "after").read_text().split()))
    assert loaded == sorted(itertools.chain(*rest))


class Shuffling(data.IterableDataset):
    def __init__(self, dice=random):
        self.draw = dice.randrange

    def __iter__(self):
        waiting = ITEMS.copy()
        while waiting:
            yield waiting.pop(self.draw(len(waiting)))


def test_a_long_replay_shows_its_progress(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(replay, "_BAR_DELAY_S", 0)
    expected, rest = resumed(tmp_path, lambda: DataLoader(Shuffling(), 2))
    assert rest == expected
    assert "replaying the data: 100%" in capsys.readouterr().err


class Unseeded(data.Sampler):
    def __iter__(self):
        return iter(np.random.default_rng().permutation(ITEMS).tolist())


class Endless(DataLoader):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.batches = super().__iter__()

    def __iter__(self):
        yield from self.batches


class Curriculum:
    """Its state lies in an object of its own."""

    def __init__(self):
        self.pace = type("Pace", (), {"level": random.SystemRandom().random()})()

    def __iter__(self):
        return iter(ITEMS)

    def state_dict(self):
        return {"level": self.pace.level}


def with_files(folder="/data", odd_one="a.png"):
    files = [f"{folder}/{index}.png" for index in range(1000)]
    subset = data.Subset(range(1000), range(1000))
    subset.files = [files[0], f"{folder}/{odd_one}", *files]
    return DataLoader(subset, 100)


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        (lambda: DataLoader(ITEMS, 2, sampler=Unseeded()), None, "gives another order"),
        (lambda: DataLoader(Shuffling(random.SystemRandom()), 6), None, "gives other batches"),
        (lambda: DataLoader(Shuffling(), 2), None, "shuffles with python's global generator"),
        (lambda: DataLoader(ITEMS, sampler=Curriculum()), None, r"sampler\.state_dict"),
        (with_files, lambda: with_files(odd_one="b.png"), r"dataset\.files"),
    ],
)
def test_what_shows_only_at_the_resume_is_refused_there(
    tmp_path, monkeypatch, caplog, before, after, words
):
    with pytest.raises(CheckpointError, match=f"the loader 'data' .*{words}.* goes on regardless"):
        resumed(tmp_path / "refused", before, after, each_step=random.random)
    monkeypatch.setenv("RESIL_RESUME_ANYWAY", "1")
    resumed(tmp_path / "allowed", before, after, each_step=random.random)
    assert "Going on, as RESIL_RESUME_ANYWAY=1 says" in caplog.text


def test_data_may_move_to_another_folder(tmp_path):
    expected, rest = resumed(tmp_path, with_files, lambda: with_files("/scratch/job-7"))
    assert rest == expected


def test_a_loop_that_catches_a_refusal_cannot_go_on(tmp_path):
    with pytest.raises(CheckpointError):
        resumed(tmp_path, lambda: DataLoader(ITEMS, 2, sampler=Unseeded()))
    loader = DataLoader(ITEMS, 2, sampler=Unseeded())
    with Checkpointer(tmp_path, {"data": loader}) as checkpoints:
        checkpoints.restore()
        for attempt in (
            lambda: next(iter(loader)),
            partial(iter, loader),
            partial(checkpoints.save, 6),
        ):
            with pytest.raises(CheckpointError, match="another order"):
                attempt()


class Noisy(data.Dataset):
    def __len__(self):
        return len(ITEMS)

    def __getitem__(self, index):
        return torch.rand(())


class NoisyStream(data.IterableDataset):
    def __iter__(self):
        return (torch.rand(()) for _ in ITEMS)

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class SavedNoise(NoisyStream):
    def state_dict(self):
        return {"generator": torch.get_rng_state()}


def test_a_stream_that_saves_the_global_generator_is_not_refused(tmp_path):
    loader = StatefulDataLoader(SavedNoise(), 2, num_workers=1)
    with Checkpointer(tmp_path, {"data": loader}) as checkpoints:
        checkpoints.restore()
        for step, _ in zip(range(1, 5), loader, strict=False):
            checkpoints.snapshot(step)
    assert step == 4


def started_early():
    next(iter(loader := DataLoader(ITEMS, num_workers=1, persistent_workers=True)))
    return loader


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Endless(ITEMS, num_workers=1), "keeps one iterator for all its epochs"),
        (lambda: StatefulDataLoader(Noisy(), 2, num_workers=1), "whose workers draw"),
        (lambda: StatefulDataLoader(NoisyStream(), 2, num_workers=1), "whose workers draw"),
        (started_early, "had started its persistent workers"),
    ],
)
def test_what_shows_in_the_first_steps_is_refused_then(tmp_path, make, words):
    loader = make()
    with Checkpointer(tmp_path, {"data": loader}) as checkpoints:
        next(batches := iter(loader))
        with pytest.raises(CheckpointError, match=words):
            checkpoints.snapshot(1)
    del batches


def test_a_flaw_of_the_middle_of_a_pass_leaves_saves_at_its_end_alone(tmp_path, caplog):
    for _ in range(2):
        loader = StatefulDataLoader(Shuffling(), 20, num_workers=1)
        with Checkpointer(tmp_path, {"data": loader}) as checkpoints:
            epoch = checkpoints.restore()
            list(loader)
            checkpoints.save(epoch + 1)
    assert "refused" not in caplog.text


def test_data_that_has_shrunk_is_an_error(tmp_path):
    with pytest.raises(CheckpointError, match="fewer batches than were saved"):
        resumed(tmp_path, lambda: DataLoader(ITEMS, 2), lambda: DataLoader(ITEMS[:4], 2))


def test_an_evaluation_on_the_training_loader_leaves_its_place_alone(tmp_path):
    loaders = [DataLoader(ITEMS, 2, True) for _ in range(2)]
    evaluate = partial(list, loaders[0])
    expected, rest = resumed(tmp_path, lambda: loaders.pop(0), each_step=evaluate)
    assert (rest, len(rest)) == (expected, 15)


def test_a_tracked_loader_can_still_be_copied_and_start_its_workers_by_spawn(tmp_path):
    loader = DataLoader(ITEMS, 20, num_workers=1, multiprocessing_context="spawn")
    Checkpointer(tmp_path, {"data": loader})
    assert type(copy.deepcopy(loader)) is type(pickle.loads(pickle.dumps(loader))) is DataLoader
    assert len(batches := iter(loader)) == 2
    assert torch.cat(list(batches)).tolist() == ITEMS


@pytest.mark.parametrize("done", [5, len(ITEMS) + 1], ids=["in a pass", "after it"])
def test_a_sampler_that_is_in_the_state_too_is_not_refused(tmp_path, done):
    class Restorable(Curriculum):
        def load_state_dict(self, state):
            self.pace.level = state["level"]

    for _ in range(2):
        loader = DataLoader(ITEMS, sampler=Restorable())
        with Checkpointer(tmp_path, {"data": loader, "sampler": loader.sampler}) as checkpoints:
            step = checkpoints.restore()
            for _ in itertools.islice(loader, done):
                loader.sampler.pace.level += 1
            checkpoints.save(step + 1)


def test_other_values_are_refused_after_a_pass_too(tmp_path):
    with pytest.raises(CheckpointError, match=r"other values in dataset\.files"):
        resumed(tmp_path, with_files, lambda: with_files(odd_one="b.png"), done=99)
