"""One node's side of the protocol. It has no threads and never sleeps, so it can be simulated."""

import logging
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from resil.launch._rendezvous import messages
from resil.launch._rendezvous.leader import Leader
from resil.launch._rendezvous.messages import (
    Decision,
    InvalidMessageError,
    JobSpec,
    Member,
    NodeReport,
)
from resil.launch._rendezvous.store import Store, StoreError
from resil.launch._spec.options import LaunchOptions

_log = logging.getLogger("resil.launch")

Roster = tuple[Member, ...]


class Participant:
    """Any call may raise StoreError, and the next `tick` then catches up.

    The node may run workers until `lease_until`. The others take it for lost only later. A lease
    that has run out cannot be renewed, so the node must then come back under a new name.
    """

    def __init__(
        self,
        store: Store,
        options: LaunchOptions,
        report: NodeReport,
        clock: Callable[[], float],
        on_decision: Callable[[Decision, Roster], None],
    ) -> None:
        assert options.rendezvous
        self._store = store
        self._options = options
        self._lease_s = options.rendezvous.lease_s
        self._clock = clock
        self._on_decision = on_decision
        self._report = report
        self._posted: tuple[str, NodeReport] | None = None
        self._roster_in = 0
        self._former_name: str | None = None
        self.decision: Decision
        self.roster: Roster = ()
        self.leader: Leader | None = None
        self.lease_until: float | None = None  # It is None until this name's first beat.
        self.contact_at = clock()

    @property
    def node(self) -> str:
        return self._report.node

    def enter(self, spec: JobSpec, may_begin: bool = True) -> None:
        """Join the job that the store holds, or begin one. Raises UsageError if we do not match."""
        self.lease_until = None
        self._beat()
        while not hasattr(self, "decision"):
            first = Decision(number=self._store.newest() + 1, leader=self.node, spec=spec)
            if first.number == 1:
                if not may_begin:
                    raise StoreError("its host has not begun this job")
                self._publish(first)
                continue
            text = self._read(first.number - 1)
            try:
                decision = messages.decode(text, Decision)
            except InvalidMessageError:
                messages.check_shape(text, spec.shape)  # Another release may have written it.
                raise
            if decision.phase == "end":
                self._publish(first)
            elif decision.spec.shape != spec.shape and self._is_abandoned(decision):
                # A spare may still be following, so the attempts count on.
                self._publish(replace(first, attempt=decision.attempt + 1))
            else:
                messages.check_shape(text, spec.shape)
                self._adopt(decision)
        self._post()

    def send(self, report: NodeReport) -> None:
        earlier, self._report = self._report, report
        if report.node != earlier.node:
            self._former_name, self.lease_until, self.leader = earlier.node, None, None
            self.tick()
        elif not self._lapsed():
            self._post()

    def follow(self, text: str) -> None:
        decision = messages.decode(text, Decision)
        if decision.number > self.decision.number and self.decision.phase != "end":
            if decision.spec != self.decision.spec:
                messages.check_shape(text, self.decision.spec.shape)
            self._adopt(decision)
            self._post()

    def on_inbox(self, inbox: str, texts: Iterable[str]) -> None:
        if self.leader and self.leader.node == inbox:
            for text in texts:
                try:
                    self.leader.on_report(messages.decode(text, NodeReport))
                except InvalidMessageError as error:
                    _log.warning("ignored: %s", error)

    def lead(self) -> None:
        while (
            self.leader and not self._lapsed() and (decision := self.leader.propose(self._clock()))
        ):
            if not self._publish(decision):
                return  # Another node has taken the lead, and we will read its decision.

    def tick(self) -> None:
        """Call this once in each heartbeat's interval."""
        if self._former_name:
            self._store.leave(self._former_name)
            self._former_name = None
        if self._lapsed():
            return
        self._beat()
        self._post()
        if self.leader:
            self.leader.lose(self._store.silent(list(self.leader.watched())))
        elif self.decision.phase != "end" and self._store.silent([self.decision.leader]):
            changes = {"roster": (), "message": "", "diagnosis": None}
            number = self.decision.number + 1
            self._publish(
                replace(self.decision, number=number, leader=self._report.node, **changes)
            )
            self._post()

    def ping(self) -> None:
        self._store.newest()

    def leave(self) -> None:
        self._store.leave(self._report.node)

    def still_here(self) -> set[str]:
        """Return the other nodes that have yet to read how the job ended."""
        others = set(self.decision.present) - {self._report.node}
        return others - set(self._store.silent(list(others)))

    def _lapsed(self) -> bool:
        return self.lease_until is not None and self._clock() >= self.lease_until

    def _beat(self) -> None:
        sent_at = self._clock()
        self._store.beat(self._report.node)
        self.contact_at = self._clock()
        if not self._lapsed():
            self.lease_until = sent_at + self._lease_s

    def _post(self) -> None:
        state = self.decision.leader, self._report
        if state != self._posted and self.decision.phase != "end" and self.lease_until is not None:
            self._store.post(self.decision.leader, self._report.node, messages.encode(self._report))
            self._posted = state

    def _publish(self, decision: Decision) -> bool:
        if published := self._store.publish(decision.number, messages.encode(decision)):
            self._adopt(decision)
        return published

    def _read(self, number: int) -> str:
        if (text := self._store.read(number)) is None:
            raise StoreError(f"decision {number} is missing from the store")
        return text

    def _roster_of(self, decision: Decision) -> Roster:
        if decision.roster_in == self._roster_in:
            return self.roster
        if decision.roster_in in (0, decision.number):
            return decision.roster
        return messages.decode(self._read(decision.roster_in), Decision).roster

    def _is_abandoned(self, decision: Decision) -> bool:
        nodes = {decision.leader, *(member.node for member in self._roster_of(decision))}
        return len(self._store.silent(list(nodes))) == len(nodes)

    def _adopt(self, decision: Decision) -> None:
        self.roster, self._roster_in = self._roster_of(decision), decision.roster_in
        self.decision = decision
        if decision.leader != self._report.node:
            self.leader = None
        else:
            self.leader = self.leader or Leader(decision.leader, self._options)
            self.leader.on_report(self._report)
            self.leader.adopt(decision, self.roster, self._clock())
        self._on_decision(decision, self.roster)
