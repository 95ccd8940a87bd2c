import ctypes
import os
import signal

_PR_SET_PDEATHSIG = 1


def prctl(option: int, argument: int | bytes) -> None:
    value = ctypes.c_ulong(argument) if isinstance(argument, int) else argument
    zero = ctypes.c_ulong(0)
    if ctypes.CDLL(None, use_errno=True).prctl(option, value, zero, zero, zero):
        raise OSError(ctypes.get_errno(), f"prctl({option}) failed")


def die_with(parent: int, signum: int = signal.SIGKILL) -> None:
    prctl(_PR_SET_PDEATHSIG, signum)
    if os.getppid() != parent:  # it died before we asked
        os.kill(os.getpid(), signum)
