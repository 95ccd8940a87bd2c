class ResilError(Exception):
    """Base of resil's own errors. The message is written to be shown without a traceback."""


class UsageError(ResilError, ValueError):
    """The input is wrong, and nothing was started."""
