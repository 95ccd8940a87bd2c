"""Carry the containers' output to the console and the logs, in a thread of its own."""

import fcntl
import logging
import os
import re
import selectors
import termios
import threading
import time
import tty
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from resil.core.system.logs import LOG_BYTES, Appender
from resil.launch._output.console import Console
from resil.launch._output.routes import Route
from resil.launch._spec.status import NCCL_VERDICT

_log = logging.getLogger("resil.launch")

_READ_BYTES = 1 << 16
_TAIL_BYTES = 1 << 14
# An unbuffered print writes its newline separately. Waiting this long for it keeps the ranks'
# lines apart, and still shows a prompt or a progress bar at once to the eye.
_HOLD_S = 0.02
_DRAIN_TIMEOUT_S = 3.0
_DRAIN_READS = 32  # This is more than a pipe holds, yet a live writer cannot keep it going.
# torch's store wants a name for its own log lines, and warns in each process if DNS has none for
# the address. Nothing depends on that name, so the warning goes to the log files only.
_HOST_NAME_WARNING = re.compile(
    rb"\[W[^]\n]{,60}\] \[c10d\] The hostname of the client socket cannot be retrieved.{,20}\n"
)
_NCCL_VERDICT = re.compile(f"{NCCL_VERDICT}\n".encode())
_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class Tail:
    """The last lines of a container's output, as a terminal would leave them."""

    def __init__(self) -> None:
        self._data = self._verdict = b""

    def add(self, data: bytes) -> None:
        data = self._data + data
        self._data = data[-_TAIL_BYTES:]
        if not self._verdict and b"atchdog" in data and (found := _NCCL_VERDICT.search(data)):
            self._verdict = found[0]

    def clear(self) -> None:
        self._data = self._verdict = b""

    def lines(self) -> list[str]:
        """NCCL's reason for an abort comes first, if it has scrolled out of the rest."""
        text = _ESCAPE.sub("", self._data.decode(errors="replace"))
        lines = (line.rstrip().rpartition("\r")[2] for line in text.split("\n"))
        last = [line for line in lines if line.strip()][-30:]
        verdict = self._verdict.decode(errors="replace").strip()
        return [verdict, *last] if verdict and verdict not in "".join(last) else last


class Stream:
    """A pipe from a container, or a pseudo-terminal where the container would have had a real one.

    It lasts across attempts, since a template's `sys.stdout` is already tied to it.
    """

    def __init__(self, console: Console, tail: Tail, *, as_terminal: bool) -> None:
        self._console = console
        self._tail = tail
        self._is_terminal = as_terminal
        self.read_fd, self.write_fd = os.openpty() if as_terminal else os.pipe()
        os.set_blocking(self.read_fd, False)
        if as_terminal:
            tty.setraw(self.write_fd)  # The real terminal already translates newlines.
            self.copy_window_size()
        self._route = Route()
        self._files: dict[Path, Appender] = {}
        self._held = b""
        self._at_line_start = True
        self.due_at: float | None = None

    def copy_window_size(self) -> None:
        if self._is_terminal:
            with suppress(OSError):
                size = fcntl.ioctl(self._console.fd, termios.TIOCGWINSZ, bytes(8))
                fcntl.ioctl(self.write_fd, termios.TIOCSWINSZ, size)

    def reroute(self, route: Route) -> None:
        for path in self._files.keys() - {*route.files, route.filtered_file}:
            self._files.pop(path).close()
        self._route = route
        self._at_line_start = True
        self._tail.clear()
        for path in route.files:
            self._append(path, b"")

    def read(self) -> bool:
        try:
            data = self._held + os.read(self.read_fd, _READ_BYTES)
        except BlockingIOError:
            return False
        whole = len(data) if len(data) >= _READ_BYTES else data.rfind(b"\n") + 1
        self._held = data[whole:]
        if whole or self.due_at is None:
            self.due_at = time.monotonic() + _HOLD_S if self._held else None
        self._forward(data[:whole])
        return True

    def release_held(self) -> None:
        held, self._held, self.due_at = self._held, b"", None
        self._forward(held)

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()
        os.close(self.read_fd)
        os.close(self.write_fd)

    def _forward(self, data: bytes) -> None:
        if not data:
            return
        route = self._route
        for path in route.files:
            self._append(path, data)
        data = _HOST_NAME_WARNING.sub(b"", data)
        self._tail.add(data)
        if route.prefix:
            data = self._prefixed(data)
        if route.shown:
            self._console.write_output(data)

    def _prefixed(self, data: bytes) -> bytes:
        route, prefix = self._route, os.fsencode(self._route.prefix)
        parts = []
        for line in data.splitlines(keepends=True):
            if route.filtered_file and any(os.fsencode(word) in line for word in route.filters):
                self._append(route.filtered_file, prefix + line)
            parts.append(prefix + line if self._at_line_start else line)
            self._at_line_start = line.endswith((b"\n", b"\r"))
        return b"".join(parts)

    def _append(self, path: Path, data: bytes) -> None:
        if path not in self._files:
            self._files[path] = Appender(path, LOG_BYTES)
        self._files[path].write(data)


class Relay:
    """Only the relay's thread touches a stream, so the methods queue work for that thread."""

    def __init__(self) -> None:
        self._streams: list[Stream] = []
        self._tasks: deque[Callable[[], object]] = deque()
        self._selector = selectors.DefaultSelector()
        self._woken, self._wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._selector.register(self._woken, selectors.EVENT_READ)
        self._running = True
        self._thread = threading.Thread(target=self._run, name="resil-relay", daemon=True)
        self._thread.start()

    def route(self, stream: Stream, route: Route) -> None:
        def apply() -> None:
            if stream not in self._streams:
                self._streams.append(stream)
                self._selector.register(stream.read_fd, selectors.EVENT_READ, stream)
            stream.reroute(route)

        self._queue(apply)

    def drain(self) -> None:
        """Pass on all that has been written so far."""
        done = threading.Event()
        self._queue(self._drain)
        self._queue(done.set)
        if not done.wait(_DRAIN_TIMEOUT_S):
            _log.warning("waited %g s for the console or the logs to take output", _DRAIN_TIMEOUT_S)

    def close(self) -> None:
        self.drain()
        self._queue(lambda: setattr(self, "_running", False))
        self._thread.join(_DRAIN_TIMEOUT_S)
        if not self._thread.is_alive():
            for stream in self._streams:
                stream.close()
            self._selector.close()
            os.close(self._woken)
            os.close(self._wake)

    def _queue(self, task: Callable[[], object]) -> None:
        self._tasks.append(task)
        with suppress(BlockingIOError):
            os.write(self._wake, b".")

    def _drain(self) -> None:
        for stream in self._streams:
            for _ in range(_DRAIN_READS):
                if not stream.read():
                    break
            stream.release_held()

    def _run(self) -> None:
        while self._running:
            due = min((s.due_at for s in self._streams if s.due_at is not None), default=None)
            ready = self._selector.select(None if due is None else due - time.monotonic())
            with suppress(BlockingIOError):
                os.read(self._woken, _READ_BYTES)
            while self._tasks:
                self._tasks.popleft()()
            for key, _ in ready:
                if key.data:
                    key.data.read()
            for stream in self._streams:
                if stream.due_at is not None and stream.due_at <= time.monotonic():
                    stream.release_held()
