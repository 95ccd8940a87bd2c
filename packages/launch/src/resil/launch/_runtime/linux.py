"""The few process controls that the standard library lacks."""

import ctypes
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from resil.core.processes import prctl

_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Become the parent of every descendant whose own parent dies, whatever its session."""
    prctl(_PR_SET_CHILD_SUBREAPER, 1)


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


def own_children() -> list[int]:
    """List the children of this single-threaded process, zombies included."""
    pid = os.getpid()
    listing = f"{pid}/task/{pid}/children"
    if os.path.exists(f"/proc/{listing}"):  # This kernel option is far quicker than a search.
        return [int(child) for child in read_proc(listing).split()]
    return [each.pid for each in processes() if each.parent == pid]


def family(pid: int) -> list[Process]:
    """List a process, and the descendants of its main thread where the kernel shows them."""
    children = map(int, read_proc(f"{pid}/task/{pid}/children").split())
    found = process(pid)
    return [found, *(each for child in children for each in family(child))] if found else []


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


def catches(pid: int, signum: int) -> bool:
    for line in read_proc(f"{pid}/status").splitlines():
        if line.startswith("SigCgt:"):
            return bool(int(line.split()[1], 16) >> (signum - 1) & 1)
    return False
