"""The real participants and leader on a store in memory, with nodes that crash, stall and join."""

import random
from collections import defaultdict
from itertools import pairwise

import pytest
from msgspec.structs import replace

from resil.launch import ContainerStatus, LaunchOptions, RendezvousOptions
from resil.launch._rendezvous import messages
from resil.launch._rendezvous.messages import (
    Decision,
    InvalidMessageError,
    JobSpec,
    Member,
    NodeReport,
)
from resil.launch._rendezvous.participant import Participant
from resil.launch._rendezvous.store import StoreError

TICK_S, FAULTS_UNTIL_S, CALM_S = 0.25, 120, 30
RENDEZVOUS = RendezvousOptions(endpoint="store", min_nodes=2, max_nodes=5, last_call_timeout_s=3)


class World:
    def __init__(self, seed):
        self.random = random.Random(seed)
        level = self.random.choice([0, 1, 1])
        self.options = LaunchOptions(rendezvous=RENDEZVOUS, max_restarts=999, elastic_level=level)
        self.now, self.work_is_done = 0.0, False
        self.decisions, self.inboxes, self.beats, self.nodes = [], defaultdict(list), {}, []


class Store:
    """A call can fail before it takes effect, or after."""

    def __init__(self, world):
        self.world, self.cut_until = world, 0.0

    def _call(self, effect):
        if self.world.now < self.cut_until:
            raise StoreError("cut off")
        result = effect()
        if self.world.now < FAULTS_UNTIL_S and self.world.random.random() < 0.01:
            raise StoreError("the answer was lost")
        return result

    def publish(self, number, text):
        decisions = self.world.decisions
        return self._call(lambda: number == len(decisions) + 1 and not decisions.append(text))

    def newest(self):
        return self._call(lambda: len(self.world.decisions))

    def read(self, number):
        return self._call(lambda: next(iter(self.world.decisions[number - 1 :]), None))

    def post(self, inbox, sender, text):
        self._call(lambda: self.world.inboxes[inbox].append(text))

    def beat(self, node):
        self._call(lambda: self.world.beats.update({node: self.world.now}))

    def leave(self, node):
        self._call(lambda: self.world.beats.pop(node, None))

    def silent(self, nodes):
        limit = self.world.now - RENDEZVOUS.silence_s
        return self._call(lambda: [n for n in nodes if self.world.beats.get(n, -99) <= limit])


class Node:
    """What a launcher does with its decisions."""

    def __init__(self, world):
        self.world, self.store = world, Store(world)
        self.report = NodeReport(member=self._new_member())
        self.participant = Participant(
            self.store, world.options, self.report, lambda: world.now, lambda *_: None
        )
        self.training = None  # the attempt
        self.stalled_until = self.tick_at = 0.0
        self.alive, self.fails, self.exit_status = True, False, None
        world.nodes.append(self)

    def _new_member(self):
        return Member(f"n{self.world.random.getrandbits(48)}", "host", 1, "host", 1)

    def _say(self, **changes):
        self.report = replace(self.report, serial=self.report.serial + 1, **changes)
        self.participant.send(self.report)

    def act(self):
        participant, now = self.participant, self.world.now
        lapsed = participant.lease_until is not None and now >= participant.lease_until
        if lapsed:
            self.training = None  # the reaper does that, even in a stall
        if now < self.stalled_until or not self.alive:
            return
        if not hasattr(participant, "decision"):
            participant.enter(JobSpec(messages.shape_of(self.world.options), "id", "name"))
        elif lapsed:
            self._say(member=self._new_member(), ready_for=-1, statuses=None)
        if now >= self.tick_at:
            self.tick_at = now + RENDEZVOUS.keep_alive_interval_s
            participant.tick()
        while self.world.random.random() < 0.8 and (
            text := self.store.read(participant.decision.number + 1)
        ):
            participant.follow(text)
        if participant.leader and now >= self.store.cut_until:
            participant.on_inbox(participant.node, self.world.inboxes.pop(participant.node, []))
        self._obey(participant.decision)
        participant.lead()

    def _obey(self, decision):
        is_member = any(member.node == self.report.node for member in self.participant.roster)
        if decision.phase == "end":
            self.alive, self.training, self.exit_status = False, None, decision.outcome.exit_status
        elif self.training is not None:
            if self.fails or decision.phase == "stop" or self.world.work_is_done:
                returncode = 3 if self.fails else -15 if decision.phase == "stop" else 0
                status = ContainerStatus(
                    name="rank-0", returncode=returncode, ended_at=1.0, steps=1, signals_sent=[15]
                )
                progress = {3: "failed", -15: "stopped", 0: "done"}[returncode]
                self.training, self.fails = None, False
                self._say(statuses=[status], progress=progress)
        elif decision.phase != "gather" and is_member:
            if self.report.attempt < decision.attempt:
                self.training = decision.attempt
                self.report = replace(self.report, attempt=decision.attempt, progress="running")
        elif self.report.ready_for < decision.attempt:
            self._say(ready_for=decision.attempt, statuses=None)


def inject(world):
    """True if that may cost a restart."""
    alive = [node for node in world.nodes if node.alive]
    node, length_s = world.random.choice(alive), world.random.uniform(0.5, 12)
    match world.random.choice(["crash", "stall", "cut", "fail", "join"]):
        case "crash" if len(alive) > 1:
            node.alive, node.training = False, None
        case "stall":
            node.stalled_until = world.now + length_s
        case "cut":
            node.store.cut_until = world.now + length_s
        case "fail":
            node.fails = True
        case _:
            Node(world)
            return False
    return True


@pytest.mark.parametrize("seed", range(40))
def test_attempts(seed):
    world, faults = World(seed), 0
    for _ in range(world.random.randint(2, 6)):
        Node(world)
    while alive := [node for node in world.nodes if node.alive]:
        world.now += TICK_S
        assert world.now < FAULTS_UNTIL_S + 2 * CALM_S, "the job did not end"
        world.work_is_done = world.now > FAULTS_UNTIL_S + CALM_S
        if world.now == FAULTS_UNTIL_S:
            for _ in range(RENDEZVOUS.max_nodes):  # so that there are enough, at any level
                Node(world)
        elif world.now < FAULTS_UNTIL_S and world.random.random() < 0.03:
            faults += inject(world)
        for node in world.random.sample(alive, len(alive)):
            try:
                node.act()
            except StoreError:
                continue
            assert len({each.training for each in world.nodes} - {None}) <= 1, "two halves train"

    assert {node.exit_status for node in world.nodes} - {None} == {0}
    decisions = [messages.decode(text, Decision) for text in world.decisions]
    assert all(0 <= b.attempt - a.attempt <= 1 for a, b in pairwise(decisions))
    assert max(decision.history.failures for decision in decisions) <= faults
    rosters = [decision for decision in decisions if decision.roster]
    assert all(
        RENDEZVOUS.min_nodes <= len(decision.roster) <= RENDEZVOUS.max_nodes for decision in rosters
    )
    for old, new in pairwise(rosters):
        if decisions[new.number - 2].roster_in:  # the job did not begin again in between
            kept = zip(old.roster, new.roster, strict=False)
            assert all(a == b or a not in new.roster for a, b in kept)
            assert world.options.elastic_level == 1 or len(old.roster) == len(new.roster)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[" * 100_000,
        '{"member": ["../n", "host", 1, "host", 1]}',
        '{"member": ["n", "host", 0, "host", 1]}',
        '{"member": ["n", "host", 1, "a b\\u0000", 1]}',
        '{"member": ["n", "host", 1, "host", 1], "request": {"signum": 0, "reason": "", "at": 0}}',
        '{"member": ["n", "host", 1, "host", 1], "unfit": "%s"}' % ("x" * messages.MOST_BYTES),
    ],
    ids=range(7),
)
def test_a_value_from_the_store_is_validated(text):
    with pytest.raises(InvalidMessageError):
        messages.decode(text, NodeReport)


def test_any_report_can_be_sent():
    statuses = [ContainerStatus(name="rank-0", log_tail=["\udc80" + "x" * 499] * 20)] * 1024
    report = NodeReport(member=Member("n", "host", 1, "host", 1), statuses=statuses)
    assert len(messages.decode(messages.encode(report), NodeReport).statuses) == 1024
