"""What an attempt means for the job, worked out once for all of its nodes. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from resil.core import ExitStatus
from resil.core.text import format_duration
from resil.launch._output.secrets import mask_message
from resil.launch._policy.recovery import GiveUp, Tally, count, decide
from resil.launch._policy.root_cause import headline, summarize
from resil.launch._policy.verdict import StopRequest, Verdict, judge
from resil.launch._spec.options import LaunchOptions
from resil.launch._spec.status import ContainerStatus

NODE_LOST_STATUS = 1


@dataclass(frozen=True, kw_only=True)
class Failure:
    headline: str
    summary: str
    cause: ContainerStatus | None = None  # None if it was a whole node
    before_progress: bool = False


@dataclass(frozen=True, kw_only=True)
class Outcome:
    exit_status: int
    failure: Failure | None = None
    again: bool = False
    delay_s: float = 0.0
    remark: str = ""  # on what happens next
    tally: Tally = field(default_factory=Tally)


def conclude(
    statuses: Sequence[ContainerStatus],
    request: StopRequest | None,
    tally: Tally,
    options: LaunchOptions,
    *,
    lost: str | None = None,
    regrouping: bool = False,
) -> Outcome:
    """`lost` tells of a lost node. `regrouping`: the stop was only to change the nodes."""
    verdict = judge(statuses, request)
    if lost:
        verdict = Verdict("failed", NODE_LOST_STATUS, None, statuses, verdict.progressed)
        verdict = replace(verdict, after_notice=bool(request))
    if verdict.outcome == "stopped" and regrouping:
        return Outcome(exit_status=ExitStatus.STOPPED, again=True, tally=tally)
    if verdict.outcome != "failed":
        return stopped(verdict.exit_status)
    if regrouping:
        verdict = replace(verdict, after_notice=False)
    failure = Failure(headline=lost, summary=f"Root cause: {lost}") if lost else failure_of(verdict)
    tally = count(tally, verdict, options)
    outcome = Outcome(exit_status=verdict.exit_status, failure=failure, tally=tally)
    decision = decide(verdict, tally, options)
    if isinstance(decision, GiveUp):
        return replace(outcome, remark=f"not restarting: {decision.reason}")
    pause = f" in {format_duration(decision.delay_s)}" if decision.delay_s else ""
    remark = f"restart {tally.failures} of {options.max_restarts}{pause}"
    return replace(outcome, again=True, delay_s=decision.delay_s, remark=remark)


def failure_of(verdict: Verdict) -> Failure:
    assert verdict.cause is not None
    return Failure(
        headline=mask_message(headline(verdict.cause)),
        summary=mask_message(summarize(verdict)),
        cause=verdict.cause,
        before_progress=verdict.progressed is False and not verdict.after_notice,
    )


def stopped(exit_status: int) -> Outcome:
    can_go_on = exit_status == ExitStatus.STOPPED
    remark = "stopped before the end (exit status 75); run it again to continue"
    return Outcome(exit_status=int(exit_status), remark=remark if can_go_on else "")


def given_up(reason: str, exit_status: int = 1) -> Outcome:
    """For a job, or one node's part in it, that ends between two attempts."""
    return Outcome(exit_status=exit_status, failure=Failure(headline=reason, summary=reason))


class JobOver(Exception):
    """There is no next attempt for this node."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome.remark)
        self.outcome = outcome
