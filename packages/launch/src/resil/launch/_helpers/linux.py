"""The few process controls that the standard library lacks."""

import ctypes
import fcntl
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

from resil.core.ipc.link import COUNTERS_FD
from resil.core.system import proc
from resil.core.system.processes import prctl

LIFELINE_FD = COUNTERS_FD + 2
_FORK_PATIENCE_S = 10.0
_SIGSET_BYTES = 128
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Become the parent of every descendant whose own parent dies, whatever its session."""
    prctl(_PR_SET_CHILD_SUBREAPER, 1)


def fork() -> int:
    """A limit on processes is often reached only for a moment, while an attempt's are dying."""
    deadline = time.monotonic() + _FORK_PATIENCE_S
    while True:
        try:
            return os.fork()
        except BlockingIOError as error:
            if time.monotonic() > deadline:
                reason = f"no process could be started for {_FORK_PATIENCE_S:g} s; see ulimit -u"
                raise OSError(error.errno, reason) from None
            time.sleep(0.05)


def hold_lifeline(read_fd: int) -> None:
    """Have the kernel kill our whole process group once the pipe's other end is closed.

    Unlike a parent's death signal, this reaches what the script has started too. Each group needs
    a pipe of its own, as older kernels send the signal whenever any end of a pipe is closed.
    """
    fd = os.dup2(read_fd, LIFELINE_FD)
    os.close(read_fd)
    fcntl.fcntl(fd, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_ASYNC)


def child_exits() -> int:
    """Return a descriptor that can be read once a child has ended. Block SIGCHLD first."""
    libc = ctypes.CDLL(None, use_errno=True)
    mask = ctypes.create_string_buffer(_SIGSET_BYTES)
    libc.sigaddset(mask, int(signal.SIGCHLD))
    if (fd := libc.signalfd(-1, mask, os.O_NONBLOCK | os.O_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(fd)


def rename_process(name: str) -> str:
    """Set the name that `top` shows, and return the old one."""
    old = proc.read("self/comm").strip()
    prctl(_PR_SET_NAME, name.encode())
    return old


@contextmanager
def signals_blocked() -> Iterator[None]:
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def signal_main_thread(pid: int, signum: int) -> None:
    libc = ctypes.CDLL(None)
    if hasattr(libc, "tgkill"):
        libc.tgkill(pid, pid, int(signum))
    else:  # glibc before 2.30 lacks it, but the kernel prefers the main thread anyway.
        os.kill(pid, signum)
