"""Write logs in such a way that a disk which is full, gone or stuck never holds up training."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from resil.core.system.files import open_private

_log = logging.getLogger("resil.core")

Result = TypeVar("Result")
STALL_S = 2.0
LOG_BYTES = 100_000_000
_BUFFER_BYTES = 8 << 20
_stuck: list[threading.Thread] = []  # These have run past STALL_S in one call to the disk.
_has_warned_of_a_stall = threading.Event()


def unless_stalled(
    action: Callable[[], Result], path: Path, limit_s: float = STALL_S
) -> Result | None:
    """Do something on the disk. Returns None if that raises OSError, or if the disk is stuck."""
    results: list[Result] = []

    def act() -> None:
        with suppress(OSError):
            results.append(action())

    _stuck[:] = [thread for thread in _stuck if thread.is_alive()]
    if not _stuck:
        thread = threading.Thread(target=act, name="resil-disk", daemon=True)
        thread.start()
        thread.join(limit_s)
        if thread.is_alive():
            _stuck.append(thread)
            _warn_of_a_stall(path, limit_s)
    return results[0] if results else None


class Appender:
    """A log file that a thread writes. When there is trouble it warns once, and keeps trying.

    At `limit` bytes the file gets the suffix ".1", in place of an older one, and a new one begins.
    """

    def __init__(self, path: Path, limit: int | None = None) -> None:
        self.path, self._limit = path, limit
        self._fd: int | None = None
        self._warned = self._closing = False
        self._changed = threading.Condition()
        self._waiting = bytearray()
        self._busy_since: float | None = None  # It is None while all has been written.
        self._thread: threading.Thread | None = None

    def write(self, data: bytes) -> None:
        """Keep pace with a disk that is slow, but drop the data for one that has stalled."""
        with self._changed:
            if not self._thread:
                self._busy_since = time.monotonic()
                self._thread = threading.Thread(target=self._pump, name="resil-log", daemon=True)
                self._thread.start()
            has_room = self._wait_for_disk(lambda: len(self._waiting) < _BUFFER_BYTES)
            if has_room and data:
                self._waiting += data
                self._busy_since = self._busy_since or time.monotonic()
                self._changed.notify_all()
        if not has_room:
            _warn_of_a_stall(self.path)

    def flush(self) -> None:
        with self._changed:
            in_time = not self._thread or self._wait_for_disk(lambda: self._busy_since is None)
        if not in_time:
            _warn_of_a_stall(self.path)

    def close(self) -> None:
        with self._changed:
            if not self._closing:
                self._closing, self._busy_since = True, self._busy_since or time.monotonic()
                self._changed.notify_all()
        self.flush()

    def _wait_for_disk(self, done: Callable[[], bool]) -> bool:
        while not done():
            wait_s = (self._busy_since or 0) + STALL_S - time.monotonic()
            if wait_s <= 0 or threading.current_thread() is self._thread:
                return False
            due_at = time.monotonic() + wait_s
            self._changed.wait(wait_s)
            if self._busy_since and time.monotonic() > due_at + 1:
                self._busy_since = time.monotonic()  # The whole process was suspended.
        return True

    def _pump(self) -> None:
        data = b""
        while True:
            self._append(data)
            with self._changed:
                if not (self._waiting or self._closing):
                    self._busy_since = None
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: self._waiting or self._closing)
                data, self._busy_since = bytes(self._waiting), time.monotonic()
                self._waiting.clear()
                self._changed.notify_all()
            if not data:
                break
        self._close_file()
        with self._changed:
            self._busy_since = None
            self._changed.notify_all()

    def _append(self, data: bytes) -> None:
        try:
            if self._fd is not None and self._limit and os.fstat(self._fd).st_size >= self._limit:
                self._close_file()
                self.path.replace(f"{self.path}.1")
            if self._fd is None:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                self._fd = open_private(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
            while data:
                data = data[os.write(self._fd, data) :]
        except OSError as error:
            if not self._warned:
                self._warned = True
                _log.warning("cannot write %s (%s); training goes on", self.path, error.strerror)

    def _close_file(self) -> None:
        fd, self._fd = self._fd, None
        try:
            if fd is not None:
                os.close(fd)
        except OSError as error:  # NFS reports a failed write only now.
            _log.warning("cannot write %s (%s)", self.path, error.strerror)


def _warn_of_a_stall(path: Path, waited_s: float = STALL_S) -> None:
    if not _has_warned_of_a_stall.is_set():
        _has_warned_of_a_stall.set()
        problem = f"waited {waited_s:g} s for the disk to write {path}"
        _log.warning("%s; training goes on, and logs are dropped while it is stuck", problem)
