"""Judge how an attempt ended, and whose fault it was, from the containers' statuses."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from msgspec import Meta

from resil.core import ExitStatus
from resil.core.system.processes import NOTICE_SIGNALS
from resil.launch._spec.status import ContainerStatus, Nonfinite

_DEATHS_BY_NOTICE = {128 + signum for signum in NOTICE_SIGNALS}


@dataclass(frozen=True)
class StopRequest:
    """The job must stop, because the launcher got a signal or reached its time limit."""

    signum: Annotated[int, Meta(gt=0, lt=signal.NSIG)]
    reason: str
    at: float
    grace_s: Annotated[float, Meta(ge=0, lt=1e9)] | None = None  # A cloud says how long is left.

    def grace_or(self, usual_s: float) -> float:
        return usual_s if self.grace_s is None else self.grace_s

    @property
    def is_notice(self) -> bool:
        return self.signum in NOTICE_SIGNALS

    @property
    def exit_status(self) -> int:
        return ExitStatus.STOPPED if self.is_notice else 128 + self.signum


@dataclass(frozen=True)
class Verdict:
    """How an attempt ended and why. The recovery policy decides from this what happens next."""

    outcome: Literal["finished", "stopped", "failed"]
    exit_status: int
    cause: ContainerStatus | None = None
    statuses: Sequence[ContainerStatus] = ()
    progressed: bool | None = False  # It is None if the workers' steps cannot be seen.
    after_notice: bool = False
    fault: Literal["worker", "lost node", "health check", "init command"] = "worker"
    reason: str = ""  # This describes a fault whose cause is a node and not a container.

    @property
    def nonfinite(self) -> Nonfinite | None:
        return self.cause.nonfinite if self.cause else None

    @property
    def before_progress(self) -> bool:
        """A worker failed before any step, so what it resumed from may be damaged."""
        return self.fault == "worker" and self.progressed is False and not self.after_notice


def node_fault(
    fault: Literal["lost node", "health check"], reason: str, attempt: Verdict | None = None
) -> Verdict:
    """Blame a whole node. `attempt` is the verdict on the workers of the other nodes."""
    attempt = attempt or Verdict("failed", 1)
    return replace(attempt, outcome="failed", exit_status=1, cause=None, fault=fault, reason=reason)


def without_services(statuses: Sequence[ContainerStatus]) -> list[ContainerStatus]:
    """resil stops a service itself, so how it ended counts only if it failed first."""
    return [s for s in statuses if not s.service or own_failures([s])]


def own_failures(statuses: Sequence[ContainerStatus]) -> list[ContainerStatus]:
    """List the containers that failed with no help from another rank or from us, earliest first."""
    return [s for s in _wrong(statuses) if not s.is_victim and not _after_our_signal(s)]


def root_cause(statuses: Sequence[ContainerStatus]) -> ContainerStatus | None:
    """Find the culprit. It may not be first, as a dying rank closes its sockets before it exits."""
    wrong = _wrong(statuses)
    if own := own_failures(statuses):
        return own[0]
    if wrong and wrong[0].lost_peer:
        left_early = [s for s in statuses if s.returncode == 0 and not s.signals_sent]
        return min(left_early, key=lambda s: s.ended_at or 0, default=wrong[0])
    return wrong[0] if wrong else None


def judge(everyone: Sequence[ContainerStatus], request: StopRequest | None) -> Verdict:
    hidden = any(s.steps_are_hidden for s in everyone)
    progressed = any(s.steps or s.saved_more for s in everyone) or (None if hidden else False)
    statuses = without_services(everyone)
    # We send SIGTERM after another rank's failure too, and that must not be taken for a notice.
    unprompted = [s for s in statuses if request or signal.SIGTERM not in s.signals_sent]
    stopped = any(s.agreed_stop for s in statuses) or any(
        s.returncode == ExitStatus.STOPPED for s in unprompted
    )
    warned = stopped or bool(request) or any(s.heard_notice for s in unprompted)
    failures = [s for s in _wrong(statuses) if not (warned and _explained_by_stop(s, request))]
    if failures:
        cause = root_cause(failures if warned else statuses) or failures[0]
        cause = next((s for s in statuses if s.gpu_fault), cause)  # It may only have hung.
        status = cause.exit_status or failures[0].exit_status
        return Verdict("failed", status, cause, everyone, progressed, after_notice=warned)
    all_clean = all(s.returncode == 0 for s in statuses)
    # Many scripts save and return on a notice. Only our own handler can tell that work was done.
    work_done = not warned or all(s.left_handler for s in statuses)
    if all_clean and work_done and not stopped:
        return Verdict("finished", ExitStatus.FINISHED, None, everyone, progressed)
    status = request.exit_status if request else ExitStatus.STOPPED
    return Verdict("stopped", status, None, everyone, progressed)


def _wrong(statuses: Sequence[ContainerStatus]) -> list[ContainerStatus]:
    wrong = (s for s in statuses if s.went_wrong_at is not None)
    return sorted(wrong, key=lambda s: s.went_wrong_at or 0)


def _after_our_signal(status: ContainerStatus) -> bool:
    if status.first_signalled_at is None or status.hang:
        return False
    if status.raised:
        return status.first_signalled_at < status.raised.at
    # A death from outside can be noticed only after our SIGTERM, and is still not our doing.
    return (status.returncode or 0) > 0


def _explained_by_stop(status: ContainerStatus, request: StopRequest | None) -> bool:
    if request and not request.is_notice:  # After Ctrl-C, the user wanted whatever follows.
        late = request.at <= (status.went_wrong_at or 0)
        return late or status.exit_status == request.exit_status
    return status.exit_status in _DEATHS_BY_NOTICE or status.lost_peer
