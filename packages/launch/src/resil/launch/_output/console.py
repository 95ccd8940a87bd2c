"""The launcher's stdout and stderr, written from a thread so that no reader can block it."""

import logging
import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import cache

from resil.core.masking import mask_urls

_BUFFER_BYTES = 8 << 20
_CHUNK_BYTES = 4096  # It is small, so that a slow reader can be told from a stalled one.
_STALL_S = 2.0


class Console:
    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._changed = threading.Condition()
        self._chunks: deque[bytes] = deque()
        self._buffered = 0
        self._dropped = 0
        self._moved_at = 0.0
        self._at_line_start = True
        self._closed = False
        threading.Thread(target=self._pump, name=f"resil-console-{fd}", daemon=True).start()

    def write_output(self, data: bytes) -> None:
        """Keep pace with a reader that is slow, but drop output for one that has stalled."""
        with self._changed:
            if not self._wait_for_reader(lambda: self._buffered < _BUFFER_BYTES):
                self._dropped += len(data)
                return
            if dropped := self._dropped:
                self._dropped = 0
                self.write_line(f"[resil] {dropped} bytes were not read in time; see the logs")
            self._enqueue(data)

    def write_line(self, text: str) -> None:
        """Write a message without waiting, and never into the middle of a progress bar."""
        with self._changed:
            line = f"{text}\n" if self._at_line_start else f"\n{text}\n"
            self._enqueue(line.encode(errors="backslashreplace"))

    def flush(self, stall_s: float = _STALL_S) -> bool:
        """Wait for all output to be read. Return False if the reader stalls for `stall_s`."""
        with self._changed:
            return self._wait_for_reader(lambda: not self._buffered, max(stall_s, _STALL_S))

    def _wait_for_reader(self, done: Callable[[], bool], stall_s: float = _STALL_S) -> bool:
        while not done():
            wait_s = self._moved_at + stall_s - time.monotonic()
            if wait_s <= 0:
                return False
            self._changed.wait(wait_s)
        return True

    def _enqueue(self, data: bytes) -> None:
        if self._closed or not data:
            return
        if not self._buffered:
            self._moved_at = time.monotonic()
        self._chunks.extend(data[i : i + _CHUNK_BYTES] for i in range(0, len(data), _CHUNK_BYTES))
        self._buffered += len(data)
        self._at_line_start = data.endswith(b"\n")
        self._changed.notify_all()

    def _pump(self) -> None:
        while not self._closed:
            with self._changed:
                self._changed.wait_for(lambda: self._chunks)
                chunk = self._chunks.popleft()
            delivered = self._deliver(chunk)
            with self._changed:
                self._moved_at = time.monotonic()
                self._buffered -= len(chunk)
                if not delivered:
                    self._closed, self._buffered = True, 0
                    self._chunks.clear()
                self._changed.notify_all()

    def _deliver(self, chunk: bytes) -> bool:
        while chunk:
            try:
                chunk = chunk[os.write(self.fd, chunk) :]
            except BlockingIOError:  # Another process made the descriptor non-blocking.
                select.select([], [self.fd], [])
            except OSError:
                return False
        return True


_console_of = cache(Console)


def console(fd: int) -> Console:
    """Return the console of descriptor 1 or 2. If they are one file they share it, to keep
    order."""
    return _console_of(1 if fd == 2 and os.path.sameopenfile(1, 2) else fd)


class ConsoleHandler(logging.Handler):
    """Shows log records on stderr, in order with the workers' output and without ever blocking."""

    def emit(self, record: logging.LogRecord) -> None:
        console(2).write_line(f"[resil] {mask_urls(self.format(record))}")

    def flush(self) -> None:
        console(2).flush()
