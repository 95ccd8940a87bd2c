"""The coordinator of a job on several nodes. It follows the leader's decisions in the main loop."""

import logging
import os
import re
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace as changed
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from resil.core import UsageError
from resil.core.stragglers import Pace
from resil.core.text import format_duration
from resil.launch._output.run_folder import RunFolder
from resil.launch._policy.outcome import (
    JobOver,
    NodeState,
    Outcome,
    Stop,
    failure_of,
    given_up,
    stopped,
)
from resil.launch._policy.verdict import StopRequest, judge, own_failures
from resil.launch._process.loop import Loop
from resil.launch._process.worker_store import Listener
from resil.launch._rendezvous import membership, messages
from resil.launch._rendezvous.c10d import C10dBackend
from resil.launch._rendezvous.master import Master
from resil.launch._rendezvous.messages import Decision, JobSpec, Member, NodeReport
from resil.launch._rendezvous.node import LocalNode, StopRequests
from resil.launch._rendezvous.participant import Roster
from resil.launch._rendezvous.session import StoreSession
from resil.launch._spec import addresses
from resil.launch._spec.job import Job, PodInfo
from resil.launch._spec.options import LaunchOptions
from resil.launch._spec.status import ContainerStatus

if TYPE_CHECKING:
    from resil.launch._rendezvous.etcd import EtcdBackend

_log = logging.getLogger("resil.launch")

_POLL_S = 0.1
_FIRST_REMARK_S, _REMIND_S = 10.0, 60.0
_GOODBYE_S = 2.0
_REAPERS_DELAY_S = 0.5  # The reaper kills later than we do, and so only if we have frozen.


class DistributedCoordinator(Master):
    def __init__(self, options: LaunchOptions) -> None:
        assert options.rendezvous
        self._options, self._rendezvous = options, options.rendezvous
        self.master: Master = self
        self.host, self.ending = socket.gethostname(), False
        own = self._rendezvous.local_addr or self._rendezvous.endpoints[0].host
        self.address = addresses.numeric(own)
        self.meeting: str | None = None
        self.stop: Stop | None = None
        # The session's thread must not touch the loop or the reaper once they are closed.
        self._connected = self._attached = False
        self._lock = threading.Lock()
        self._decisions: deque[tuple[Decision, Roster]] = deque()
        self._decision: Decision
        self._roster: Roster = ()
        self._pods: tuple[PodInfo, ...] = ()
        self._ranks: dict[str, int] = {}
        self._outcome: tuple[int, Outcome] | None = None  # It has its attempt's number.
        self._began: float | None = None  # It is set while this node is in an attempt.
        self._cut_off = self._released = False

    @property
    def speaks_for_job(self) -> bool:
        """The leader does. With the store lost there is none, and its deputy does."""
        if self._released and self._decision.phase != "end":
            return False
        if self.meeting and (self._decision.phase == "end" or not self._has_lost_the_store()):
            return self._decision.leader == self._report.node
        if not self._roster:  # The first node hosts the store, and may be what is missing.
            return self._rendezvous.node_rank in (None, 1)
        return self._report.attempt >= 0 and self._report.rank == self._decision.deputy

    def _has_lost_the_store(self) -> bool:
        silent_s = time.monotonic() - (self._session.contact_at or 0)
        return bool(self._session.error) or silent_s > self._rendezvous.read_timeout_s

    def listen(self) -> Listener:
        return Listener(self.address if addresses.is_loopback(self.address) else "", 0)

    def connect(
        self, folder: RunFolder, loop: Loop, notices: StopRequests, undo: ExitStack
    ) -> None:
        self._loop, self._notices, self._connected = loop, notices, True
        rendezvous = self._rendezvous
        backend = _open_backend(self._options)
        undo.callback(backend.close)
        member = Member(_new_name(), self.host, 1, "unknown", 1)
        hosts = backend.is_hosted_here
        self._report = NodeReport(member=member, hosts_store=hosts, rank=rendezvous.node_rank)
        self._session = StoreSession(backend.connect, self._options, self._queue, self._wake)
        shape = messages.shape_of(self._options)
        run_name = rendezvous.run_name or folder.name
        self._session.start(
            self._report, JobSpec(shape, folder.run_id, run_name, os.urandom(4).hex())
        )
        undo.callback(self._leave)
        self._decision = self._await_first_decision()
        self.meeting = self._decision.spec.meeting
        folder.adopt(self._decision.spec.run_id, self._decision.spec.run_name)
        if not rendezvous.local_addr and not backend.is_hosted_here:
            self.address = addresses.facing(rendezvous.endpoints[0])

    def attach(self, node: LocalNode, undo: ExitStack) -> None:
        self._node, self._attached = node, True
        self._report = replace(self._report, run=node.run)  # It goes out once the node is ready.
        undo.callback(self._detach)
        self._wake()
        self._patrol()

    def prepare_attempt(self) -> None:
        """`join` runs the health check, because a spare must repeat it for each attempt."""

    def join(self, job_id: str, pod: PodInfo) -> Job:
        if not self._attached:
            pods = (pod,) * self._rendezvous.max_nodes
            rank = self._rendezvous.node_rank or 0
            return Job(id=job_id, attempt=0, pods=pods, pod_rank=rank, provisional=True)
        is_spare = False
        while True:
            decision, report = self._decision, self._report
            self._raise_if_over()
            if (
                decision.phase != "gather"
                and report.node in self._ranks
                and report.attempt < decision.attempt
            ):
                return self._begin_attempt(job_id)
            if report.stays and report.ready_for < decision.attempt:
                unfit = self._node.check_health()
                if trouble := unfit.failure.headline if unfit and unfit.failure else None:
                    _log.error("%s", trouble)
                member = Member.of(self._report.node, pod)
                self._send(member=member, ready_for=decision.attempt, unfit=trouble, statuses=None)
            elif report.stays and decision.phase != "gather" and not is_spare:
                is_spare = True
                if len(self._roster) >= self._rendezvous.max_nodes or self._options.elasticity < 1:
                    _log.info("the job has all of its nodes; waiting as a spare")
                    self._node.warm_up()
            else:
                self._wait_for_news(decision, report.node)

    def has_ended(self) -> bool:
        return self._ending() is not None

    def report(self, state: NodeState) -> None:
        if self._began is not None and self._report.progress not in (state, "failed"):
            self._send(progress=state)

    def report_notice(self, request: StopRequest) -> None:
        self._send(request=changed(request, at=request.at - (self._began or request.at)))

    def report_paces(self, paces: dict[str, Pace]) -> None:
        self._send(paces=paces)

    def raise_alarm(self) -> None:
        if self.stop or self._began is None:  # The leader inspects only a running attempt.
            self._node.hangs.diagnose_alone()
        else:
            self._send(alarms=self._report.alarms + 1)

    def share(self, job: Job, ours: Sequence[ContainerStatus]) -> list[ContainerStatus]:
        """Of other nodes' containers, which can be thousands, return only the root cause."""
        began = self._began or 0.0
        self._began = None
        self.stop = None
        self.ending = False
        self._node.workers.reaper.guard(False)
        if self._cut_off:
            self._come_back()
        else:
            shared = messages.for_sharing(ours, self._report.member.name, began)
            self._send(statuses=shared, progress=self._progress_of(ours))

        def concluded() -> bool:
            return self._outcome is not None and self._outcome[0] >= job.attempt

        while not concluded():
            if self._decision.attempt > job.attempt:  # We were cut off when it was concluded.
                self._outcome = job.attempt, Outcome(exit_status=1, again=True)
            else:
                if ending := self._ending():
                    is_concluded = self._decision.phase == "end"
                    raise JobOver(ending if is_concluded else self._with_own_cause(ending, ours))
                self._wait(lambda: concluded() or self._decision.attempt > job.attempt)
        failure = self.conclude(ours).failure
        cause = failure and failure.cause
        return [*ours, *([cause] if cause and all(cause.name != s.name for s in ours) else [])]

    def conclude(self, statuses: Sequence[ContainerStatus]) -> Outcome:
        assert self._outcome
        return self._outcome[1]

    def withdraw(self, outcome: Outcome) -> None:
        if outcome.failure:
            self._send(withdrawn=outcome)
        self._wait(lambda: False)

    def _with_own_cause(self, ending: Outcome, ours: Sequence[ContainerStatus]) -> Outcome:
        """With the store gone no leader will name the cause, but this node may have seen it."""
        if not (ending.failure and own_failures(ours)):
            return ending
        verdict = judge([changed(status, host=self.host) for status in ours], None)
        remark = f"not restarting: {ending.failure.summary}"
        return Outcome(exit_status=verdict.exit_status, failure=failure_of(verdict), remark=remark)

    def _await_first_decision(self) -> Decision:
        session, notices, limit_s = self._session, self._notices, self._rendezvous.join_timeout_s
        deadline, pause_s = time.monotonic() + limit_s, _FIRST_REMARK_S
        while not self._loop.wait_for(
            lambda: self._decisions or session.error or notices.request,
            min(pause_s, deadline - time.monotonic()),
        ):
            if time.monotonic() >= deadline:
                waited = f"waited {format_duration(limit_s)} (join_timeout)"
                raise JobOver(given_up(f"{waited} for {self._where}: {session.trouble}"))
            _log.info("waiting for %s: %s", self._where, session.trouble)
            pause_s = _REMIND_S
        if isinstance(session.error, UsageError):
            raise session.error
        if notices.request:
            raise JobOver(stopped(notices.request.exit_status))
        if not self._decisions:
            raise JobOver(given_up(f"cannot use {self._where}: {session.error}"))
        return self._decisions[0][0]

    def _detach(self) -> None:
        with self._lock:
            self._attached = False

    def _leave(self) -> None:
        with self._lock:
            self._connected = False
        hosts, session = self._report.hosts_store, self._session
        session.close(
            linger=hosts, timeout_s=self._rendezvous.close_timeout_s if hosts else _GOODBYE_S
        )
        if session.stragglers:
            waited = f"waited {format_duration(self._rendezvous.close_timeout_s)} (close_timeout)"
            _log.warning("%s for %d nodes to hear that the job is over", waited, session.stragglers)

    @property
    def _where(self) -> str:
        endpoints = ", ".join(map(str, self._rendezvous.endpoints))
        return f"the {self._rendezvous.backend} store at {endpoints}"

    def _queue(self, decision: Decision, roster: Roster) -> None:
        self._decisions.append((decision, roster))
        self._wake()

    def _wake(self) -> None:
        """The session's thread calls this whenever there is news."""
        with self._lock:
            if self._attached:
                self._node.workers.reaper.extend_lease(self._session.lease[1] + _REAPERS_DELAY_S)
            if self._connected:
                self._loop.call_from_thread(self._catch_up)

    def _catch_up(self) -> None:
        if self._attached:
            while self._decisions:
                self._follow(*self._decisions.popleft())
            self._check_lease()

    def _patrol(self) -> None:
        self._check_lease()
        until = self._session.lease[1] - time.monotonic()
        self._loop.after(until if until > 0 else _POLL_S, self._patrol)

    def _send(self, **changes: Any) -> None:
        self._report = replace(self._report, serial=self._report.serial + 1, **changes)
        self._session.send(self._report)

    def _follow(self, decision: Decision, roster: Roster) -> None:
        earlier, self._decision = self._decision, decision
        if roster is not self._roster:
            self._roster, self._pods = roster, tuple(member.pod() for member in roster)
            self._ranks = {member.node: rank for rank, member in enumerate(roster)}
        if decision.message:
            _log.info("%s", decision.message)
        if decision.outcome:
            self._outcome = decision.attempt - (decision.phase == "gather"), decision.outcome
        self._released |= self._report.node in decision.released
        if self._began is None and self._report.attempt != decision.attempt:
            return
        if decision.attempt > self._report.attempt or (self._began and decision.phase == "end"):
            self._fence("the job has gone on without this node")
            return
        if decision.diagnosis:
            self._node.hangs.act_on(decision.diagnosis)
        if self._began is not None:
            self.stop, self.ending = self.stop or decision.stop, decision.ending
        if decision.phase == "run" and decision.inspection != earlier.inspection:
            self._send(inspection=decision.inspection, observation=self._node.hangs.observe())

    def _begin_attempt(self, job_id: str) -> Job:
        decision, rank = self._decision, self._ranks[self._report.node]
        self._began, self.stop = time.monotonic(), decision.stop
        # The leader knows that the attempt has begun, so this change is not worth a message.
        blank = {"progress": "running", "alarms": 0, "inspection": 0, "observation": None}
        blank["paces"] = None
        self._report = replace(self._report, attempt=decision.attempt, rank=rank, **blank)
        self._node.workers.reaper.guard(True)
        if decision.inspection:
            self._send(inspection=decision.inspection, observation=self._node.hangs.observe())
        return Job(id=job_id, attempt=decision.attempt, pods=self._pods, pod_rank=rank)

    def _progress_of(self, statuses: Sequence[ContainerStatus]) -> NodeState:
        verdict = judge(statuses, self._notices.request)
        if verdict.outcome == "failed":
            return "failed" if own_failures(statuses) else "victim"
        return "done" if verdict.outcome == "finished" else "stopped"

    def _check_lease(self) -> None:
        name, until = self._session.lease
        lapsed = name == self._report.node and time.monotonic() >= until
        if self._decision.phase == "end":
            return
        if self._session.error:
            self._fence("the store is gone", at_once=False)  # Nobody can train on without it.
        elif lapsed and self._began is None:
            self._come_back()
        elif lapsed:
            self._fence(f"no answer from the store for {format_duration(self._rendezvous.lease_s)}")

    def _fence(self, reason: str, at_once: bool = True) -> None:
        """Kill our workers. The others may train on without us, so none may even save."""
        if self._began is not None and not self._cut_off:
            self._cut_off, self.stop = True, Stop(reason=reason, failed=True)
            if at_once:
                self._node.workers.kill()
            for slot in self._node.workers.running:
                slot.kill()
            _log.warning("%s: killing this node's workers", reason)

    def _come_back(self) -> None:
        """Rejoin under a new name, since the leader may have given the old one up for lost."""
        self._cut_off = False
        member = replace(self._report.member, node=_new_name())
        self._send(member=member, ready_for=-1, statuses=None, observation=None)

    def _wait(self, condition: Callable[[], object]) -> None:
        """This wait is bounded by the leader's own limits, and by that on the store's silence."""
        self._loop.wait_for(lambda: condition() or self._ending(), None)

    def _wait_for_news(self, decision: Decision, name: str) -> None:
        self._wait(lambda: self._decision is not decision or self._report.node != name)

    def _raise_if_over(self) -> None:
        if outcome := self._ending():
            raise JobOver(outcome)

    def _ending(self) -> Outcome | None:
        """Return why this node's part in the job is over, if it is."""
        session, report, request = self._session, self._report, self._notices.request
        if self._decision.phase == "end":
            return self._decision.outcome or stopped(0)
        silent_s = time.monotonic() - (session.contact_at or 0)
        unreachable = session.error or silent_s > self._rendezvous.lease_s
        may_leave = self._released and not report.hosts_store  # The others need its store.
        if request and (may_leave or unreachable or self._notices.hurry):
            return stopped(request.exit_status)
        if may_leave:
            reason = "it failed its health check" if report.unfit else membership.OF_ANOTHER_RUN
            return report.withdrawn or given_up(f"this node has left the job, as {reason}")
        advice = "; with --rdzv-backend etcd a job outlives any of its nodes"
        advice = advice if self._rendezvous.backend == "c10d" else ""
        if session.error and not self._decisions:
            return given_up(f"lost {self._where}: {session.error}{advice}")
        if silent_s > self._rendezvous.read_timeout_s:
            waited = f"waited {format_duration(self._rendezvous.read_timeout_s)} (read_timeout)"
            return given_up(f"lost {self._where}: {waited}, and {session.trouble}{advice}")
        return None


def _new_name() -> str:
    return f"{re.sub(r'[^A-Za-z0-9]', '_', socket.gethostname())[:40]}.{os.urandom(4).hex()}"


def _open_backend(options: LaunchOptions) -> "C10dBackend | EtcdBackend":
    assert options.rendezvous
    job_id = options.run_id or "none"
    if options.rendezvous.backend == "c10d":
        return C10dBackend(options.rendezvous, job_id)
    try:
        from resil.launch._rendezvous.etcd import EtcdBackend
    except ImportError:
        raise UsageError("--rdzv-backend etcd needs an extra: pip install 'resil[etcd]'") from None
    return EtcdBackend(options.rendezvous, job_id)
