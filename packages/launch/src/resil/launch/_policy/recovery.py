"""Whether to try again after a failure: pure functions of the attempts so far."""

import re
import zlib
from dataclasses import dataclass
from typing import NamedTuple

from resil.launch._policy.verdict import Verdict
from resil.launch._spec.options import LaunchOptions

_REPEATS_TO_GIVE_UP = 3
_FIRST_BACKOFF_S = 1.0
_LONGEST_BACKOFF_S = 30.0
_LONG_ATTEMPT_S = 600.0


class Restart(NamedTuple):
    delay_s: float


class GiveUp(NamedTuple):
    reason: str


@dataclass(frozen=True, kw_only=True)
class Tally:
    """All that matters of a job's failures. It is small, so that a new node can be told."""

    failures: int = 0  # those that count against --max-restarts
    fruitless: int = 0  # the latest attempts in a row that made no progress
    error: str | None = None  # the latest exception
    repeats: int = 0  # of that, with no progress between
    step: int = 0  # where the latest attempt ended
    furthest_step: int = 0


def count(tally: Tally, verdict: Verdict, options: LaunchOptions) -> Tally:
    """With one more failure."""
    statuses = verdict.statuses
    step = max((status.restored_step + status.steps for status in statuses), default=0)
    # Steps alone are no proof: a script that never saves can crash at one step for ever. But
    # one with a checkpoint of its own starts counting anew in each attempt.
    got_further = (
        step > tally.furthest_step
        or any(status.saved_more for status in statuses)
        or (any(s.ran_s > _LONG_ATTEMPT_S for s in statuses) and (step != tally.step or not step))
    )
    renewed = options.renew_restarts and got_further and verdict.progressed is not False
    error = _error_identity(verdict)
    return Tally(
        failures=1 if renewed else tally.failures + 1,
        fruitless=0 if verdict.progressed else tally.fruitless + 1,
        error=error,
        repeats=tally.repeats + 1
        if error and error == tally.error and not verdict.progressed
        else 1,
        step=step,
        furthest_step=max(step, tally.furthest_step),
    )


def decide(latest: Verdict, tally: Tally, options: LaunchOptions) -> Restart | GiveUp:
    """`tally` includes the latest failure."""
    raised = latest.cause.raised if latest.cause else None
    if latest.after_notice:
        return GiveUp("the job had been told to stop")
    if latest.cause and latest.cause.hang and latest.cause.hang.at_teardown:
        return GiveUp("training had ended")
    if raised and raised.before_script:
        return GiveUp("the script could not even start")
    if raised and raised.type == "BdbQuit":
        return GiveUp("the debugger was quit")
    if latest.cause and latest.exit_status in options.fatal_exit_codes:
        return GiveUp(f"{latest.exit_status} is one of --fatal-exit-codes")
    if not options.restart_repeated_errors and tally.repeats >= _REPEATS_TO_GIVE_UP:
        return GiveUp(
            f"the same exception ended {_REPEATS_TO_GIVE_UP} attempts with no optimizer step "
            "between them (--restart-repeated-errors keeps trying)"
        )
    if tally.failures > options.max_restarts:
        return GiveUp(f"--max-restarts is {options.max_restarts}")
    if options.elastic_level == -1:
        return GiveUp("--elastic-level is -1")
    if tally.fruitless < 2:
        return Restart(0.0)
    return Restart(min(_FIRST_BACKOFF_S * 2 ** min(tally.fruitless - 2, 16), _LONGEST_BACKOFF_S))


def _error_identity(verdict: Verdict) -> str | None:
    """A short name for the exception that was the root cause, if one was."""
    raised = verdict.cause.raised if verdict.cause else None
    if raised is None or raised.type == "SystemExit":
        return None
    # Addresses, ports and byte counts vary between two failures of one kind.
    kind = raised.type, raised.place, re.sub(r"0x[0-9a-f]+|[\d.]+", "#", raised.message)
    return f"{zlib.crc32(ascii(kind).encode()):08x}"
