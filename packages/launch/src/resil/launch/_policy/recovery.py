"""The recovery policy: the one place that decides what happens after a fault.

`count` adds a fault to the job's history, and `decide` chooses from the verdict and that history.
"""

import re
import zlib
from dataclasses import dataclass, replace
from typing import NamedTuple

from resil.launch._policy.verdict import Verdict
from resil.launch._spec.options import LaunchOptions
from resil.launch._spec.status import Nonfinite

_REPEATS_TO_GIVE_UP = 3
_FIRST_BACKOFF_S = 1.0
_LONGEST_BACKOFF_S = 30.0
_LONG_ATTEMPT_S = 600.0
_MOST_SKIPS, _MOST_BAD_STEPS = 10, 30


@dataclass(frozen=True)
class Restart:
    """Start the workers again. They resume from the newest state that there is."""

    delay_s: float


@dataclass(frozen=True)
class RollBack(Restart):
    """Start the workers again from an older state, as the newest may have caused the fault."""

    past_snapshots: bool
    past_checkpoint: bool  # This means the newest match of --resume-if.


class Retry(NamedTuple):
    """The numbers went bad. Start again from the last finite state, at no cost in restarts."""

    step: int
    skip: bool  # It has gone bad before, so its update is left out this time.


class LeaveNode(NamedTuple):
    """The node at fault takes no further part. The job goes on if it has enough other nodes."""

    remark: str


class GiveUp(NamedTuple):
    reason: str


Recovery = Restart | RollBack | Retry | LeaveNode | GiveUp


@dataclass(frozen=True, kw_only=True)
class FailureHistory:
    """All that matters of a job's failures. It is small, so that a new node can be told."""

    failures: int = 0  # These count against --max-restarts.
    fruitless: int = 0  # This many attempts in a row have made no progress.
    error: str | None = None  # This identifies the latest exception.
    repeats: int = 0  # It has come this often with no progress between.
    snapshot_step: int | None = None  # It came after this snapshot,
    repeats_there: int = 0  # and has done so this often in a row.
    step: int = 0  # The latest attempt ended here.
    furthest_step: int = 0
    keeps_state: bool = False  # The script has been seen to use a Checkpointer or a callback.
    bad_steps: tuple[tuple[int, int], ...] = ()  # A step is here once for each time it went bad.

    @property
    def skips(self) -> list[tuple[int, int]]:
        return sorted({step for step in self.bad_steps if self.bad_steps.count(step) > 1})


def count(history: FailureHistory, verdict: Verdict, options: LaunchOptions) -> FailureHistory:
    if verdict.nonfinite:
        return replace(history, bad_steps=(*history.bad_steps, verdict.nonfinite.position))
    statuses = verdict.statuses
    step = max((status.restored_step + status.steps for status in statuses), default=0)
    # Having made steps proves nothing, as a script that never saves can crash at one step for ever.
    # But one with its own checkpoints counts from 0 in each attempt, so time counts too.
    got_further = (
        step > history.furthest_step
        or any(status.saved_more for status in statuses)
        or (any(s.ran_s > _LONG_ATTEMPT_S for s in statuses) and (step != history.step or not step))
    )
    renewed = options.renew_restarts and got_further and verdict.progressed is not False
    error = _error_identity(verdict)
    is_same = error is not None and error == history.error
    snapshot_step = verdict.cause.snapshot_step if verdict.cause else None
    is_same_place = is_same and snapshot_step is not None and snapshot_step == history.snapshot_step
    return FailureHistory(
        failures=1 if renewed else history.failures + 1,
        fruitless=0 if verdict.progressed else history.fruitless + 1,
        error=error,
        repeats=history.repeats + 1 if is_same and not verdict.progressed else 1,
        snapshot_step=snapshot_step,
        repeats_there=history.repeats_there + 1 if is_same_place else 1,
        step=step,
        furthest_step=max(step, history.furthest_step),
        keeps_state=history.keeps_state or any(status.keeps_state for status in statuses),
        bad_steps=history.bad_steps,
    )


def decide(latest: Verdict, history: FailureHistory, options: LaunchOptions) -> Recovery:
    """`history` already includes the latest fault."""
    if latest.fault == "health check":
        return LeaveNode("")
    if latest.fault == "init command":
        return LeaveNode("no worker was started, as an init command failed")
    if latest.nonfinite and not latest.after_notice:
        return _after_bad_numbers(latest.nonfinite, history, options)
    if reason := _reason_to_give_up(latest, history, options):
        return GiveUp(reason)
    if latest.cause and latest.cause.gpu_fault:
        return LeaveNode("that node takes no further part, as its GPU needs a reset or a repair")
    backoff_s = min(_FIRST_BACKOFF_S * 2.0 ** min(history.fruitless - 2, 16), _LONGEST_BACKOFF_S)
    delay_s = backoff_s if history.fruitless >= 2 else 0.0
    # One exception twice after one snapshot makes it suspect. After the roll-back there are new
    # snapshots, which are suspect only if the exception comes twice more.
    past_snapshots = history.repeats_there % 2 == 0
    past_checkpoint = latest.before_progress and options.resume_if is not None
    if past_snapshots or past_checkpoint:
        return RollBack(delay_s, past_snapshots, past_checkpoint)
    return Restart(delay_s)


def _after_bad_numbers(
    found: Nonfinite, history: FailureHistory, options: LaunchOptions
) -> Retry | GiveUp:
    step, times = sum(found.position), history.bad_steps.count(found.position)
    if found.action == "stop":
        return GiveUp("the numbers have gone bad, and that stops this job")
    if options.elastic_level == -1:
        return GiveUp("--elastic-level is -1")
    if times > 2:
        return GiveUp(f"step {step} went bad even without its update")
    if len(history.skips) > _MOST_SKIPS:
        return GiveUp(f"the updates of {_MOST_SKIPS} steps have been skipped already")
    if len(history.bad_steps) > _MOST_BAD_STEPS:
        return GiveUp(f"the job has been rolled back {_MOST_BAD_STEPS} times already")
    return Retry(step, skip=times == 2)


def _reason_to_give_up(
    latest: Verdict, history: FailureHistory, options: LaunchOptions
) -> str | None:
    raised = latest.cause.raised if latest.cause else None
    if latest.after_notice:
        return "the job had been told to stop"
    if latest.cause and latest.cause.hang and latest.cause.hang.at_teardown:
        return "training had ended"
    if raised and raised.before_script:
        return "the script could not even start"
    if latest.cause and latest.cause.has_refused:
        return "the state is kept as it was"
    if raised and raised.type == "BdbQuit":
        return "the debugger was quit"
    if latest.cause and latest.exit_status in options.fatal_exit_codes:
        return f"{latest.exit_status} is one of --fatal-exit-codes"
    if not options.restart_repeated_errors and history.repeats >= _REPEATS_TO_GIVE_UP:
        return (
            f"the same exception ended {_REPEATS_TO_GIVE_UP} attempts with no optimizer step "
            "between them (--restart-repeated-errors keeps trying)"
        )
    is_the_scripts_fault = latest.cause is not None and not latest.cause.gpu_fault
    if options.restart_if_resumable and is_the_scripts_fault and not history.keeps_state:
        return (
            "a script that starts anew would overwrite its results; add --auto-resume, or "
            "--max-restarts 3 if it resumes by itself"
        )
    if history.failures > options.max_restarts:
        return f"--max-restarts is {options.max_restarts}"
    return "--elastic-level is -1" if options.elastic_level == -1 else None


def _error_identity(verdict: Verdict) -> str | None:
    """A short name for the exception that was the root cause, if one was."""
    raised = verdict.cause.raised if verdict.cause else None
    if raised is None or raised.type == "SystemExit":
        return None
    # Addresses, ports and byte counts vary between two failures of one kind.
    kind = raised.type, raised.place, re.sub(r"0x[0-9a-f]+|[\d.]+", "#", raised.message)
    return f"{zlib.crc32(ascii(kind).encode()):08x}"
