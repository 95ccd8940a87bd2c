"""Refuse a resume through the launcher, so that the script's own output stays as it is."""

import os
import time
import traceback
from typing import NoReturn

from resil.core import ExitStatus, ResilError
from resil.core.ipc.link import launcher_link
from resil.core.ipc.remarks import log_once

WAYS_ON = "Undo the change to go on, or add --fresh to start anew"
OVERRIDE = "--resume-anyway goes on regardless"
LOST_GRADIENT = (
    "the loop sends gradients through a tensor of an earlier step, whose graph cannot be saved. "
    "Call resil.resume.mark_loop() in the loop around it, and add --fresh"
)
MOST_LISTED = 5


class MisfitError(Exception):
    """The saved state has no place in the script as it is now."""


def refuse_change(change: str, *, anyway: bool) -> None:
    if not anyway:
        refuse(f"{change}. {WAYS_ON}; {OVERRIDE}")
    log_once(f"{change}; going on, as --resume-anyway says")


def object_to(problem: str, anyway: bool) -> None:
    if not anyway:
        refuse(f"{problem}. --fresh starts anew, and {OVERRIDE}")
    log_once(f"{problem.partition('. ')[0]}; going on, as --resume-anyway says")


def describe(error: BaseException) -> str:
    if isinstance(error, ResilError):
        return str(error)
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{error!r} was raised at {os.path.basename(place.filename)}:{place.lineno}"


def refuse(reason: str) -> NoReturn:
    """End the job, with no restart and no traceback. The saved state stays."""
    status = ExitStatus.USAGE.value
    if link := launcher_link():
        failure = {"type": "ResumeError", "message": reason, "place": None, "returncode": status}
        link.send("raised", (), at=time.monotonic(), before_script=False, traceback="", **failure)
    raise SystemExit(status)


def listed(names: list[str]) -> str:
    more = f", {len(names) - MOST_LISTED} more" if len(names) > MOST_LISTED else ""
    return ", ".join(names[:MOST_LISTED]) + more
