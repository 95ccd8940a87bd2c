import fcntl
import math
import os
import select
import signal as signals
import sys
import time
from collections.abc import Iterator
from contextlib import _GeneratorContextManager, contextmanager, suppress
from typing import Protocol

from resil.core import UsageError, parse_duration
from resil.core.hooks.after_import import after_import
from resil.core.ipc.link import wait_for_turn
from resil.core.text import Duration
from resil.timers._request import LONGEST_LINE, TORCHS_MODULE, encode

TIMER_FILE_VARIABLE = "TORCHELASTIC_TIMER_FILE"

_FULL_PIPE_TIMEOUT_S = 5.0
_OPEN_FLAGS = os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY


class Client(Protocol):
    def acquire(self, scope_id: str, expiration_time: float) -> None: ...
    def release(self, scope_id: str) -> None: ...


class FileTimerClient:
    """Sets timers on a `FileTimerServer`, whether resil's or torch's.

    The client keeps nothing open, so it is safe across threads, forks and a server's restart.
    torch's server would also check no deadline for as long as a writer held the pipe open.

    Args:
        file_path: The server's named pipe.
        signal: The signal that this process gets when a timer expires. With 0, it gets none.
    """

    def __init__(self, file_path: str | os.PathLike[str], signal: int = signals.SIGKILL) -> None:
        if not isinstance(signal, int) or signal >= signals.NSIG:
            raise UsageError(f"{signal!r} is not a signal's number; use signal.SIGKILL, or 0")
        self._path = os.path.abspath(file_path)
        self._raw_path = os.fsencode(self._path)
        self.signal = signal

    def acquire(self, scope_id: str, expiration_time: float) -> None:
        """Set or move a timer, to expire at a Unix time. Raises BrokenPipeError with no server."""
        if not math.isfinite(expiration_time):
            fix = "use time.time() + seconds"
            raise UsageError(f"a timer cannot expire at {expiration_time}; {fix}")
        self._send(encode(os.getpid(), scope_id, expiration_time, self.signal))

    def release(self, scope_id: str) -> None:
        """Cancel the timer of this scope."""
        self._send(encode(os.getpid(), scope_id, -1, 0))

    def _send(self, request: str) -> None:
        line = f"{request}\n".encode()
        if len(line) > LONGEST_LINE:
            raise RuntimeError(
                f"a timer request of {len(line)} bytes is larger than the {LONGEST_LINE} that a "
                "pipe delivers whole; shorten its scope"
            )
        try:
            fd = os.open(self._raw_path, _OPEN_FLAGS)
        except OSError as error:
            raise BrokenPipeError(
                f"no timer server is reading {self._path} ({error.strerror}); "
                "start one with `resil timer-server`"
            ) from None
        try:
            try:
                fcntl.fcntl(fd, fcntl.F_GETPIPE_SZ)  # Only a pipe answers, and fstat is slower.
            except OSError:
                message = f"{self._path} is not a timer server's pipe; check the path"
                raise BrokenPipeError(message) from None
            try:
                os.write(fd, line)
            except BlockingIOError:
                self._write_when_there_is_room(fd, line)
        finally:
            os.close(fd)

    def _write_when_there_is_room(self, fd: int, line: bytes) -> None:
        deadline = time.monotonic() + _FULL_PIPE_TIMEOUT_S
        poller = select.poll()
        poller.register(fd, select.POLLOUT)
        while poller.poll(max(deadline - time.monotonic(), 0) * 1000):
            with suppress(BlockingIOError):  # Another writer took the room first.
                os.write(fd, line)
                return
        raise BrokenPipeError(
            f"waited {_FULL_PIPE_TIMEOUT_S:g} s for the timer server on {self._path} to read"
        )


# Importing torch takes seconds, and a watchdog or a shell script's helper has no use for it.
after_import(TORCHS_MODULE, lambda module: module.TimerClient.register(FileTimerClient))

_configured: Client | None = None
_scopes_in_use: dict[str, object] = {}


def configure(client: Client | None) -> None:
    """Choose the client that `expires` uses by default."""
    global _configured
    _configured = client


def expires(
    after: Duration, scope: str | None = None, client: Client | None = None
) -> "_GeneratorContextManager[None]":
    """Signal this process if a block or a decorated function takes too long.

    Args:
        after: How long the code may take.
        scope: The timer's name. The default is the caller's file and line.
        client: The default is the configured client, or else one for the pipe that
            `TORCHELASTIC_TIMER_FILE` names. `resil launch` sets that variable.
    """
    caller = sys._getframe(1)
    scope = scope or f"{caller.f_code.co_filename}#{caller.f_lineno}"
    overdue = isinstance(after, int | float) and after < 0  # `deadline - time.time()` can be so.
    return _timed(0.0 if overdue else parse_duration(after), scope, client)


@contextmanager
def _timed(after_s: float, scope: str, client: Client | None) -> Iterator[None]:
    if not (client := client or _configured):
        if not (path := os.environ.get(TIMER_FILE_VARIABLE)):
            raise RuntimeError(
                "expires() has no timer client: run under `resil launch`, set "
                f"{TIMER_FILE_VARIABLE}, or call configure(FileTimerClient(path))"
            )
        client = FileTimerClient(path)
    wait_for_turn("sets a timer")
    # Threads and recursion can be in one scope at once, and must not release each other's timer.
    name, count, mine = scope, 1, object()
    while _scopes_in_use.setdefault(name, mine) is not mine:
        count += 1
        name = f"{scope} ({count})"
    try:
        client.acquire(name, time.time() + after_s)
        try:
            yield
        finally:
            with suppress(BrokenPipeError):  # The server has gone, and the timer with it.
                client.release(name)
    finally:
        del _scopes_in_use[name]
