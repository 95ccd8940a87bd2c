from enum import IntEnum


class ExitStatus(IntEnum):
    """Statuses with a fixed meaning. Any other is that of a failure's root cause."""

    FINISHED = 0
    USAGE = 2
    STOPPED = 75  # EX_TEMPFAIL in sysexits.h: "try again later"
    INTERRUPTED = 130


def shell_status(returncode: int) -> int:
    """Turn `subprocess`'s -N for death by signal N into a shell's 128+N."""
    return 128 - returncode if returncode < 0 else returncode
