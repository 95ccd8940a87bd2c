"""What an attempt means for the job. It is worked out once, and every node gets the result."""

import socket
from dataclasses import dataclass, field, replace
from typing import Annotated, Literal

from msgspec import Meta

from resil.core import ExitStatus
from resil.core.masking import mask_message
from resil.core.records import events
from resil.core.text import format_duration
from resil.launch._helpers.reaper import SWEEP_TIMEOUT_S
from resil.launch._policy.recovery import (
    FailureHistory,
    GiveUp,
    LeaveNode,
    Retry,
    RollBack,
    count,
    decide,
)
from resil.launch._policy.root_cause import headline, summarize
from resil.launch._policy.verdict import StopRequest, Verdict
from resil.launch._spec.options import LaunchOptions
from resil.launch._spec.status import ContainerStatus

CULPRIT_WAIT_S = 5.0  # A victim can fail while the culprit is still in its `finally` blocks.
LONGEST_KILL_S = 2 * SWEEP_TIMEOUT_S + 30

# How a node's containers stand. A victim has failed only because another rank did.
NodeState = Literal["running", "victim", "failed", "done", "stopped"]


@dataclass(frozen=True, kw_only=True)
class Stop:
    """The decision to end the attempt on every node."""

    reason: str
    failed: bool = False  # A rank is lost, so no other can count on a collective.
    request: StopRequest | None = None
    regrouping: bool = False  # The job goes on afterwards, with other nodes.


@dataclass(frozen=True, kw_only=True)
class Failure:
    headline: str
    summary: str
    cause: ContainerStatus | None = None  # It is None if the cause was a whole node.
    before_progress: bool = False

    def as_event(self, outcome: "Outcome", attempt: int) -> events.Failure:
        event = events.Failure(self.headline, status=outcome.exit_status, attempt=attempt)
        event.details, event.remark = self.summary, outcome.remark
        if cause := self.cause:
            event.container, event.oom_kills = cause.name, cause.oom_kills
            event.host, event.log = cause.host or socket.gethostname(), cause.log
            event.traceback = mask_message(cause.raised.traceback) if cause.raised else ""
        return event


@dataclass(frozen=True, kw_only=True)
class Outcome:
    exit_status: Annotated[int, Meta(ge=0, lt=256)]
    failure: Failure | None = None
    again: bool = False
    delay_s: Annotated[float, Meta(ge=0, lt=3600)] = 0.0
    roll_back: RollBack | None = None
    retry: Retry | None = None
    node_leaves: bool = False  # The root cause's node leaves, and `again` is for the others.
    remark: str = ""  # This tells the user what happens next.
    history: FailureHistory = field(default_factory=FailureHistory)

    @property
    def blames_a_node(self) -> bool:
        return self.failure is not None and self.failure.cause is None


class JobOver(Exception):
    """There is no next attempt for this node."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome.remark)
        self.outcome = outcome


def conclude(
    verdict: Verdict, history: FailureHistory, options: LaunchOptions, *, regrouping: bool = False
) -> Outcome:
    """`regrouping` says that the workers were stopped only to change the job's nodes."""
    if verdict.outcome == "stopped" and regrouping:
        return Outcome(exit_status=ExitStatus.STOPPED, again=True, history=history)
    if verdict.outcome != "failed":
        return stopped(verdict.exit_status)
    if regrouping:
        verdict = replace(verdict, after_notice=False)
    history = count(history, verdict, options)
    outcome = Outcome(exit_status=verdict.exit_status, failure=failure_of(verdict), history=history)
    recovery = decide(verdict, history, options)
    if isinstance(recovery, LeaveNode):
        again = verdict.fault == "worker"  # After a check, only its own node gets this outcome.
        return replace(outcome, again=again, node_leaves=True, remark=recovery.remark)
    if isinstance(recovery, GiveUp):
        return replace(outcome, remark=f"not restarting: {recovery.reason}")
    if isinstance(recovery, Retry):
        plan = "skip the update of" if recovery.skip else "have another try at"
        remark = f"going back to the last finite state, to {plan} step {recovery.step}"
        return replace(outcome, again=True, retry=recovery, remark=remark)
    pause = f" in {format_duration(recovery.delay_s)}" if recovery.delay_s else ""
    remark = f"restart {history.failures} of {options.max_restarts}{pause}"
    back = recovery if isinstance(recovery, RollBack) else None
    return replace(outcome, again=True, delay_s=recovery.delay_s, roll_back=back, remark=remark)


def stopped(exit_status: int) -> Outcome:
    can_go_on = exit_status == ExitStatus.STOPPED
    remark = "stopped before the end (exit status 75); run it again to continue"
    return Outcome(exit_status=int(exit_status), remark=remark if can_go_on else "")


def given_up(reason: str) -> Outcome:
    """The outcome when the nodes cannot meet, so that there is no attempt to recover."""
    return Outcome(exit_status=1, failure=Failure(headline=reason, summary=reason))


def failure_of(verdict: Verdict) -> Failure:
    if verdict.cause is None:
        lead = "Root cause: " if verdict.fault == "lost node" else ""
        return Failure(headline=verdict.reason, summary=lead + verdict.reason)
    return Failure(
        headline=mask_message(headline(verdict.cause)),
        summary=mask_message(summarize(verdict)),
        cause=verdict.cause,
        before_progress=verdict.before_progress,
    )
