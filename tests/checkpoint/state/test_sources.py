"""A stream or a sampler draws from something that the loop changes, and must go on exactly."""

import collections
import contextlib
import dataclasses
import io
import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader

from resil.checkpoint import Checkpointer, CheckpointError, Epochs
from resil.checkpoint._state.flaws import act_on_new_flaws

Experience = collections.namedtuple("Experience", "reward state")


@pytest.fixture(autouse=True)
def no_flaw_for_the_next_test():
    """A flaw that a last save has found would be acted on at the next step of this process."""
    yield
    with contextlib.suppress(CheckpointError):
        act_on_new_flaws(may_refuse=True)


@dataclasses.dataclass
class Transition:
    reward: float


class Memory:
    def __init__(self):
        self.recent = collections.deque((Experience(n, np.ones(2)) for n in range(70)), 72)
        self.by_class = collections.defaultdict(list, {0: [Transition(0.0)]})
        self.ring, self.count = np.zeros(4), 0

    def add(self, reward):
        self.recent.append(Experience(reward, np.full(2, reward)))
        self.by_class[self.count % 2].append(Transition(reward))
        self.ring[self.count % 4] += reward
        self.count += 1

    def total(self):
        rewards = (one.reward for some in (self.recent, *self.by_class.values()) for one in some)
        return float(sum(rewards) + self.ring.sum() + self.count + self.recent[-1].state[0])


class Eager(data.IterableDataset):
    """Its first batch never changes, so a comparison of that one would show nothing."""

    def __init__(self):
        self.memory = Memory()

    def __iter__(self):
        yield from [0.0, 0.0, *(self.memory.total() + n for n in range(6))]


class Lazy(Eager):
    def __iter__(self):
        return (self.memory.total() for _ in range(8))


class Onward(Eager):
    """It changes its memory itself, and each pass goes on where the last one ended."""

    def __iter__(self):
        for _ in range(8):
            self.memory.count += 1
            yield self.memory.count


class Prioritized(data.Sampler):
    def __init__(self):
        self.memory, self.dice = Memory(), np.random.RandomState(0)

    def __len__(self):
        return 8

    def __iter__(self):
        weights = np.exp(self.memory.ring)
        yield from self.dice.choice(4, 8, p=weights / weights.sum()).tolist()


def batches(folder, make, stop=None, change=lambda source: source.memory.add(random.random())):
    torch.manual_seed(0)
    random.seed(0)
    epochs, seen = Epochs(loader := make(), 3), []
    source = loader.sampler if isinstance(loader.sampler, Prioritized) else loader.dataset
    with Checkpointer(folder, {"data": epochs}) as checkpoints:
        step = checkpoints.restore()
        for _ in epochs:
            for batch in epochs.loader:
                change(source)
                seen.append((batch.tolist(), source.memory.total()))
                if step + len(seen) == stop:
                    checkpoints.save(stop)
                    return seen
    return seen


LOADERS = {
    "a stream that samples at its start": lambda: DataLoader(Eager(), 2),
    "a stream that samples for each batch": lambda: DataLoader(Lazy(), 2),
    "a stream in a worker": lambda: DataLoader(Eager(), 2, num_workers=1),
    "a sampler": lambda: DataLoader(range(4), 2, sampler=Prioritized()),
}


@pytest.mark.parametrize("name", LOADERS)
def test_it_goes_on_exactly(tmp_path, name):
    whole = batches(tmp_path / "whole", LOADERS[name])
    stops = 1, 3, 4, 6, 7, 10, None
    parts = [batches(tmp_path / "parts", LOADERS[name], stop) for stop in stops]
    assert list(itertools.chain(*parts)) == whole


def test_the_numbers_that_a_stream_itself_changes_deep_inside_go_on(tmp_path):
    def run(folder, stop=None):
        return batches(tmp_path / folder, lambda: DataLoader(Onward(), 2), stop, lambda _: None)

    assert [*itertools.chain(*(run("parts", stop) for stop in (1, 4, 6, None)))] == run("whole")


class Shards:
    """It points at one of its shards, and keeps the rows of the last one that was read."""

    def __init__(self):
        self.all = [np.frombuffer(bytes([n] * 4), "u1") for n in range(3)]
        self.pools = [[n] * 4 for n in range(3)]
        self.shard, self.pool, self.count = self.all[0], self.pools[0], 0
        self.number, self.rows = 0, [[0]] * 4

    def read(self, number):
        if number != self.number:
            self.number, self.rows = number, [[number]] * 4
        return [row for (row,) in self.rows]

    def add(self, _):
        self.count += 1
        self.shard, self.pool = self.all[self.count % 3], self.pools[self.count // 3 % 3]

    def total(self):
        return [*map(sum, self.pools), int(self.shard[0]), self.pool[0]]


class Sharded(data.IterableDataset):
    def __init__(self):
        self.memory = Shards()

    def __iter__(self):
        start = int(self.memory.shard[0]) + 10 * self.memory.pool[0]
        for number in 1, 2:
            yield from (start + 100 * row for row in self.memory.read(number))
        self.memory.read(1)


class InPlace(Memory):
    def __init__(self):
        self.records, self.arrays = [Transition(0.0) for _ in range(3)], (np.zeros(2), np.ones(2))
        self.order = collections.OrderedDict.fromkeys(range(5))

    def add(self, reward):
        self.records[int(reward * 3)].reward += reward
        self.arrays[1][0] += reward
        self.order.move_to_end(int(reward * 5))

    def total(self):
        rewards = [record.reward for record in self.records]
        return float(np.dot([*rewards, *self.arrays[1], *self.order], range(1, 11)))


@pytest.mark.parametrize("stops", [(1, 3, 4, 6, 7, 10), (4, 8), (2, 9)])
@pytest.mark.parametrize("kind", [Shards, InPlace])
def test_values_that_are_pointed_elsewhere_or_changed_in_place(tmp_path, kind, stops):
    def make():
        stream = Sharded() if kind is Shards else Eager()
        stream.memory = kind()
        return DataLoader(stream, 2)

    parts = [batches(tmp_path / "parts", make, stop) for stop in (*stops, None)]
    assert list(itertools.chain(*parts)) == batches(tmp_path / "whole", make)


class Shuffling(Eager):
    def __iter__(self):
        self.held = []
        for number in range(8):
            self.held.append(object())
            yield number


def with_a_long_memory():
    stream = Eager()
    stream.memory.log = [{"uses": 0} for _ in range(2000)]
    stream.memory.episodes = {"won": [[Transition(0.0) for _ in range(70)] for _ in range(70)]}
    return DataLoader(stream, 2)


def change_what_an_earlier_pass_has_added(stream):
    stream.memory.log.append({"uses": 0})
    if len(stream.memory.log) == 2006:
        stream.memory.log[2001]["uses"] += 1


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("recent", lambda stream: stream.memory.recent[0].state.fill(7)),
        ("log", lambda stream: stream.memory.log[1].update(uses=1)),
        ("log", change_what_an_earlier_pass_has_added),
        ("episodes", lambda stream: vars(stream.memory.episodes["won"][3][5]).update(reward=1)),
    ],
)
def test_one_item_of_a_long_list_that_changes_in_place_is_refused(tmp_path, caplog, name, change):
    batches(tmp_path, with_a_long_memory, 7, change)
    assert "will be refused" in caplog.text
    with pytest.raises(CheckpointError, match=f"dataset.memory.{name}, whose items"):
        batches(tmp_path, with_a_long_memory, None, change)


def test_what_cannot_be_kept_is_refused_only_if_the_loop_changes_it(tmp_path, caplog):
    def change(stream):
        stream.memory.handles = [*getattr(stream.memory, "handles", ()), object()]

    batches(tmp_path, lambda: DataLoader(Shuffling(), 2), 3, change)
    (message,) = (text for text in caplog.messages if "can reach" in text)
    assert "dataset.memory.handles, which the loop changes" in message
    with pytest.raises(CheckpointError, match=r"dataset\.memory\.handles"):
        batches(tmp_path, lambda: DataLoader(Shuffling(), 2), None, change)


class Reading(Eager):
    """It opens a shard for each pair of rows, and shuffles in place as a pass begins."""

    def __init__(self):
        super().__init__()
        self.order, self.scales, self.shift = np.arange(60), np.ones(2), 0

    def __iter__(self):
        self.order.sort()
        np.random.default_rng(0).shuffle(self.order)
        for row in self.order:
            self.shard = object()
            yield row * self.scales[0] + self.shift


def test_a_change_by_the_loop_is_seen_at_any_batch(tmp_path, caplog):
    def run(folder, stop=None):
        def change(stream):
            if stop != "after" and next(steps) == 21:
                stream.shift = 100

        steps = itertools.count(1)
        return batches(tmp_path / folder, lambda: DataLoader(Reading(), 2), stop, change)

    assert [*run("parts", 25), *run("parts", "after")] == run("whole")
    assert "can reach" not in caplog.text


class Curriculum(Eager):
    def __iter__(self):
        for number in range(4):
            self.memory.shard = object()
            yield number + self.memory.count
        self.memory.shard = None


@pytest.mark.parametrize("stop", [2, 6, 8])
def test_what_an_epoch_sets_beside_an_open_shard_is_kept(tmp_path, caplog, stop):
    def run(folder, stop=None):
        epochs, seen = Epochs(loader := DataLoader(Curriculum()), 3), []
        with Checkpointer(tmp_path / folder, {"data": epochs}) as checkpoints:
            step = checkpoints.restore()
            for _ in epochs:
                for batch in loader:
                    seen.append(batch.item())
                    if step + len(seen) == stop:
                        checkpoints.save(stop)
                        return seen
                loader.dataset.memory.count += 10
        return seen

    assert [*run("parts", stop), *run("parts")] == run("whole")
    assert "can reach" not in caplog.text


def test_what_is_filled_in_place_beside_an_open_shard_is_refused(tmp_path, caplog):
    def run(stop):
        return batches(tmp_path, lambda: DataLoader(Reading(), 2), stop, lambda s: s.scales.fill(2))

    run(3)
    assert "will be refused" in caplog.text
    with pytest.raises(CheckpointError, match=r"dataset\.scales, which is changed in place"):
        run(None)


def test_a_stream_may_hold_a_tree_whose_nodes_know_their_parents(tmp_path):
    def make():
        stream = Eager()
        stream.tree = stream.memory.tree = {"name": "root"}
        stream.tree |= {name: {"name": name, "parent": stream.tree} for name in "abcdefgh"}
        return DataLoader(stream, 2)

    parts = [batches(tmp_path / "parts", make, stop) for stop in (3, 6, None)]
    assert list(itertools.chain(*parts)) == batches(tmp_path / "whole", make)


def test_so_may_a_data_set_with_a_row_of_such_nodes(tmp_path):
    def make():
        rows = data.TensorDataset(torch.arange(8))
        rows.memory, rows.nodes = Memory(), [{"number": number} for number in range(8)]
        for node in rows.nodes:
            node["neighbours"] = rows.nodes
        return DataLoader(rows, 2, shuffle=True, collate_fn=torch.tensor)

    def run(folder, stop=None):
        return batches(tmp_path / folder, make, stop, lambda _: None)

    assert [*run("parts", 3), *run("parts")] == run("whole")


class Reader:
    """Each shard has four rows. A pass goes on where the last one has ended."""

    def __init__(self):
        self.number, self.shard, self.left = 0, None, 0

    def read(self):
        if not self.shard:
            self.number, self.shard, self.left = self.number + 1, io.BytesIO(b"0123"), 4
        row, self.left = 10 * self.number + int(self.shard.read(1)), self.left - 1
        self.shard = self.shard if self.left else None
        return row


class Carrying(Eager):
    def __init__(self, rows):
        super().__init__()
        self.reader, self.rows = Reader(), rows

    def __iter__(self):
        return (self.reader.read() for _ in range(self.rows))


def test_a_reader_that_ends_each_pass_between_shards_goes_on_exactly(tmp_path, caplog):
    def run(folder, stop=None):
        return batches(tmp_path / folder, lambda: DataLoader(Carrying(8)), stop, lambda _: None)

    assert [*run("parts", 10), *run("parts", 19), *run("parts")] == run("whole")
    assert "refused" not in caplog.text


@pytest.mark.parametrize("rows", [6, 7], ids=["half read", "ended by the next batch"])
def test_a_shard_that_stays_open_for_the_next_pass_is_named(tmp_path, caplog, monkeypatch, rows):
    monkeypatch.setattr("resil.core.ipc.remarks._topics_logged", set())

    def run(stop):
        return batches(tmp_path, lambda: DataLoader(Carrying(rows)), stop, lambda _: None)

    run(9)
    assert "leaves dataset.reader.shard open for the next pass" in caplog.text
    with pytest.raises(CheckpointError, match="gives other batches"):
        run(None)


def between_passes(folder, stream, stop=None):
    epochs, seen = Epochs(DataLoader(stream), 4), []
    with Checkpointer(folder, {"data": epochs}) as checkpoints:
        checkpoints.restore()
        for epoch in epochs:
            seen += [batch.item() for batch in epochs.loader]
            if epoch + 1 == stop:
                checkpoints.save(stop)
                break
    return seen


def test_so_is_one_that_is_open_at_a_save_between_passes(tmp_path, caplog):
    between_passes(tmp_path, Carrying(6), 1)
    assert "a resume between passes will be refused" in caplog.text
    with pytest.raises(CheckpointError, match=r"leaves dataset\.reader\.shard open"):
        between_passes(tmp_path, Carrying(6))


class Reopening(Carrying):
    def __iter__(self):
        self.reader.shard = None
        return super().__iter__()


def test_a_reader_that_opens_a_new_shard_for_each_pass_keeps_its_count(tmp_path):
    def run(folder, stop=None):
        return batches(tmp_path / folder, lambda: DataLoader(Reopening(6)), stop, lambda _: None)

    assert [*run("parts", 9), *run("parts")] == run("whole")
    parts = [between_passes(tmp_path / "ends", Reopening(6), stop) for stop in (2, None)]
    assert list(itertools.chain(*parts)) == between_passes(tmp_path / "one", Reopening(6))
