"""A job's claim on a folder: a lock whose holder shows that it is alive.

An NFS server keeps a dead node's lock until that node's lease runs out. So a lock alone cannot tell
a second job, which should be refused at once, from an earlier life of this one.
"""

import logging
import os
import threading
import time
from contextlib import suppress
from pathlib import Path

from resil.core.system.files import take_lock
from resil.core.text import format_duration, short_path

_log = logging.getLogger("resil.core")

LEASE_S = 150.0  # Linux's NFS server has a lease of 90 s, and may take a while to act on it.
_BEAT_S = 1.0
_EXIT_S = 2.0  # The last process of a killed job may live this long.

_open: set["Claim"] = set()


class Claim:
    def __init__(self, file: Path) -> None:
        """Raises OSError if the file cannot be opened for writing."""
        self.file, self.fd = file, os.open(file, os.O_RDWR | os.O_CREAT, 0o666)
        self._closed = threading.Event()
        self._beats: threading.Thread | None = None
        _open.add(self)

    def take(self, *, shared: bool = False) -> bool:
        """Return False if another job has it. Raises OSError where the file system has no locks."""
        if not (take_lock(self.fd, _EXIT_S, shared=shared) or self._outwait_a_dead_holder(shared)):
            return False
        if not self._beats:
            self._beats = threading.Thread(target=self._beat, name="resil-claim", daemon=True)
            self._beats.start()
        return True

    def close(self) -> None:
        if self in _open:
            _open.remove(self)
            self._closed.set()
            os.close(self.fd)

    def _outwait_a_dead_holder(self, shared: bool) -> bool:
        last_beat, deadline = self._last_beat(), time.monotonic() + LEASE_S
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
            if self._last_beat() != last_beat:
                return False
        return None

    def _last_beat(self) -> int:
        with self.file.open("rb") as file:  # Opening it makes NFS ask the server, and not a cache.
            return os.fstat(file.fileno()).st_mtime_ns

    def _beat(self) -> None:
        while not self._closed.wait(_BEAT_S):
            with suppress(OSError):
                os.utime(self.file)


def is_claimed_here(file: Path) -> bool:
    return any(claim.file == file for claim in _open)


def _close_in_fork() -> None:
    """A child would go on holding the locks after this process has died."""
    while _open:
        os.close(_open.pop().fd)


os.register_at_fork(after_in_child=_close_in_fork)
