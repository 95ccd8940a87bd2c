"""The errors and exit statuses that users see."""

from enum import IntEnum


class ResilError(Exception):
    """Base of resil's own errors. The message is written to be shown without a traceback."""


class UsageError(ResilError, ValueError):
    """The input is wrong, and nothing was started."""


class ExitStatus(IntEnum):
    """Statuses with a fixed meaning. Any other is that of a failure's root cause."""

    FINISHED = 0
    USAGE = 2
    STOPPED = 75  # EX_TEMPFAIL in sysexits.h: "try again later"
    INTERRUPTED = 130
