"""A worker's link to its launcher: two inherited descriptors, named in the environment."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Literal

from resil.core._pulse import Pulse
from resil.core._wire import Wire

RUN_DIR_VARIABLE = "RESIL_RUN_DIR"
LINK_VARIABLE = "RESIL_LINK"

# Clear of the numbers that shell scripts redirect, and of bash's own 255.
CHANNEL_FD = 240
PULSE_FD = 241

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
]


def link_identity(channel_fd: int) -> str:
    """What `LINK_VARIABLE` holds. A grandchild can inherit the variable without the descriptor,
    so the number alone might name one of its own files."""
    status = os.fstat(channel_fd)
    return f"{status.st_dev}:{status.st_ino}"


class Link:
    def __init__(self) -> None:
        self._channel = Wire(CHANNEL_FD)
        self.pulse = Pulse(PULSE_FD)

    def tell(self, report: Report, /, fds: Sequence[int] = (), **fields: object) -> None:
        # A launcher that is gone takes the worker with it; that is no error of the script's.
        with suppress(OSError):
            self._channel.send(report, fds, **fields)


@cache
def launcher_link() -> Link | None:
    """The link, or None when `resil launch` did not start this process."""
    with suppress(OSError):
        if os.environ.get(LINK_VARIABLE) == link_identity(CHANNEL_FD):
            return Link()
    return None
