"""The master of a job on several nodes: the launcher's own thread, following the orders."""

import logging
import os
import re
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace as changed
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from resil.core import UsageError
from resil.core.text import format_duration
from resil.launch._agent.agent import Node
from resil.launch._agent.coordinator import Company, Progress, Stop
from resil.launch._output.run_folder import RunFolder
from resil.launch._policy.outcome import JobOver, Outcome, given_up, stopped
from resil.launch._policy.verdict import StopRequest, judge, own_failures
from resil.launch._process.worker_store import Listener
from resil.launch._rendezvous import addresses, messages
from resil.launch._rendezvous.c10d import C10dStore
from resil.launch._rendezvous.local import Master
from resil.launch._rendezvous.messages import Card, Charter, Member, Order
from resil.launch._rendezvous.participant import Roster
from resil.launch._rendezvous.session import Session
from resil.launch._spec.job import Job, PodInfo
from resil.launch._spec.options import LaunchOptions
from resil.launch._spec.status import ContainerStatus

if TYPE_CHECKING:
    from resil.launch._rendezvous.etcd import EtcdStore

_log = logging.getLogger("resil.launch")

_POLL_S = 0.1
_FIRST_REMARK_S, _REMIND_S = 10.0, 60.0
_GOODBYE_S = 2.0
_KEEPERS_DELAY_S = 0.5  # it is the backstop for a launcher that has frozen


class Rendezvous(Master, Company):
    exists = True

    def __init__(self, options: LaunchOptions) -> None:
        Company.__init__(self, options)
        assert options.rendezvous
        self._meeting = options.rendezvous
        self._store: C10dStore | EtcdStore | None = None
        self._session: Session
        self._attached, self._attachment = False, threading.Lock()
        self._orders: deque[tuple[Order, Roster]] = deque()
        self._stirred = threading.Event()
        self._order: Order
        self._roster: Roster = ()
        self._pods: tuple[PodInfo, ...] = ()
        self._ranks: dict[str, int] = {}
        self._outcome: tuple[int, Outcome] | None = None  # the latest, and of which round
        self._check: Callable[[], str | None] = lambda: None
        self._began: float | None = None  # while we are in a round
        self._cut_off = self._released = False
        self._address = self._meeting.local_addr or self._meeting.endpoints[0].host

    def listen(self) -> Listener:
        host = self._meeting.local_addr or self._meeting.endpoints[0].host
        return Listener(addresses.numeric(host) if addresses.is_loopback(host) else "", 0)

    def address(self) -> str:
        return addresses.numeric(self._address)

    def connect(self, folder: RunFolder, notices: Sequence[int]) -> None:
        meeting = self._meeting
        self._store = store = _open_store(self._options)
        self._card = Card(
            member=Member(_new_name(), socket.gethostname(), 1, "unknown", 1),
            hosts_store=store.is_hosted_here,
            rank=meeting.node_rank,
        )
        self._session = session = Session(store.board, self._options, self._post, self._stir)
        shape = messages.shape_of(self._options)
        run_name = meeting.run_name or folder.name
        session.start(self._card, Charter(shape, folder.run_id, run_name, os.urandom(4).hex()))
        began = time.monotonic()
        remark_at = began + _FIRST_REMARK_S
        while not self._orders:
            self._stirred.wait(_POLL_S)
            self._stirred.clear()
            now = time.monotonic()
            if isinstance(session.error, UsageError):
                raise session.error
            if notices:
                raise JobOver(stopped(StopRequest(notices[0], "", 0).exit_status))
            if session.error:
                raise JobOver(given_up(f"cannot use {self._where}: {session.error}"))
            if now - began > meeting.join_timeout_s and not self._orders:
                waited = f"waited {format_duration(meeting.join_timeout_s)} (join_timeout)"
                raise JobOver(given_up(f"{waited} for {self._where}: {session.trouble}"))
            if now > remark_at:
                remark_at = now + _REMIND_S
                _log.info("waiting for %s: %s", self._where, session.trouble)
        self._order, charter = self._orders[0][0], self._orders[0][0].charter
        self.meeting = charter.meeting
        folder.adopt(charter.run_id, charter.run_name)
        if not meeting.local_addr and not store.is_hosted_here:
            self._address = addresses.facing(meeting.endpoints[0])

    def attach(self, node: Node, warm_up: Callable[[], None]) -> None:
        self._node, self._warm_up, self._attached = node, warm_up, True
        node.signals.on_request = self._on_request
        self._stir()
        self._patrol()

    def detach(self) -> None:
        with self._attachment:
            self._attached = False

    def check_health_with(self, check: Callable[[], str | None]) -> None:
        self._check = check  # a spare must wait for the next round to know when

    def join(self, job_id: str, pod: PodInfo) -> Job:
        if not self._attached:
            pods = (pod,) * self._meeting.max_nodes
            rank = self._meeting.node_rank or 0
            return Job(id=job_id, attempt=0, pods=pods, pod_rank=rank, provisional=True)
        is_spare = False
        while True:
            order, card = self._order, self._card
            self._raise_if_over()
            if order.phase != "gather" and card.node in self._ranks and card.round < order.round:
                return self._begin_round(job_id)
            if card.stays and card.ready_for < order.round:
                if trouble := self._check():
                    _log.error("%s", trouble)
                member = Member.of(self._card.node, pod)
                self._say(member=member, ready_for=order.round, unfit=trouble, statuses=None)
            elif card.stays and order.phase != "gather" and not is_spare:
                is_spare = True
                if len(self._roster) >= self._meeting.max_nodes or self._options.elasticity < 1:
                    _log.info("the job has all of its nodes; waiting as a spare")
                    self._warm_up()
            else:
                self._wait_for_news(order, card.node)

    @property
    def has_ended(self) -> bool:
        return self._ending() is not None

    def tell(self, progress: Progress) -> None:
        if self._began is not None and self._card.progress not in (progress, "failed"):
            self._say(progress=progress)

    def sound_alarm(self) -> None:
        self._say(alarms=self._card.alarms + 1)

    def share(self, job: Job, ours: Sequence[ContainerStatus]) -> list[ContainerStatus]:
        """Of the other nodes' containers it returns only the root cause: there can be thousands."""
        began, self._began, self.stop, self.ending = self._began or 0.0, None, None, False
        self._node.keeper.guard(False)
        if self._cut_off:
            self._come_back()
        else:
            shared = messages.for_sharing(ours, self._card.member.name, began)
            self._say(statuses=shared, progress=self._progress_of(ours))

        def concluded() -> bool:
            return self._outcome is not None and self._outcome[0] >= job.attempt

        while not concluded():
            if self._order.round > job.attempt:  # we were away when it was said
                self._outcome = job.attempt, Outcome(exit_status=1, again=True)
            else:
                self._raise_if_over()
                self._wait(lambda: concluded() or self._order.round > job.attempt)
        failure = self.conclude(ours).failure
        cause = failure and failure.cause
        return [*ours, *([cause] if cause and all(cause.name != s.name for s in ours) else [])]

    def conclude(self, statuses: Sequence[ContainerStatus]) -> Outcome:
        assert self._outcome
        return self._outcome[1]

    def withdraw(self, outcome: Outcome) -> None:
        if outcome.failure:
            self._say(withdrawn=outcome)
        self._wait(lambda: False)

    def close(self) -> None:
        if self._store is None:
            return
        hosts, session = self._store.is_hosted_here, self._session
        session.close(
            linger=hosts, timeout_s=self._meeting.close_timeout_s if hosts else _GOODBYE_S
        )
        if session.stragglers:
            _log.warning(
                "waited %s (close_timeout) for %d nodes to hear that the job is over",
                format_duration(self._meeting.close_timeout_s),
                session.stragglers,
            )
        self._store.close()

    @property
    def _where(self) -> str:
        endpoints = ", ".join(map(str, self._meeting.endpoints))
        return f"the {self._meeting.backend} store at {endpoints}"

    def _post(self, order: Order, roster: Roster) -> None:
        self._orders.append((order, roster))
        self._stir()

    def _stir(self) -> None:
        """Called in the session's thread."""
        self._stirred.set()
        with self._attachment:
            if self._attached:
                self._node.keeper.extend_lease(self._session.lease[1] + _KEEPERS_DELAY_S)
                self._node.loop.call_from_thread(self._catch_up)

    def _catch_up(self) -> None:
        while self._orders:
            self._obey(*self._orders.popleft())
        self._check_lease()

    def _patrol(self) -> None:
        self._check_lease()
        until = self._session.lease[1] - time.monotonic()
        self._node.loop.after(until if until > 0 else _POLL_S, self._patrol)

    def _say(self, **changes: Any) -> None:
        self._card = replace(self._card, serial=self._card.serial + 1, **changes)
        self._session.say(self._card)

    def _on_request(self, request: StopRequest) -> None:
        self._say(request=changed(request, at=request.at - (self._began or request.at)))

    def _obey(self, order: Order, roster: Roster) -> None:
        earlier, self._order = self._order, order
        if roster is not self._roster:
            self._roster, self._pods = roster, tuple(member.pod() for member in roster)
            self._ranks = {member.node: rank for rank, member in enumerate(roster)}
        if order.say:
            _log.info("%s", order.say)
        if order.outcome:
            self._outcome = order.round - (order.phase == "gather"), order.outcome
        self._released |= self._card.node in order.released
        if self._began is None and self._card.round != order.round:
            return
        if order.round > self._card.round or (self._began and order.phase == "end"):
            self._fence("the job has gone on without this node")
            return
        if order.diagnosis:
            self._node.hangs.act_on(order.diagnosis)
        if self._began is not None:
            self.stop, self.ending = self.stop or order.stop, order.ending
        if order.phase == "run" and order.look != earlier.look:
            self._say(look=order.look, sight=self._node.hangs.look())

    def _begin_round(self, job_id: str) -> Job:
        order, rank = self._order, self._ranks[self._card.node]
        self._began, self.stop = time.monotonic(), order.stop
        # Not sent: the chair has nothing to learn from it, and would hear it from every node.
        self._card = replace(
            self._card,
            round=order.round,
            rank=rank,
            progress="running",
            alarms=0,
            look=0,
            sight=None,
        )
        self._node.keeper.guard(True)
        if order.look:
            self._say(look=order.look, sight=self._node.hangs.look())
        return Job(id=job_id, attempt=order.round, pods=self._pods, pod_rank=rank)

    def _progress_of(self, statuses: Sequence[ContainerStatus]) -> Progress:
        verdict = judge(statuses, self._node.signals.request)
        if verdict.outcome == "failed":
            return "failed" if own_failures(statuses) else "victim"
        return "done" if verdict.outcome == "finished" else "stopped"

    def _check_lease(self) -> None:
        name, until = self._session.lease
        lapsed = name == self._card.node and time.monotonic() >= until
        if self._order.phase == "end":
            return
        if self._session.error:
            self._fence("the store is gone")
        elif lapsed and self._began is None:
            self._come_back()
        elif lapsed:
            self._fence(f"no answer from the store for {format_duration(self._meeting.lease_s)}")

    def _fence(self, reason: str) -> None:
        """The others may be about to train without us, so no rank here may even save."""
        if self._began is not None and not self._cut_off:
            self._cut_off, self.stop = True, Stop(reason=reason, failed=True)
            for slot in self._node.active:
                if slot.status.running:
                    slot.send_signal(signal.SIGKILL, whole_group=True)
            _log.warning("%s: killing this node's workers", reason)

    def _come_back(self) -> None:
        """Under a new name, since the old one may have been given up for lost."""
        self._cut_off = False
        member = replace(self._card.member, node=_new_name())
        self._say(member=member, ready_for=-1, statuses=None, sight=None)

    def _wait(self, condition: Callable[[], object]) -> None:
        """The chair's limits and the store's bound it."""
        self._node.loop.wait_for(lambda: condition() or self._ending(), None)

    def _wait_for_news(self, order: Order, name: str) -> None:
        self._wait(lambda: self._order is not order or self._card.node != name)

    def _raise_if_over(self) -> None:
        if outcome := self._ending():
            raise JobOver(outcome)

    def _ending(self) -> Outcome | None:
        """Why this node's part in the job is over, if it is."""
        session, card, request = self._session, self._card, self._node.signals.request
        if self._order.phase == "end":
            return self._order.outcome or stopped(0)
        silent_s = time.monotonic() - (session.contact_at or 0)
        unreachable = session.error or silent_s > self._meeting.lease_s
        may_leave = self._released and not card.hosts_store  # whose store the others still need
        if request and (may_leave or unreachable or self._node.signals.hurry):
            return stopped(request.exit_status)
        if may_leave:
            return card.withdrawn or given_up("this node has left the job, as it is unfit")
        advice = "; with --rdzv-backend etcd a job outlives any of its nodes"
        advice = advice if self._meeting.backend == "c10d" else ""
        if session.error and not self._orders:
            return given_up(f"lost {self._where}: {session.error}{advice}")
        if silent_s > self._meeting.read_timeout_s:
            waited = f"waited {format_duration(self._meeting.read_timeout_s)} (read_timeout)"
            return given_up(f"lost {self._where}: {waited}, and {session.trouble}{advice}")
        return None


def _new_name() -> str:
    return f"{re.sub(r'[^A-Za-z0-9]', '_', socket.gethostname())[:40]}.{os.urandom(4).hex()}"


def _open_store(options: LaunchOptions) -> "C10dStore | EtcdStore":
    assert options.rendezvous
    job_id = options.run_id or "none"
    if options.rendezvous.backend == "c10d":
        return C10dStore(options.rendezvous, job_id)
    try:
        from resil.launch._rendezvous.etcd import EtcdStore
    except ImportError:
        raise UsageError("--rdzv-backend etcd needs an extra: pip install 'resil[etcd]'") from None
    return EtcdStore(options.rendezvous, job_id)
