import fcntl
import math
import os
import select
import signal as signals
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Protocol

from resil.core import UsageError, parse_duration
from resil.core.text import Duration
from resil.timers._request import LONGEST_LINE, encode

if TYPE_CHECKING:
    from contextlib import _GeneratorContextManager

TIMER_FILE_VARIABLE = "TORCHELASTIC_TIMER_FILE"

_FULL_PIPE_TIMEOUT_S = 5.0
_OPEN_FLAGS = os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY


class Client(Protocol):
    def acquire(self, scope_id: str, expiration_time: float) -> None: ...
    def release(self, scope_id: str) -> None: ...


class FileTimerClient:
    """Sets timers on a `FileTimerServer`, ours or torch's, which sends `signal` when one expires.

    It holds nothing open, so it is safe across threads, forks and a server's restart. torch's
    server would also check no deadline for as long as a writer held the pipe.
    """

    def __init__(self, file_path: str | os.PathLike[str], signal: int = signals.SIGKILL) -> None:
        if not isinstance(signal, int) or signal >= signals.NSIG:
            raise UsageError(f"{signal!r} is not a signal's number; use signal.SIGKILL, or 0")
        self._path = os.path.abspath(file_path)
        self._raw_path = os.fsencode(self._path)
        self.signal = signal

    def acquire(self, scope_id: str, expiration_time: float) -> None:
        """Set the timer, or move it, to a Unix time. Raises BrokenPipeError with no server."""
        if not math.isfinite(expiration_time):
            raise UsageError(
                f"a timer cannot expire at {expiration_time}; use time.time() + seconds"
            )
        self._send(encode(os.getpid(), scope_id, expiration_time, self.signal))

    def release(self, scope_id: str) -> None:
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
                fcntl.fcntl(fd, fcntl.F_GETPIPE_SZ)  # only a pipe answers; quicker than fstat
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
            with suppress(BlockingIOError):  # another writer took the room
                os.write(fd, line)
                return
        raise BrokenPipeError(
            f"waited {_FULL_PIPE_TIMEOUT_S:g} s for the timer server on {self._path} to read"
        )


_configured: Client | None = None
_scopes_in_use: dict[str, object] = {}


def configure(client: Client | None) -> None:
    """Choose the client that `expires` uses by default."""
    global _configured
    _configured = client


def expires(
    after: Duration, scope: str | None = None, client: Client | None = None
) -> "_GeneratorContextManager[None]":
    """A context manager or decorator: the process is signalled if the code takes longer.

    The client is the one given, or the configured one, or one for `TORCHELASTIC_TIMER_FILE`,
    which `resil launch` sets. The scope defaults to the caller's file and line.
    """
    caller = sys._getframe(1)
    scope = scope or f"{caller.f_code.co_filename}#{caller.f_lineno}"
    overdue = isinstance(after, int | float) and after < 0  # as from `deadline - time.time()`
    return _timed(0.0 if overdue else parse_duration(after), scope, client)


@contextmanager
def _timed(after_s: float, scope: str, client: Client | None) -> Iterator[None]:
    client = client or _configured or _client_from_environment()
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
            with suppress(BrokenPipeError):  # the timer went with its server
                client.release(name)
    finally:
        del _scopes_in_use[name]


def _client_from_environment() -> Client:
    if path := os.environ.get(TIMER_FILE_VARIABLE):
        return FileTimerClient(path)
    raise RuntimeError(
        "expires() has no timer client: run under `resil launch`, set "
        f"{TIMER_FILE_VARIABLE}, or call configure(FileTimerClient(path))"
    )
