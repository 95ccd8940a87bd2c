"""A worker's link to its launcher: two inherited descriptors, named in the environment."""

import logging
import os
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from resil.core.environment import RUN_DIR_VARIABLE
from resil.core.events import EventWriter
from resil.core.ipc._channel import Channel
from resil.core.ipc._counters import Counters

_log = logging.getLogger("resil.core")

LINK_VARIABLE = "RESIL_LINK"

# Clear of the numbers that shell scripts redirect, and of bash's own 255.
CHANNEL_FD = 240
COUNTERS_FD = 241

_REPLY_TIMEOUT_S = 60.0

Report = Literal[
    "first_step",
    "steps_hidden",  # the optimizer's step is compiled, so its hook no longer runs
    "raised",  # the script is ending with an exception or a non-zero status
    "handler",  # resil's signal handler was entered (with its "signals") or left (with none)
    "lightning_handler",  # Lightning's own SIGTERM handler was installed or removed
    "notice",  # resil's handler heard a notice
    "agreed_stop",  # a should_stop() returned True
    "template",  # here is a process to fork later workers from
    "remark",  # something for the user to read once, however many ranks say it
    "event",  # for the run's record
    "borrow",  # memory that outlives the worker; the reply goes to the channel that is attached
]


def link_identity(channel_fd: int) -> str:
    """What `LINK_VARIABLE` holds. A grandchild can inherit the variable without the descriptor,
    so the number alone might name one of its own files."""
    status = os.fstat(channel_fd)
    return f"{status.st_dev}:{status.st_ino}"


class Loan(NamedTuple):
    fds: list[int]
    last_error: str | None  # names the exception that ended the attempt before, if one did


class Link:
    def __init__(self) -> None:
        self._channel = Channel(CHANNEL_FD)
        self.counters = Counters(COUNTERS_FD)

    def tell(self, report: Report, /, fds: Sequence[int] = (), **fields: object) -> None:
        # A launcher that is gone takes the worker with it; that is no error of the script's.
        with suppress(OSError):
            self._channel.send(report, fds, **fields)

    def borrow_memory(self, purpose: str, count: int) -> Loan | None:
        """Files in memory. A later worker in our place gets the same ones for the same purpose."""
        ours, theirs = Channel.pair()
        self.tell("borrow", [theirs], purpose=purpose, count=count)
        os.close(theirs)
        with closing(ours), suppress(EOFError):
            if reply := ours.receive(_REPLY_TIMEOUT_S):
                return Loan(reply["fds"], reply["last_error"])
        _log.warning("the launcher gave no memory for snapshots within %g s", _REPLY_TIMEOUT_S)
        return None


@cache
def launcher_link() -> Link | None:
    """The link, or None when `resil launch` did not start this process."""
    with suppress(OSError):
        if os.environ.get(LINK_VARIABLE) == link_identity(CHANNEL_FD):
            return Link()
    return None


def record_event(event: str, **fields: object) -> None:
    """Add to the run's record from a worker: through the launcher, or else by itself."""
    if link := launcher_link():
        link.tell("event", name=event, fields=fields)
    elif run_dir := os.environ.get(RUN_DIR_VARIABLE):
        with closing(EventWriter(Path(run_dir), "worker")) as events:
            events.write(event, **fields)
