"""Whether to try again after a failure: a pure function of the attempts so far."""

import re
import zlib
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from resil.launch._options import LaunchOptions
from resil.launch._verdict import Verdict

_REPEATS_TO_GIVE_UP = 3
_FIRST_BACKOFF_S = 1.0
_LONGEST_BACKOFF_S = 30.0


class Restart(NamedTuple):
    delay_s: float


class GiveUp(NamedTuple):
    reason: str


def decide(failures: Sequence[Verdict], options: LaunchOptions) -> Restart | GiveUp:
    """`failures` has a verdict for each attempt, the latest last."""
    latest = failures[-1]
    raised = latest.cause.raised if latest.cause else None
    if latest.after_notice:
        return GiveUp("the job had been told to stop")
    if latest.cause and latest.cause.hang and latest.cause.hang.at_teardown:
        return GiveUp("training had ended")
    if raised and raised.before_script:
        return GiveUp("the script could not even start")
    if raised and raised.type == "BdbQuit":
        return GiveUp("the debugger was quit")
    if latest.exit_status in options.fatal_exit_codes:
        return GiveUp(f"{latest.exit_status} is one of --fatal-exit-codes")
    if not options.restart_repeated_errors and _is_stuck(failures):
        return GiveUp(
            f"the same exception ended {_REPEATS_TO_GIVE_UP} attempts with no optimizer step "
            "between them (--restart-repeated-errors keeps trying)"
        )
    if len(failures) > options.max_restarts:
        return GiveUp(f"--max-restarts is {options.max_restarts}")
    fruitless = sum(1 for _ in takewhile(lambda v: not v.progressed, reversed(failures)))
    if fruitless < 2:
        return Restart(0.0)
    return Restart(min(_FIRST_BACKOFF_S * 2 ** min(fruitless - 2, 16), _LONGEST_BACKOFF_S))


def _is_stuck(failures: Sequence[Verdict]) -> bool:
    recent = failures[-_REPEATS_TO_GIVE_UP:]
    errors = {error_identity(verdict) for verdict in recent}
    return (
        len(recent) == _REPEATS_TO_GIVE_UP
        and len(errors) == 1
        and None not in errors
        and not any(verdict.progressed for verdict in recent[1:])
    )


def error_identity(verdict: Verdict) -> str | None:
    """A short name for the exception that was the root cause, if one was."""
    raised = verdict.cause.raised if verdict.cause else None
    if raised is None or raised.type == "SystemExit":
        return None
    # Addresses, ports and byte counts vary between two failures of one kind.
    kind = raised.type, raised.place, re.sub(r"0x[0-9a-f]+|[\d.]+", "#", raised.message)
    return f"{zlib.crc32(ascii(kind).encode()):08x}"
