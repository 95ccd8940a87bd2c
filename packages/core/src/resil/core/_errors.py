"""The errors and exit statuses that users see."""

from enum import IntEnum
from typing import Any


class ResilError(Exception):
    """The base of resil's own errors. The message is written to be shown without a traceback."""


class UsageError(ResilError, ValueError):
    """The input is wrong, and nothing was started."""


class SettingsChangedError(ResilError):
    """A run's settings have been edited in a way that its resume would undo."""


class NonFiniteError(ResilError):
    """A parameter or an optimizer's tensor is no longer finite, and the run must not go on."""


class ExitStatus(IntEnum):
    """The exit statuses that have a fixed meaning. Any other comes from a failure's root cause."""

    FINISHED = 0
    USAGE = 2
    STOPPED = 75  # This is EX_TEMPFAIL in sysexits.h, which means "try again later".
    INTERRUPTED = 130


def exit_details(error: BaseException | None) -> tuple[Any, Any, Any]:
    """Return the arguments for `__exit__`. Without its traceback, the error would lose that."""
    return (type(error), error, error.__traceback__) if error else (None, None, None)
