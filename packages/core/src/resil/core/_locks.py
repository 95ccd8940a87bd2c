"""Locks on files, which NFS, Lustre and GPFS honour across machines.

They belong to the open file and not to the process. So a script that reads the file does not drop
one, and a child that inherits the descriptor keeps it when its parent dies.
"""

import fcntl
import os
import struct
import time

_POLL_S = 0.05


def take_lock(fd: int, wait_s: float = 0.0, *, shared: bool = False) -> bool:
    """False if another still holds it. Raises OSError where the file system has no locks."""
    deadline = time.monotonic() + wait_s
    while True:
        try:
            fcntl.fcntl(
                fd, fcntl.F_OFD_SETLK, _whole_file(fcntl.F_RDLCK if shared else fcntl.F_WRLCK)
            )
            return True
        except (BlockingIOError, PermissionError):
            if time.monotonic() >= deadline:
                return False
            time.sleep(_POLL_S)


def is_locked(path: str | os.PathLike[str]) -> bool:
    try:
        with open(path, "rb") as file:
            answer = fcntl.fcntl(file, fcntl.F_OFD_GETLK, _whole_file(fcntl.F_WRLCK))
    except FileNotFoundError:
        return False
    return bool(struct.unpack_from("h", answer)[0] != fcntl.F_UNLCK)


def _whole_file(kind: int) -> bytes:
    return struct.pack("hhqqi4x", kind, os.SEEK_SET, 0, 0, 0)
