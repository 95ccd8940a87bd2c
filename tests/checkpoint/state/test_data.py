"""What a resume of a plain loader loads, and what it says where it cannot be exact."""

import copy
import itertools
import pickle
import random
from functools import partial
from multiprocessing import get_context

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from resil.checkpoint import Checkpointer, CheckpointError
from resil.checkpoint._state.data import cursor, workers
from resil.checkpoint._state.data.sampler_state import warn_once

ITEMS = list(range(40))


def resumed(folder, before, after=None, done=5, each_step=lambda: None):
    """Return the rest of the pass in which a run was saved, and that of its resume."""
    warn_once.cache_clear()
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
    monkeypatch.setattr(cursor, "_BAR_DELAY_S", 0)
    expected, rest = resumed(tmp_path, lambda: DataLoader(Shuffling(), 2))
    assert rest == expected
    assert "replaying the data: 100%" in capsys.readouterr().err


class Unseeded(data.Sampler):
    def __iter__(self):
        return iter(np.random.default_rng().permutation(ITEMS).tolist())


class Late(data.Dataset):
    def __len__(self):
        return len(ITEMS)

    def __getitem__(self, index):
        return vars(self).setdefault("dice", random.Random(0)).random()


class Endless(DataLoader):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.batches = super().__iter__()

    def __iter__(self):
        yield from self.batches


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        (lambda: DataLoader(ITEMS, 2, sampler=Unseeded()), None, "sampler gives another order"),
        (lambda: DataLoader(ITEMS, 2), lambda: DataLoader(ITEMS, 4), "keep the batch size"),
        (lambda: DataLoader(Shuffling(random.SystemRandom()), 6), None, "gives other batches"),
        (lambda: DataLoader(Shuffling(), 2), None, "both draw from python's global generator"),
        (lambda: DataLoader(ITEMS, num_workers=1, in_order=False), None, "in_order=False"),
        (lambda: DataLoader(ITEMS, num_workers=1), lambda: DataLoader(ITEMS), "had 1 workers"),
        (lambda: Endless(ITEMS, num_workers=1), None, "keeps an iterator from one epoch"),
    ],
)
def test_each_limit_gets_one_warning(tmp_path, caplog, before, after, words):
    resumed(tmp_path, before, after, each_step=random.random)
    assert caplog.text.count(words) == 1


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: DataLoader(Late(), 2, num_workers=1), "dataset.dice is made only at"),
        (lambda: StatefulDataLoader(Shuffling(), 2, num_workers=1), "its workers' generators"),
    ],
)
def test_so_do_those_that_only_a_worker_can_see(tmp_path, monkeypatch, make, words):
    monkeypatch.setattr(workers, "warn_once", (tmp_path / "said").write_text)
    monkeypatch.setattr(torch.multiprocessing, "Process", get_context("fork").Process)
    resumed(tmp_path / "ckpt", make)
    assert words in (tmp_path / "said").read_text()


def test_so_do_workers_that_were_started_too_early(tmp_path, caplog):
    next(iter(loader := DataLoader(ITEMS, num_workers=1, persistent_workers=True)))
    Checkpointer(tmp_path, {"data": loader})
    assert caplog.text.count("make the Checkpointer first") == 1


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
