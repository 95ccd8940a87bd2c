"""The real delegates and chair, on a store in memory, among nodes that crash, stall and join."""

import random
from collections import defaultdict
from itertools import pairwise

import pytest
from msgspec.structs import replace

from resil.launch import ContainerStatus, LaunchOptions, RendezvousOptions
from resil.launch._rendezvous import messages
from resil.launch._rendezvous.messages import Card, Charter, InvalidMessageError, Member, Order
from resil.launch._rendezvous.participant import Delegate
from resil.launch._rendezvous.store import StoreError

TICK_S, FAULTS_UNTIL_S, CALM_S = 0.25, 120, 30
MEETING = RendezvousOptions(endpoint="store", min_nodes=2, max_nodes=5, last_call_timeout_s=3)


class World:
    def __init__(self, seed):
        self.random = random.Random(seed)
        level = self.random.choice([0, 1, 1])
        self.options = LaunchOptions(rendezvous=MEETING, max_restarts=999, elastic_level=level)
        self.now, self.work_is_done = 0.0, False
        self.orders, self.inboxes, self.beats, self.nodes = [], defaultdict(list), {}, []


class Board:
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
        orders = self.world.orders
        return self._call(lambda: number == len(orders) + 1 and not orders.append(text))

    def newest(self):
        return self._call(lambda: len(self.world.orders))

    def read(self, number):
        return self._call(lambda: next(iter(self.world.orders[number - 1 :]), None))

    def post(self, inbox, sender, text):
        self._call(lambda: self.world.inboxes[inbox].append(text))

    def beat(self, node):
        self._call(lambda: self.world.beats.update({node: self.world.now}))

    def leave(self, node):
        self._call(lambda: self.world.beats.pop(node, None))

    def silent(self, nodes):
        limit = self.world.now - MEETING.silence_s
        return self._call(lambda: [n for n in nodes if self.world.beats.get(n, -99) <= limit])


class Node:
    """What a launcher does with its orders."""

    def __init__(self, world):
        self.world, self.board = world, Board(world)
        self.card = Card(member=self._new_member())
        self.delegate = Delegate(
            self.board, world.options, self.card, lambda: world.now, lambda *_: None
        )
        self.training = None  # the round
        self.stalled_until = self.tick_at = 0.0
        self.alive, self.fails, self.exit_status = True, False, None
        world.nodes.append(self)

    def _new_member(self):
        return Member(f"n{self.world.random.getrandbits(48)}", "host", 1, "host", 1)

    def _say(self, **changes):
        self.card = replace(self.card, serial=self.card.serial + 1, **changes)
        self.delegate.say(self.card)

    def act(self):
        delegate, now = self.delegate, self.world.now
        lapsed = delegate.lease_until is not None and now >= delegate.lease_until
        if lapsed:
            self.training = None  # the keeper does that, even in a stall
        if now < self.stalled_until or not self.alive:
            return
        if not hasattr(delegate, "order"):
            delegate.enter(Charter(messages.shape_of(self.world.options), "id", "name"))
        elif lapsed:
            self._say(member=self._new_member(), ready_for=-1, statuses=None)
        if now >= self.tick_at:
            self.tick_at = now + MEETING.keep_alive_interval_s
            delegate.tick()
        while self.world.random.random() < 0.8 and (
            text := self.board.read(delegate.order.number + 1)
        ):
            delegate.follow(text)
        if delegate.chair and now >= self.board.cut_until:
            delegate.hear(delegate.node, self.world.inboxes.pop(delegate.node, []))
        self._obey(delegate.order)
        delegate.preside()

    def _obey(self, order):
        is_member = any(member.node == self.card.node for member in self.delegate.roster)
        if order.phase == "end":
            self.alive, self.training, self.exit_status = False, None, order.outcome.exit_status
        elif self.training is not None:
            if self.fails or order.phase == "stop" or self.world.work_is_done:
                returncode = 3 if self.fails else -15 if order.phase == "stop" else 0
                status = ContainerStatus(
                    name="rank-0", returncode=returncode, ended_at=1.0, steps=1, signals_sent=[15]
                )
                progress = {3: "failed", -15: "stopped", 0: "done"}[returncode]
                self.training, self.fails = None, False
                self._say(statuses=[status], progress=progress)
        elif order.phase != "gather" and is_member:
            if self.card.round < order.round:
                self.training = order.round
                self.card = replace(self.card, round=order.round, progress="running")
        elif self.card.ready_for < order.round:
            self._say(ready_for=order.round, statuses=None)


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
            node.board.cut_until = world.now + length_s
        case "fail":
            node.fails = True
        case _:
            Node(world)
            return False
    return True


@pytest.mark.parametrize("seed", range(40))
def test_rounds(seed):
    world, faults = World(seed), 0
    for _ in range(world.random.randint(2, 6)):
        Node(world)
    while alive := [node for node in world.nodes if node.alive]:
        world.now += TICK_S
        assert world.now < FAULTS_UNTIL_S + 2 * CALM_S, "the job did not end"
        world.work_is_done = world.now > FAULTS_UNTIL_S + CALM_S
        if world.now == FAULTS_UNTIL_S:
            for _ in range(MEETING.max_nodes):  # so that there are enough, at any level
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
    orders = [messages.decode(text, Order) for text in world.orders]
    assert all(0 <= b.round - a.round <= 1 for a, b in pairwise(orders))
    assert max(order.tally.failures for order in orders) <= faults
    rosters = [order for order in orders if order.roster]
    assert all(MEETING.min_nodes <= len(order.roster) <= MEETING.max_nodes for order in rosters)
    for old, new in pairwise(rosters):
        if orders[new.number - 2].roster_in:  # the job did not begin again in between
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
        messages.decode(text, Card)


def test_any_report_can_be_sent():
    statuses = [ContainerStatus(name="rank-0", log_tail=["\udc80" + "x" * 499] * 20)] * 1024
    card = Card(member=Member("n", "host", 1, "host", 1), statuses=statuses)
    assert len(messages.decode(messages.encode(card), Card).statuses) == 1024
