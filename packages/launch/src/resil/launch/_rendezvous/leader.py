"""The round logic: the next order, from the nodes' cards and a clock. It touches no store."""

import signal
from collections.abc import Collection, Sequence
from typing import Any

from msgspec.structs import replace

from resil.core.text import format_duration
from resil.launch._agent.coordinator import Stop
from resil.launch._agent.supervision import CULPRIT_WAIT_S, LONGEST_KILL_S
from resil.launch._policy.diagnosis import diagnose
from resil.launch._policy.outcome import Outcome, conclude, given_up, stopped
from resil.launch._policy.recovery import Tally
from resil.launch._policy.verdict import StopRequest
from resil.launch._rendezvous import membership
from resil.launch._rendezvous.messages import Card, Member, Order
from resil.launch._spec.options import LaunchOptions

_GROWTH_WAIT_S = 2.0  # for nodes that were started together
_QUIET_S = 2.0
_REMIND_S = 60.0


class Chair:
    """`propose` changes nothing that matters: an order counts once it comes back in `adopt`."""

    def __init__(self, node: str, options: LaunchOptions) -> None:
        assert options.rendezvous
        self.node = node
        self._options = options
        self._meeting = options.rendezvous
        self._cards: dict[str, Card] = {}
        self._gone: set[str] = set()
        self._released: set[str] = set()
        self._order: Order
        self._roster: Sequence[Member] = ()
        self._stage: tuple[str, int] | None = None
        self._since: dict[str, float] = {}  # when each condition came true, in this phase
        self._now = self._said_at = 0.0
        self._said = ""
        self._alarms_looked_at = self._alarms_now = (0, 0)
        self._judged_look = 0

    def adopt(self, order: Order, roster: Sequence[Member], now: float) -> None:
        if self._stage != (order.phase, order.round):
            self._stage, self._since = (order.phase, order.round), {"phase": now}
            self._said, self._said_at = "", now
            self._alarms_looked_at, self._judged_look = (0, 0), 0
        elif order.look != self._order.look:
            self._alarms_looked_at = self._alarms_now
        self._released.update(order.released)
        if order.diagnosis:
            self._judged_look = order.look
        if order.say:
            self._said, self._said_at = order.say, now
        self._order, self._roster = order, roster

    def hear(self, card: Card) -> None:
        known = self._cards.get(card.node)
        if card.node not in self._gone and (known is None or known.serial <= card.serial):
            self._cards[card.node] = card

    def lose(self, nodes: Collection[str]) -> None:
        self._gone.update(nodes)

    def watched(self) -> set[str]:
        """The nodes that are thought to be alive."""
        return {*self._cards, *(member.node for member in self._roster)} - self._gone

    def propose(self, now: float) -> Order | None:
        self._now = now
        match self._order.phase:
            case "gather":
                return self._gather()
            case "run":
                return self._run() or self._release()
            case "stop":
                return self._stop() or self._release()
        return None

    def _next(self, **changes: Any) -> Order:
        order = self._order
        said_once = {"roster": (), "say": "", "diagnosis": None, "released": ()}
        return replace(order, number=order.number + 1, chair=self.node, **said_once | changes)

    def _lasted(self, condition: str, holds: object = True) -> float:
        """For how long it has held; -1 if it does not."""
        if not holds:
            self._since.pop(condition, None)
            return -1.0
        return self._now - self._since.setdefault(condition, self._now)

    def _alive(self) -> list[Card]:
        return [card for node, card in self._cards.items() if node not in self._gone]

    def _sizes(self) -> tuple[int, int]:
        if self._roster and self._options.elasticity < 1:
            return len(self._roster), len(self._roster)
        return self._meeting.min_nodes, self._meeting.max_nodes

    def _unheard(self) -> int:
        """Members that a new chair has yet to hear from."""
        return sum(m.node not in self._cards and m.node not in self._gone for m in self._roster)

    def _is_abandoned(self) -> bool | None:
        """No node that is here has ever run in this job: it died whole, and begins again.

        None while it is too soon to say: after an outage of the store, all come back renamed.
        """
        members = {member.node for member in self._roster}
        has_run = any(card.round >= 0 for card in self._alive())
        seems_s = self._lasted("abandoned", members and members <= self._gone and not has_run)
        return None if 0 <= seems_s < 2 * self._meeting.keep_alive_interval_s else seems_s > 0

    def _request_that_ends_the_job(self) -> Card | None:
        members = {member.node for member in self._roster}
        asking = [c for c in self._alive() if c.request and (c.node in members or c.hosts_store)]
        if not asking:
            return None
        left = sum(card.stays for card in self._alive()) + self._unheard()
        if left < self._sizes()[0] or self._options.elasticity < 0:
            return asking[0]
        return next((card for card in asking if card.hosts_store), None)

    def _end(self, outcome: Outcome, say: str = "") -> Order:
        present = tuple(sorted(self.watched()))
        return self._next(phase="end", stop=None, outcome=outcome, present=present, say=say)

    def _release(self) -> Order | None:
        busy = {m.node for m in self._roster} if self._order.phase != "gather" else set()
        leaving = [
            card
            for card in self._alive()
            if not (card.stays or card.node in busy or card.node in self._released)
            and not (card.request and card.hosts_store)
        ]
        if not leaving:
            return None
        say = "; ".join(f"{c.member.name} leaves the job: {_why_leaving(c)}" for c in leaving[:8])
        return self._next(released=tuple(card.node for card in leaving), say=say)

    def _gather(self) -> Order | None:
        order, meeting = self._order, self._meeting
        if (card := self._request_that_ends_the_job()) and card.request:
            return self._end(stopped(card.request.exit_status), _request_reason(card))
        for card in self._alive():
            if card.withdrawn and not self._roster:
                return self._end(card.withdrawn)
        if (abandoned := self._is_abandoned()) is not False:
            return self._next(roster_in=0, tally=Tally(), outcome=None) if abandoned else None
        if release := self._release():
            return release
        here = [card for card in self._alive() if card.stays]
        ready = [card for card in here if card.ready_for >= order.round]
        least, most = self._sizes()
        waited_s = self._lasted("phase") - (order.outcome.delay_s if order.outcome else 0)
        timed_out = waited_s >= meeting.join_timeout_s
        quorum_s = self._lasted("quorum", len(ready) >= least)
        if self._roster:
            members = {member.node for member in self._roster}
            expected = [
                card
                for card in here
                if card.ready_for < order.round
                and (card.node in members or (card.ready_for >= 0 and len(ready) < most))
            ]
            complete = not expected and not self._unheard()
        else:
            complete = len(ready) >= most or quorum_s >= meeting.last_call_timeout_s
        if quorum_s >= 0 and (complete or timed_out):
            return self._start(membership.seat(ready, self._roster, most))
        left = [card for card in self._cards.values() if not card.stays]
        is_short = (self._roster or left) and len(here) + self._unheard() < least
        short_s = self._lasted("short", is_short)
        timed_out = timed_out and not (is_short and self._roster)
        gives_up = timed_out or short_s >= meeting.rejoin_limit_s
        if not gives_up and self._now - self._said_at < _QUIET_S:
            return None
        roll = membership.roll_call(ready, here, self._roster, least if self._roster else most)
        if gives_up:
            roll += "".join(f"; {card.member.name} left: {_why_leaving(card)}" for card in left[:3])
            limit = "join_timeout" if timed_out else "rejoin_timeout"
            waited = format_duration(waited_s if timed_out else short_s)
            return self._end(given_up(f"waited {waited} ({limit}) for the job's nodes: {roll}"))
        if (say := f"waiting: {roll}") != self._said or self._now - self._said_at >= _REMIND_S:
            return self._next(say=say)
        return None

    def _start(self, roster: tuple[Member, ...]) -> Order:
        order = self._next(phase="run", outcome=None, look=0, ending=False)
        if roster == self._roster:
            return order
        names = membership.some_of([member.name for member in roster])
        say = f"round {order.round} runs on {len(roster)} node{'s' * (len(roster) > 1)}: {names}"
        wishes = [self._cards[member.node].rank for member in roster]
        if not self._roster and any(wish not in (None, rank) for rank, wish in enumerate(wishes)):
            say += "; not every node could have its --node-rank"
        return replace(order, roster=roster, roster_in=order.number, say=say)

    def _in_round(self) -> list[Card]:
        cards = (self._cards.get(member.node) for member in self._roster)
        return [card for card in cards if card and card.round == self._order.round]

    def _awaited(self) -> set[str]:
        """The members that have not said how the round ended for them."""
        ended = {card.node for card in self._in_round() if card.statuses is not None}
        return {member.node for member in self._roster} - ended

    def _halt(self, stop: Stop, **changes: Any) -> Order:
        return self._next(phase="stop", stop=stop, **changes)

    def _run(self) -> Order | None:
        awaited, cards = self._awaited(), self._in_round()
        if not awaited:
            return self._conclude()
        if lost := awaited & self._gone:
            reason = f"{membership.describe_members(self._roster, lost)} fell silent"
            return self._halt(Stop(reason=reason, failed=True), say=reason)
        progress = {card.progress for card in cards}
        if "failed" in progress:
            return self._halt(Stop(reason="a rank has failed", failed=True))
        members = {member.node for member in self._roster}
        for card in self._alive():
            if card.request and (card.node in members or card.hosts_store):
                ends_job = self._request_that_ends_the_job()
                signum = card.request.signum if ends_job else signal.SIGTERM
                return self._ask_to_stop(signum, _request_reason(card), regrouping=False)
        if order := self._look(cards):
            return order
        if len(cards) == len(self._roster) and "running" not in progress:
            if progress <= {"done", "stopped"}:
                return self._halt(Stop(reason="only services are left"))
            if "victim" in progress and self._judged_look == self._order.look:
                return self._halt(Stop(reason="every node has lost a peer", failed=True))
        if self._lasted("victim", "victim" in progress) >= CULPRIT_WAIT_S:
            return self._halt(Stop(reason="a rank has lost a peer", failed=True))
        if self._lasted("stopped", "stopped" in progress) >= self._options.grace_s:
            return self._ask_to_stop(signal.SIGTERM, "another node has stopped", regrouping=False)
        if progress & {"done", "stopped"}:
            return None if self._order.ending else self._next(ending=True)
        return self._grow(members) if progress <= {"running"} else None

    def _ask_to_stop(self, signum: int, reason: str, *, regrouping: bool) -> Order:
        request = StopRequest(signum, reason, at=0.0)
        say = f"{reason}: stopping the workers within {format_duration(self._options.grace_s)}"
        return self._halt(Stop(reason=reason, request=request, regrouping=regrouping), say=say)

    def _grow(self, members: set[str]) -> Order | None:
        room = self._sizes()[1] - len(members)
        new = [c for c in self._alive() if c.stays and c.ready_for >= 0 and c.node not in members]
        waited_s = self._lasted("newcomer", room and new)
        patience_s = min(_GROWTH_WAIT_S, self._meeting.last_call_timeout_s)
        if waited_s < 0 or (len(new) < room and waited_s < patience_s):
            return None
        names = membership.some_of([card.member.name for card in new[:room]])
        return self._ask_to_stop(signal.SIGTERM, f"{names} can join", regrouping=True)

    def _look(self, cards: Sequence[Card]) -> Order | None:
        """One node's silence proves nothing, so each alarm makes all of them look."""
        look = self._order.look
        if look != self._judged_look:
            sights = [card.sight for card in cards if card.look == look and card.sight]
            answered = {card.node for card in cards if card.look == look} | self._gone
            if any(member.node not in answered for member in self._roster):
                return None
            if diagnosis := diagnose(sights):
                if not diagnosis.concern.fatal:
                    return self._next(diagnosis=diagnosis)
                return self._halt(Stop(reason="a rank has hung", failed=True), diagnosis=diagnosis)
            self._judged_look = look
        # A node that ends may be the one that was busy at the last look.
        self._alarms_now = sum(c.alarms for c in cards), sum(c.progress != "running" for c in cards)
        if self._alarms_now[0] and self._alarms_now != self._alarms_looked_at:
            return self._next(look=look + 1)
        return None

    def _stop(self) -> Order | None:
        overdue = self._lasted("phase") > self._options.grace_s + LONGEST_KILL_S
        return self._conclude() if overdue or self._awaited() <= self._gone else None

    def _conclude(self) -> Order | None:
        order, cards, lost = self._order, self._in_round(), self._awaited()
        between = {"phase": "gather", "round": order.round + 1, "stop": None}
        if (abandoned := self._is_abandoned()) is not False:
            return self._next(**between, roster_in=0, tally=Tally()) if abandoned else None
        asking = [card for card in cards if card.request]
        ends_job = self._request_that_ends_the_job()
        request = (ends_job or asking[0]).request if ends_job or asking else None
        stop = order.stop or Stop(reason="")
        lost -= {card.node for card in asking}  # its notice has explained that
        outcome = conclude(
            [status for card in cards for status in card.statuses or ()],
            request or stop.request,
            order.tally,
            self._options,
            lost=self._describe_loss(lost) if lost else None,
            regrouping=not ends_job and (bool(asking) or stop.regrouping),
        )
        if not outcome.again:
            return self._end(outcome)
        return self._next(**between, outcome=outcome, tally=outcome.tally)

    def _describe_loss(self, lost: set[str]) -> str:
        who = membership.describe_members(self._roster, lost)
        if lost <= self._gone:
            return f"lost {who}: it crashed, froze or was cut off from the store"
        waited = format_duration(self._options.grace_s + LONGEST_KILL_S)
        return f"lost {who}: waited {waited} for it to stop its workers"


def _request_reason(card: Card) -> str:
    assert card.request
    return f"{card.member.name}: {card.request.reason}"


def _why_leaving(card: Card) -> str:
    if card.withdrawn and card.withdrawn.failure:
        return card.withdrawn.failure.headline
    return card.request.reason if card.request else card.unfit or "it was stopped"
