"""The few process controls that the standard library lacks."""

import ctypes
import fcntl
import glob
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from resil.core.ipc.link import COUNTERS_FD
from resil.core.processes import prctl

LIFELINE_FD = COUNTERS_FD + 2
_FORK_PATIENCE_S = 10.0
_READ_CALLS = {"x86_64": "0", "aarch64": "63", "ppc64le": "3"}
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
    libc, mask = ctypes.CDLL(None, use_errno=True), ctypes.create_string_buffer(_SIGSET_BYTES)
    libc.sigaddset(mask, int(signal.SIGCHLD))
    if (fd := libc.signalfd(-1, mask, os.O_NONBLOCK | os.O_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(fd)


def rename_process(name: str) -> str:
    """Set the name that `top` shows, and return the old one."""
    old = read_proc("self/comm").strip()
    prctl(_PR_SET_NAME, name.encode())
    return old


@contextmanager
def signals_blocked() -> Iterator[None]:
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def read_proc(path: str) -> str:
    """Read a file under /proc. The text is empty if its process has gone."""
    with suppress(OSError), open(f"/proc/{path}", errors="replace") as file:
        return file.read()
    return ""


def read_link(path: str) -> str | None:
    with suppress(OSError):
        return os.readlink(f"/proc/{path}")
    return None


class Process(NamedTuple):
    pid: int
    state: str
    parent: int
    group: int
    cpu_s: float
    resident_bytes: int


def process(pid: int) -> Process | None:
    fields = read_proc(f"{pid}/stat").rpartition(")")[2].split()  # A name can hold a ")".
    if not fields:
        return None
    cpu_s = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    resident_bytes = int(fields[21]) * os.sysconf("SC_PAGE_SIZE")
    return Process(pid, fields[0], int(fields[1]), int(fields[2]), cpu_s, resident_bytes)


def processes() -> list[Process]:
    found = (process(int(entry)) for entry in os.listdir("/proc") if entry.isdecimal())
    return [each for each in found if each]


def family(pid: int) -> list[Process]:
    """List a process, and the descendants of its main thread where the kernel shows them."""
    below = map(int, read_proc(f"{pid}/task/{pid}/children").split())
    found = process(pid)
    return [found, *(each for child in below for each in family(child))] if found else []


def children(pid: int) -> list[int]:
    """List the children of any of a process's threads."""
    listings = glob.glob(f"{pid}/task/*/children", root_dir="/proc")
    if not listings:
        return [each.pid for each in processes() if each.parent == pid]
    return [int(child) for listing in listings for child in read_proc(listing).split()]


def is_alive(pid: int) -> bool:
    found = process(pid)
    return found is not None and found.state != "Z"


def program(pid: int) -> str:
    return os.path.basename(read_link(f"{pid}/exe") or "")


def io_bytes(pid: int) -> int:
    """Count the bytes that a process has read and written so far, through any kind of file."""
    counts = dict(line.split(": ") for line in read_proc(f"{pid}/io").splitlines())
    return int(counts.get("rchar", 0)) + int(counts.get("wchar", 0))


def signal_main_thread(pid: int, signum: int) -> None:
    libc = ctypes.CDLL(None)
    if hasattr(libc, "tgkill"):
        libc.tgkill(pid, pid, int(signum))
    else:  # glibc before 2.30 lacks it, but the kernel prefers the main thread anyway.
        os.kill(pid, signum)


def reads_stdin(pid: int) -> bool:
    """Whether the process is blocked in `read` on descriptor 0."""
    return read_proc(f"{pid}/syscall").split()[:2] == [_READ_CALLS.get(os.uname().machine), "0x0"]


def catches(pid: int, signum: int) -> bool:
    for line in read_proc(f"{pid}/status").splitlines():
        if line.startswith("SigCgt:"):
            return bool(int(line.split()[1], 16) >> (signum - 1) & 1)
    return False
