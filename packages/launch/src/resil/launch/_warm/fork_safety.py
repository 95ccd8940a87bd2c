"""What a process can hold that a fork of it would lose, or share with its other forks."""

import fcntl
import os
import signal
import stat
import sys
from collections.abc import Collection
from contextlib import suppress

from resil.core.system import proc

_HARMLESS_THREADS = {"jemalloc_bg_thd"}  # pyarrow starts it, and works without it.


class ForkSafety:
    """Compares the process as it is now with how it was before the script began."""

    def __init__(self) -> None:
        self._inherited_fds = set(_open_fds())
        self._inherited_memory = _shared_memory()

    def find(self, our_fds: Collection[int]) -> str | None:
        """Describe the first hazard, in words that can follow "this line"."""
        cuda = sys.modules.get("torch.cuda")
        dist = sys.modules.get("torch.distributed")
        if cuda and cuda.is_initialized():
            return "starts CUDA"
        if dist and dist.is_available() and dist.is_initialized():
            return "starts a process group"
        threading = sys.modules.get("threading")
        if threading and threading.active_count() > 1:
            return f"starts a thread ({threading.enumerate()[-1].name})"
        if _has_children():
            return "starts a process"
        if signal.getitimer(signal.ITIMER_REAL)[0]:
            return "sets an alarm"
        if _shared_memory() - self._inherited_memory:
            return "makes shared memory"
        for fd, name in self._new_fds(our_fds).items():
            if name == "/dev/nvidia-uvm":  # NVML opens the other device files, harmlessly.
                return "starts CUDA"
            if not (_is_read_only_file(fd) or _is_shareable(fd)):
                return f"keeps {name} open"
        return None

    def read_positions(self, our_fds: Collection[int]) -> dict[int, int]:
        """Return the position in each file that the imports hold open for reading."""
        readers = filter(_is_read_only_file, self._new_fds(our_fds))
        return {fd: os.lseek(fd, 0, os.SEEK_CUR) for fd in readers}

    def open_files(self, our_fds: Collection[int]) -> list[str]:
        return [name for name in self._new_fds(our_fds).values() if name.startswith("/")]

    def has_logs_open(self, our_fds: Collection[int]) -> bool:
        return not all(map(_is_read_only_file, self._new_fds(our_fds)))

    def _new_fds(self, our_fds: Collection[int]) -> dict[int, str]:
        known = {*self._inherited_fds, *our_fds}
        return {fd: name for fd, name in _open_fds().items() if fd not in known}


def reopen(read_positions: dict[int, int]) -> None:
    """Give a forked worker file positions of its own, as a fork shares them."""
    for fd, position in read_positions.items():
        own = os.open(f"/proc/self/fd/{fd}", os.O_RDONLY)
        os.lseek(own, position, os.SEEK_SET)
        os.dup2(own, fd, inheritable=os.get_inheritable(fd))
        os.close(own)


def native_threads() -> dict[str, str]:
    """Name the other threads by id. Ask just after a fork, for which OpenBLAS ends its pool."""
    others = (tid for tid in os.listdir("/proc/self/task") if tid != str(os.getpid()))
    names = {tid: proc.read(f"self/task/{tid}/comm").strip() for tid in others}
    return {tid: name for tid, name in names.items() if name and name not in _HARMLESS_THREADS}


def _open_fds() -> dict[int, str]:
    names = {}
    for fd in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):  # The listing's own descriptor is gone by now.
            names[int(fd)] = os.readlink(f"/proc/self/fd/{fd}")
    return names


def _is_read_only_file(fd: int) -> bool:
    mode = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
    return mode == os.O_RDONLY and stat.S_ISREG(os.fstat(fd).st_mode)


def _is_shareable(fd: int) -> bool:
    """Devices, logs in append mode and copies of stdout have no position to get wrong."""
    status = os.fstat(fd)
    return (
        stat.S_ISCHR(status.st_mode)
        or bool(fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_APPEND)
        or any(os.path.samestat(status, os.fstat(stream)) for stream in (1, 2))
    )


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _shared_memory() -> set[str]:
    return {line for line in proc.read("self/maps").splitlines() if " rw-s " in line}
