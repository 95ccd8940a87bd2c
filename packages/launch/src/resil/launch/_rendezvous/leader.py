"""The leader's logic: the next decision, from the nodes' reports and a clock. It is pure."""

import dataclasses
import signal
from collections.abc import Collection, Sequence
from typing import Any

from msgspec.structs import replace

from resil.core import ExitStatus
from resil.core.stragglers import find_straggler
from resil.core.text import counted, format_duration
from resil.launch._policy.diagnosis import diagnose
from resil.launch._policy.outcome import (
    CULPRIT_WAIT_S,
    LONGEST_KILL_S,
    Outcome,
    Stop,
    conclude,
    given_up,
    stopped,
)
from resil.launch._policy.recovery import FailureHistory
from resil.launch._policy.verdict import StopRequest, judge, node_fault
from resil.launch._rendezvous import membership
from resil.launch._rendezvous.messages import Decision, Member, NodeReport
from resil.launch._spec.options import LaunchOptions

_GROWTH_WAIT_S = 2.0  # Nodes that were started together should join together.
_QUIET_S = 2.0
_REMIND_S = 60.0
_ANSWER_S = 60.0  # A launcher takes its workers' stacks in a few seconds.


class Leader:
    """`propose` changes nothing that matters. A decision counts once it comes back in `adopt`."""

    def __init__(self, node: str, options: LaunchOptions) -> None:
        assert options.rendezvous
        self.node = node
        self._options = options
        self._rendezvous = options.rendezvous
        self._reports: dict[str, NodeReport] = {}
        self._gone: set[str] = set()
        self._released: set[str] = set()
        self._decision: Decision
        self._roster: Sequence[Member] = ()
        self._stage: tuple[str, int] | None = None
        self._since: dict[str, float] = {}  # It tells since when each condition has held.
        self._now = self._said_at = self._compared_at = 0.0
        self._named: set[str] = set()  # These ranks have been called slow.
        self._logged = ""
        self._alarms_inspected = self._alarms_now = (0, 0)
        self._judged_inspection = 0

    def adopt(self, decision: Decision, roster: Sequence[Member], now: float) -> None:
        if self._stage != (decision.phase, decision.attempt):
            self._stage, self._since = (decision.phase, decision.attempt), {"phase": now}
            self._logged, self._said_at = "", now
            self._alarms_inspected, self._judged_inspection = (0, 0), 0
        elif decision.inspection != self._decision.inspection:
            self._alarms_inspected, self._since["inspection"] = self._alarms_now, now
        self._released.update(decision.released)
        if decision.diagnosis:
            self._judged_inspection = decision.inspection
        if decision.message:
            self._logged, self._said_at = decision.message, now
        self._decision, self._roster = decision, roster

    def on_report(self, report: NodeReport) -> None:
        known = self._reports.get(report.node)
        if report.node not in self._gone and (known is None or known.serial <= report.serial):
            self._reports[report.node] = report

    def lose(self, nodes: Collection[str]) -> None:
        self._gone.update(nodes)

    def watched(self) -> set[str]:
        """Return the nodes that are thought to be alive."""
        return {*self._reports, *(member.node for member in self._roster)} - self._gone

    def propose(self, now: float) -> Decision | None:
        self._now = now
        match self._decision.phase:
            case "gather":
                return self._gather()
            case "run":
                return self._run() or self._release() or self._name_a_straggler()
            case "stop":
                return self._stop() or self._release()
        return None

    def _next(self, **changes: Any) -> Decision:
        decision = self._decision
        said_once = {"roster": (), "message": "", "diagnosis": None, "released": ()}
        return replace(
            decision, number=decision.number + 1, leader=self.node, **said_once | changes
        )

    def _lasted(self, condition: str, holds: object = True) -> float:
        """Return how long the condition has held in this phase, or -1 if it does not hold."""
        if not holds:
            self._since.pop(condition, None)
            return -1.0
        return self._now - self._since.setdefault(condition, self._now)

    def _alive(self) -> list[NodeReport]:
        return [report for node, report in self._reports.items() if node not in self._gone]

    def _sizes(self) -> tuple[int, int]:
        if self._roster and self._options.elasticity < 1:
            return len(self._roster), len(self._roster)
        return self._rendezvous.min_nodes, self._rendezvous.max_nodes

    def _unheard(self) -> int:
        """Count the members that a new leader has yet to hear from."""
        return sum(m.node not in self._reports and m.node not in self._gone for m in self._roster)

    def _is_abandoned(self) -> bool | None:
        """Whether the whole job has died, so that only new nodes are here and it begins again. It
        is None while that is unsure, as all nodes come back renamed after an outage of the
        store."""
        members = {member.node for member in self._roster}
        has_run = any(report.attempt >= 0 for report in self._alive())
        seems_s = self._lasted("abandoned", members and members <= self._gone and not has_run)
        return None if 0 <= seems_s < 2 * self._rendezvous.keep_alive_interval_s else seems_s > 0

    def _request_that_ends_the_job(self) -> NodeReport | None:
        members = {member.node for member in self._roster}
        asking = [c for c in self._alive() if c.request and (c.node in members or c.hosts_store)]
        if not asking:
            return None
        left = sum(report.stays for report in self._alive()) + self._unheard()
        if left < self._sizes()[0] or self._options.elasticity < 0:
            return asking[0]
        return next((report for report in asking if report.hosts_store), None)

    def _end(self, outcome: Outcome, message: str = "") -> Decision:
        present = tuple(sorted(self.watched()))
        return self._next(phase="end", stop=None, outcome=outcome, present=present, message=message)

    def _release(self) -> Decision | None:
        busy = {m.node for m in self._roster} if self._decision.phase != "gather" else set()
        going = (r for r in self._alive() if not r.stays and not (r.request and r.hosts_store))
        leaving = [r for r in going if r.node not in busy and r.node not in self._released]
        if not leaving:
            return None
        message = "; ".join(
            f"{c.member.name} leaves the job: {_why_leaving(c)}" for c in leaving[:8]
        )
        return self._next(released=tuple(report.node for report in leaving), message=message)

    def _gather(self) -> Decision | None:
        decision, rendezvous = self._decision, self._rendezvous
        if (report := self._request_that_ends_the_job()) and report.request:
            return self._end(stopped(report.request.exit_status), _request_reason(report))
        for report in self._alive():
            if report.withdrawn and not self._roster:
                return self._end(report.withdrawn)
        if (abandoned := self._is_abandoned()) is not False:
            return (
                self._next(roster_in=0, history=FailureHistory(), outcome=None)
                if abandoned
                else None
            )
        if release := self._release():
            return release
        here = [r for r in self._alive() if r.stays and r.node not in self._released]
        ready = [report for report in here if report.ready_for >= decision.attempt]
        if refusal := self._refuse_other_runs(ready):
            return refusal
        least, most = self._sizes()
        waited_s = self._lasted("phase") - (decision.outcome.delay_s if decision.outcome else 0)
        timed_out = waited_s >= rendezvous.join_timeout_s
        quorum_s = self._lasted("quorum", len(ready) >= least)
        if self._roster:
            members = {member.node for member in self._roster}
            late = (report for report in here if report.ready_for < decision.attempt)
            has_room = len(ready) < most
            expected = [r for r in late if r.node in members or (r.ready_for >= 0 and has_room)]
            complete = not expected and not self._unheard()
        else:
            complete = len(ready) >= most or quorum_s >= rendezvous.last_call_timeout_s
        if quorum_s >= 0 and (complete or timed_out):
            return self._start(membership.assign_ranks(ready, self._roster, most))
        left = [report for report in self._reports.values() if not report.stays]
        is_short = (self._roster or left) and len(here) + self._unheard() < least
        short_s = self._lasted("short", is_short)
        timed_out = timed_out and not (is_short and self._roster)
        gives_up = timed_out or short_s >= rendezvous.rejoin_limit_s
        if not gives_up and self._now - self._said_at < _QUIET_S:
            return None
        roll = membership.describe_arrivals(
            ready, here, self._roster, least if self._roster else most
        )
        if gives_up:
            roll += "".join(
                f"; {report.member.name} left: {_why_leaving(report)}" for report in left[:3]
            )
            limit = "join_timeout" if timed_out else "rejoin_timeout"
            waited = format_duration(waited_s if timed_out else short_s)
            return self._end(given_up(f"waited {waited} ({limit}) for the job's nodes: {roll}"))
        if (
            message := f"waiting: {roll}"
        ) != self._logged or self._now - self._said_at >= _REMIND_S:
            return self._next(message=message)
        return None

    def _refuse_other_runs(self, ready: Sequence[NodeReport]) -> Decision | None:
        """Nodes that keep their state apart could neither save nor resume together."""
        if not ready:
            return None
        token = self._decision.run_token if self._roster else ready[0].run_token
        if not (stranger := next((r for r in ready if r.run_token != token), None)):
            return None
        if self._roster:  # A job that has trained need not end for a newcomer's mistake.
            message = f"{stranger.member.name} leaves the job: {membership.OF_ANOTHER_RUN}"
            return self._next(released=(stranger.node,), message=message)
        refusal = given_up(membership.describe_disagreement(ready[0], stranger))
        return self._end(dataclasses.replace(refusal, exit_status=ExitStatus.USAGE.value))

    def _start(self, roster: tuple[Member, ...]) -> Decision:
        token = self._reports[roster[0].node].run_token
        decision = self._next(
            phase="run", outcome=None, inspection=0, ending=False, run_token=token
        )
        if roster == self._roster:
            return decision
        names = membership.some_of([member.name for member in roster])
        nodes = counted(len(roster), "node")
        message = f"attempt {decision.attempt} runs on {nodes}: {names}"
        wishes = [self._reports[member.node].rank for member in roster]
        if not self._roster and any(wish not in (None, rank) for rank, wish in enumerate(wishes)):
            message += "; not every node could have its --node-rank"
        guests = (
            at for at, member in enumerate(roster) if not self._reports[member.node].hosts_store
        )
        deputy = next(guests, 0)
        return replace(
            decision, roster=roster, roster_in=decision.number, deputy=deputy, message=message
        )

    def _in_attempt(self) -> list[NodeReport]:
        reports = (self._reports.get(member.node) for member in self._roster)
        return [report for report in reports if report and report.attempt == self._decision.attempt]

    def _awaited(self) -> set[str]:
        """Return the members that have not yet said how the attempt ended for them."""
        ended = {report.node for report in self._in_attempt() if report.statuses is not None}
        return {member.node for member in self._roster} - ended

    def _halt(self, stop: Stop, **changes: Any) -> Decision:
        return self._next(phase="stop", stop=stop, **changes)

    def _run(self) -> Decision | None:
        awaited, reports = self._awaited(), self._in_attempt()
        if not awaited:
            return self._conclude()
        if lost := awaited & self._gone:
            reason = f"{membership.describe_members(self._roster, lost)} fell silent"
            return self._halt(Stop(reason=reason, failed=True), message=reason)
        progress = {report.progress for report in reports}
        if "failed" in progress:
            return self._halt(Stop(reason="a rank has failed", failed=True))
        members = {member.node for member in self._roster}
        for report in self._alive():
            if report.request and (report.node in members or report.hosts_store):
                ends_job = self._request_that_ends_the_job()
                signum = report.request.signum if ends_job else signal.SIGTERM
                reason, grace_s = _request_reason(report), report.request.grace_s
                return self._ask_to_stop(signum, reason, grace_s, regrouping=False)
        if decision := self._inspect(reports):
            return decision
        if len(reports) == len(self._roster) and "running" not in progress:
            if progress <= {"done", "stopped"}:
                return self._halt(Stop(reason="only services are left"))
            if "victim" in progress and self._judged_inspection == self._decision.inspection:
                return self._halt(Stop(reason="every node has lost a peer", failed=True))
        if self._lasted("victim", "victim" in progress) >= CULPRIT_WAIT_S:
            return self._halt(Stop(reason="a rank has lost a peer", failed=True))
        if self._lasted("stopped", "stopped" in progress) >= self._options.grace_s:
            return self._ask_to_stop(signal.SIGTERM, "another node has stopped", regrouping=False)
        if progress & {"done", "stopped"}:
            return None if self._decision.ending else self._next(ending=True)
        return self._grow(members) if progress <= {"running"} else None

    def _name_a_straggler(self) -> Decision | None:
        if self._now - self._compared_at < _QUIET_S:
            return None
        self._compared_at, reports = self._now, self._in_attempt()
        straggler = find_straggler({n: p for r in reports for n, p in (r.paces or {}).items()})
        if not straggler or straggler.name in self._named:
            return None
        self._named.add(straggler.name)
        host = next(
            report.member.name for report in reports if straggler.name in (report.paces or {})
        )
        return self._next(message=f"on {host}, {straggler.describe()}")

    def _ask_to_stop(
        self, signum: int, reason: str, grace_s: float | None = None, *, regrouping: bool
    ) -> Decision:
        request = StopRequest(signum, reason, 0.0, grace_s)
        grace = format_duration(request.grace_or(self._options.grace_s))
        message = f"{reason}: stopping the workers within {grace}"
        return self._halt(
            Stop(reason=reason, request=request, regrouping=regrouping), message=message
        )

    def _grow(self, members: set[str]) -> Decision | None:
        room = self._sizes()[1] - len(members)
        new = [c for c in self._alive() if c.stays and c.ready_for >= 0 and c.node not in members]
        waited_s = self._lasted("newcomer", room and new)
        wait_s = min(_GROWTH_WAIT_S, self._rendezvous.last_call_timeout_s)
        if waited_s < 0 or (len(new) < room and waited_s < wait_s):
            return None
        names = membership.some_of([report.member.name for report in new[:room]])
        return self._ask_to_stop(signal.SIGTERM, f"{names} can join", regrouping=True)

    def _inspect(self, reports: Sequence[NodeReport]) -> Decision | None:
        """One node's silence proves nothing, so each alarm makes all nodes look for a hang."""
        inspection = self._decision.inspection
        if inspection != self._judged_inspection:
            answers = [report for report in reports if report.inspection == inspection]
            observations = [answer.observation for answer in answers if answer.observation]
            finished = [r for r in reports if r.progress == "done" and r.statuses is not None]
            excused = {report.node for report in answers + finished} | self._gone
            message = ""
            if mute := {member.node for member in self._roster} - excused:
                if self._lasted("inspection") < _ANSWER_S:
                    return None
                who = membership.describe_members(self._roster, mute)
                message = f"waited {_ANSWER_S:g} s for the stacks of {who}"
            if diagnosis := diagnose(observations):
                if not diagnosis.concern.fatal:
                    return self._next(diagnosis=diagnosis, message=message)
                stop = Stop(reason="a rank has hung", failed=True)
                return self._halt(stop, diagnosis=diagnosis, message=message)
            self._judged_inspection = inspection
            if message:
                return self._next(message=message)
        # A node that ends may be the one that was busy at the last inspection.
        self._alarms_now = (
            sum(c.alarms for c in reports),
            sum(c.progress != "running" for c in reports),
        )
        if self._alarms_now[0] and self._alarms_now != self._alarms_inspected:
            return self._next(inspection=inspection + 1)
        return None

    def _stop_limit_s(self) -> float:
        graces = (report.request.grace_s or 0 for report in self._alive() if report.request)
        return max([self._options.grace_s, *graces]) + LONGEST_KILL_S

    def _stop(self) -> Decision | None:
        overdue = self._lasted("phase") > self._stop_limit_s()
        return self._conclude() if overdue or self._awaited() <= self._gone else None

    def _conclude(self) -> Decision | None:
        decision, reports, lost = self._decision, self._in_attempt(), self._awaited()
        between = {"phase": "gather", "attempt": decision.attempt + 1, "stop": None}
        if (abandoned := self._is_abandoned()) is not False:
            return (
                self._next(**between, roster_in=0, history=FailureHistory()) if abandoned else None
            )
        asking = [report for report in reports if report.request]
        ends_job = self._request_that_ends_the_job()
        request = (ends_job or asking[0]).request if ends_job or asking else None
        stop = decision.stop or Stop(reason="")
        lost -= {report.node for report in asking}  # Their notices explain their going.
        request = request or stop.request
        verdict = judge([status for report in reports for status in report.statuses or ()], request)
        if lost:
            verdict = node_fault("lost node", self._describe_loss(lost), verdict)
            verdict = dataclasses.replace(verdict, after_notice=bool(request))
        regrouping = not ends_job and (bool(asking) or stop.regrouping)
        outcome = conclude(verdict, decision.history, self._options, regrouping=regrouping)
        if not outcome.again:
            return self._end(outcome)
        return self._next(**between, outcome=outcome, history=outcome.history)

    def _describe_loss(self, lost: set[str]) -> str:
        who = membership.describe_members(self._roster, lost)
        if lost <= self._gone:
            return f"lost {who}: it crashed, froze or was cut off from the store"
        waited = format_duration(self._stop_limit_s())
        return f"lost {who}: waited {waited} for it to stop its workers"


def _request_reason(report: NodeReport) -> str:
    assert report.request
    return f"{report.member.name}: {report.request.reason}"


def _why_leaving(report: NodeReport) -> str:
    if report.withdrawn and report.withdrawn.failure:
        return report.withdrawn.failure.headline
    return report.request.reason if report.request else report.unfit or "it was stopped"
