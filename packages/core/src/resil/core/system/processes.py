"""Signals, exit statuses, and tying one process's life to another's."""

import ctypes
import os
import signal

from resil.core._errors import UsageError

NOTICE_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_PR_SET_PDEATHSIG = 1


def catchable_signal(value: int | str) -> signal.Signals:
    """Read a signal given as 15, "15", "term" or "SIGTERM"; refuse one that has no handler."""
    text = str(int(value)) if isinstance(value, int) else str(value).strip().upper()
    try:
        name = "SIG" + text.removeprefix("SIG")
        found = signal.Signals(int(text)) if text.isdecimal() else signal.Signals[name]
    except (KeyError, ValueError):
        raise UsageError(f"{value!r} is not a signal; use a name such as SIGTERM") from None
    if found in (signal.SIGKILL, signal.SIGSTOP):
        raise UsageError(f"{found.name} cannot be caught; use one that can, such as SIGTERM")
    return found


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def prctl(option: int, argument: int | bytes) -> None:
    value = ctypes.c_ulong(argument) if isinstance(argument, int) else argument
    zero = ctypes.c_ulong(0)
    if ctypes.CDLL(None, use_errno=True).prctl(option, value, zero, zero, zero):
        raise OSError(ctypes.get_errno(), f"prctl({option}) failed")


def die_with(parent: int, signum: int = signal.SIGKILL) -> None:
    prctl(_PR_SET_PDEATHSIG, signum)
    if os.getppid() != parent:  # The parent died before we asked.
        os.kill(os.getpid(), signum)


def shell_status(returncode: int) -> int:
    """Turn `subprocess`'s -N for death by signal N into a shell's 128+N."""
    return 128 - returncode if returncode < 0 else returncode
