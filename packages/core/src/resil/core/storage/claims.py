"""A job's claim on a folder: a lock whose holder shows that it is alive.

An NFS server keeps a dead node's lock until that node's lease runs out. So a lock alone cannot tell
a second job, which should be refused at once, from an earlier life of this one. Where a lock
holds on one node only, each node that claims the folder shows its life in a file of its own.
"""

import logging
import os
import threading
import time
from contextlib import suppress
from pathlib import Path

from resil.core.system.files import take_lock
from resil.core.system.mounts import device_of, has_local_locks
from resil.core.text import format_duration, short_path

_log = logging.getLogger("resil.core")

LEASE_S = 150.0  # Linux's NFS server has a lease of 90 s, and may take a while to act on it.
_BEAT_S = 1.0
_EXIT_S = 2.0  # The last process of a killed job may live this long.

NODES = ".nodes"  # The folder of those files has the lock's name, and then this.

_open: set["Claim"] = set()


class Claim:
    def __init__(self, file: Path) -> None:
        """Raises OSError if the file cannot be opened for writing."""
        self.file, self.fd = file, os.open(file, os.O_RDWR | os.O_CREAT, 0o666)
        self._closed = threading.Event()
        self._beats: threading.Thread | None = None
        node = f"{os.uname().nodename}-{device_of(file)}"  # Each mount has locks of its own.
        self._mark = Path(f"{file}{NODES}", node) if has_local_locks(file) else None
        self._is_shared = False
        _open.add(self)

    def take(self, *, shared: bool = False) -> bool:
        """Return False if another job has it. Raises OSError where the file system has no locks."""
        if not (take_lock(self.fd, _EXIT_S, shared=shared) or self._outwait_a_dead_holder(shared)):
            return False
        self._is_shared = shared
        if self._beats:
            return True
        self._leave_a_mark()  # Of two nodes that come at once, at least one then sees the other.
        self._beats = threading.Thread(target=self._beat, name="resil-claim", daemon=True)
        self._beats.start()
        return shared or not self._is_held_on_another_node()

    @property
    def is_lost(self) -> bool:
        """Whether another node has taken this job for dead, as when it was suspended."""
        return bool(self._mark and self._beats and not self._mark.exists() and self.file.exists())

    def close(self) -> None:
        if self in _open:
            _open.remove(self)
            self._closed.set()
            if self._mark and self._beats:
                self._beats.join(_EXIT_S)
                with suppress(OSError):
                    self._mark.unlink()
                    self._mark.parent.rmdir()
            os.close(self.fd)

    def _leave_a_mark(self) -> None:
        if self._mark:
            self._mark.parent.mkdir(exist_ok=True)
            self._mark.touch()

    def _is_held_on_another_node(self) -> bool:
        beats = self._beats_of_other_nodes()
        for _ in range(2):  # In the first round, a killed job's last process may still be there.
            if not beats:
                return False
            time.sleep(_EXIT_S + _BEAT_S / 2)
            earlier, beats = beats, self._beats_of_other_nodes()
            for mark in [mark for mark in beats if beats[mark] == earlier.get(mark)]:
                mark.unlink(missing_ok=True)
                del beats[mark]
        return bool(beats)

    def _beats_of_other_nodes(self) -> dict[Path, int]:
        beats = {}
        for mark in set(self._mark.parent.iterdir()) - {self._mark} if self._mark else ():
            with suppress(FileNotFoundError):
                beats[mark] = _last_beat(mark)
        return beats

    def _outwait_a_dead_holder(self, shared: bool) -> bool:
        last_beat, deadline = _last_beat(self.file), time.monotonic() + LEASE_S
        if (is_ours := self._wait(last_beat, time.monotonic() + 3 * _BEAT_S, shared)) is None:
            _log.warning(
                "%s is locked by a process that shows no sign of life; waiting up to %s, as NFS "
                "keeps a dead node's locks for a while",
                short_path(self.file.parent),
                format_duration(LEASE_S),
            )
            is_ours = self._wait(last_beat, deadline, shared)
        return bool(is_ours)

    def _wait(self, last_beat: int, until: float, shared: bool) -> bool | None:
        while time.monotonic() < until:
            if take_lock(self.fd, _BEAT_S / 4, shared=shared):
                return True
            if _last_beat(self.file) != last_beat:
                return False
        return None

    def _beat(self) -> None:
        while not self._closed.wait(_BEAT_S):
            with suppress(OSError):
                os.utime(self.file)
                if self._is_shared or not self.is_lost:  # Others on this node may share the mark.
                    self._leave_a_mark()


def _last_beat(path: Path) -> int:
    with path.open("rb") as file:  # Opening it makes NFS ask the server, and not a cache.
        return os.fstat(file.fileno()).st_mtime_ns


def is_claimed_here(file: Path) -> bool:
    return any(claim.file == file for claim in _open)


def _close_in_fork() -> None:
    """A child would go on holding the locks after this process has died."""
    while _open:
        os.close(_open.pop().fd)


os.register_at_fork(after_in_child=_close_in_fork)
