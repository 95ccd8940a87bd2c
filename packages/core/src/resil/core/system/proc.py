"""What /proc says about processes.

psutil would do some of this, but the reaper runs without site-packages, and a worker's interpreter
(`PYTHON_EXEC`) may not have it.
"""

import glob
import os
from contextlib import suppress
from typing import NamedTuple

_READ_CALLS = {"x86_64": "0", "aarch64": "63", "ppc64le": "3"}


def read(path: str) -> str:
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
    has_terminal: bool
    start_ticks: int  # With the pid, this tells it from any later process.


def process(pid: int) -> Process | None:
    fields = read(f"{pid}/stat").rpartition(")")[2].split()  # A name can hold a ")".
    if not fields:
        return None
    return Process(
        pid=pid,
        state=fields[0],
        parent=int(fields[1]),
        group=int(fields[2]),
        cpu_s=(int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK"),
        resident_bytes=int(fields[21]) * os.sysconf("SC_PAGE_SIZE"),
        has_terminal=fields[4] != "0",
        start_ticks=int(fields[19]),
    )


def processes() -> list[Process]:
    found = (process(int(entry)) for entry in os.listdir("/proc") if entry.isdecimal())
    return [member for member in found if member]


def family(pid: int) -> list[Process]:
    """List a process, and the descendants of its main thread where the kernel shows them."""
    below = map(int, read(f"{pid}/task/{pid}/children").split())
    found = process(pid)
    return [found, *(member for child in below for member in family(child))] if found else []


def children(pid: int) -> list[int]:
    """List the children of any of a process's threads."""
    listings = glob.glob(f"{pid}/task/*/children", root_dir="/proc")
    if not listings:
        return [other.pid for other in processes() if other.parent == pid]
    return [int(child) for listing in listings for child in read(listing).split()]


def is_alive(pid: int) -> bool:
    found = process(pid)
    return found is not None and found.state != "Z"


def program(pid: int) -> str:
    return os.path.basename(read_link(f"{pid}/exe") or "")


def io_bytes(pid: int) -> int:
    """Count the bytes that a process has read and written so far, through any kind of file."""
    counts = dict(line.split(": ") for line in read(f"{pid}/io").splitlines())
    return int(counts.get("rchar", 0)) + int(counts.get("wchar", 0))


def reads_stdin(pid: int) -> bool:
    """Whether the process is blocked in `read` on descriptor 0."""
    return read(f"{pid}/syscall").split()[:2] == [_READ_CALLS.get(os.uname().machine), "0x0"]


def catches(pid: int, signum: int) -> bool:
    return _is_in_set(pid, "SigCgt", signum)


def has_pending(pid: int, signum: int) -> bool:
    """Whether a process that has the signal blocked has been sent it."""
    return _is_in_set(pid, "ShdPnd", signum)


def _is_in_set(pid: int, name: str, signum: int) -> bool:
    for line in read(f"{pid}/status").splitlines():
        if line.startswith(f"{name}:"):
            return bool(int(line.split()[1], 16) >> (signum - 1) & 1)
    return False
