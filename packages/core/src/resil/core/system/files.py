"""Files that stay whole through a crash: atomic writes, locks and logs."""

import fcntl
import os
import shutil
import stat
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from resil.core.system.mounts import is_in_a_bucket

_POLL_S = 0.05
_MFD_CLOEXEC = 1


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a path to write; on success it replaces `target` durably, in one step.

    The draft lies beside the target, because a rename is atomic only within one file system.
    """
    draft = target.with_name(f".{target.name}.{os.urandom(4).hex()}.partial")
    try:
        yield draft
        if is_in_a_bucket(target):  # Where the rename fails, the copy appears only when whole.
            shutil.move(draft, target, shutil.copyfile)
        else:
            commit(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def commit(draft: Path, target: Path) -> None:
    """Rename so that a crash, even of the machine, leaves the old target or the whole new one."""
    sync(draft)
    os.replace(draft, target)
    sync(target.parent)


def sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def sync_tree(path: Path) -> None:
    """Make a file or a folder that someone else wrote durable, with its name."""
    for entry in (*path.rglob("*"), path, path.parent):
        sync(entry)


def take_lock(fd: int, wait_s: float = 0.0, *, shared: bool = False) -> bool:
    """Lock a file across machines, and return False if another process still holds the lock.

    The lock belongs to the open file, so a script that reads the file does not drop it, and a child
    that inherits the descriptor keeps it. Raises OSError where the file system has no locks.
    """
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


def is_shared(folder: Path) -> bool:
    """Whether its group can write it and inherits what is made in it, as after chmod g+rws."""
    wanted = stat.S_ISGID | stat.S_IWGRP
    return folder.stat().st_mode & wanted == wanted


def make_private_folder(folder: Path) -> None:
    """Make a folder for state, which may hold secrets. One that exists keeps its mode.

    Only its owner can enter it, or the group too if it is inside a folder that is shared.
    """
    folder.parent.mkdir(parents=True, exist_ok=True)
    folder.mkdir(0o770 if _inherits_sharing(folder.parent) else 0o700, exist_ok=True)


def open_private(path: str | os.PathLike[str], flags: int) -> int:
    """Open a file. A new one is as private as a folder from `make_private_folder`."""
    return os.open(path, flags, 0o660 if _inherits_sharing(Path(path).parent) else 0o600)


def _inherits_sharing(folder: Path) -> bool:
    """A folder inside a shared one inherits its group, though the umask may forbid it to write."""
    for ancestor in (folder, *folder.absolute().parents):
        if is_shared(ancestor):
            return True
        if not ancestor.stat().st_mode & stat.S_ISGID:
            break
    return False


def hide_from_git(folder: str | os.PathLike[str]) -> None:
    with open(os.path.join(folder, ".gitignore"), "w") as file:
        file.write("*\n")


def anonymous_file(name: str) -> int:
    """A descriptor for a file in memory that has no path, and so cannot be left behind."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    import ctypes  # conda's and uv's Pythons are built against a glibc that lacks the call.

    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd
