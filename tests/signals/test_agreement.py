"""The agreement: in any interleaving of a model, and in real trials."""

import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed import HashStore

from resil.signals._agreement import Agreement, AgreementError, Gate


class Rank:
    """A loop and its negotiator, each cut wherever the other could run."""

    def __init__(self, store, rank, world_size, length):
        self.store, self.length = store, length
        self.gate, self.ballot = Gate(), Agreement(store, "test", rank, world_size)
        self.noticed = self.left = self.dead = False
        self.decision = self.ending = None
        self.threads = [self.loop(), self.negotiator()]

    def loop(self):
        while self.gate.calls < self.length and self.ending is None:
            self.gate.calls += 1
            yield
            if self.gate.closed:
                yield
                self.gate.waiting = True
                while self.decision is None:
                    yield
                if self.decision == "error" or self.gate.calls >= self.decision:
                    self.ending = "error" if self.decision == "error" else self.gate.calls
            yield
        self.left = True

    def negotiator(self):
        while not (self.noticed or self.left or self.store.check([self.ballot.wake_key])):
            yield
        calls = self.gate.close()
        yield
        if self.noticed:
            self.ballot.wake_all()
            yield
        self.ballot.report(calls)
        self.pledged = True
        while self.decision is None and not self.left:
            yield
            try:
                self.decision = self.ballot.decision()
            except AgreementError:
                self.decision = "error"

    def act(self, action):
        if action == "notice":
            self.noticed = self.gate.closed = True
        elif action == "die":
            self.dead = True
        elif action == "time out":
            if hasattr(self, "pledged") and self.gate.waiting:
                self.ballot.abandon()
        elif not self.dead:
            next(self.threads[action], None)


@settings(max_examples=1500)
@given(
    lengths=st.lists(st.integers(0, 12), min_size=2, max_size=4),
    faults=st.lists(st.sampled_from(["notice"] * 4 + ["die", "time out"]), min_size=1, max_size=3),
    random=st.randoms(use_true_random=True),
)
def test_any_interleaving_ends_in_agreement(lengths, faults, random):
    store = HashStore()
    ranks = [Rank(store, rank, len(lengths), length) for rank, length in enumerate(lengths)]
    speeds = [random.random() ** 2 + 0.01 for _ in ranks]
    for fault in [*faults, None]:
        for _ in range(random.randrange(60)):
            random.choices(ranks, speeds)[0].act(random.randrange(2))
        if fault:
            random.choice(ranks).act(fault)
    living = [rank for rank in ranks if not rank.dead]
    for action in [0, 1] * 60 + ["time out"] * (living != ranks) + [0, 1] * 60:
        for rank in living:
            rank.act(action)

    assert all(rank.left for rank in living), "a hang"
    endings = {rank.ending for rank in living} - {None}
    assert len(endings) <= 1
    if endings == {"error"}:
        assert set(faults) != {"notice"}
    elif endings:
        (stop,) = endings
        assert all(rank.ending == stop or rank.length < stop for rank in living)


@pytest.mark.parametrize(
    ("ranks", "trials"),
    [(2, 400), *(pytest.param(ranks, 300, marks=pytest.mark.thorough) for ranks in (3, 4))],
)
def test_real_trials(work, ranks, trials):
    shutil.copy(Path(__file__).with_name("trials.py"), work.path)
    output = work.launch(f"--nproc-per-node={ranks}", "trials.py", trials).expect(75)
    assert f"{trials} trials, no disagreement" in output
