"""A timer request, and its form on the pipe. The format is torch's."""

import json
import math
import select
import signal as signals
import sys
from dataclasses import dataclass, field
from functools import cache
from json.encoder import encode_basestring_ascii

VERSION = 1
LONGEST_LINE = select.PIPE_BUF  # A longer write could be mixed with another process's.

TORCHS_MODULE = "torch.distributed.elastic.timer.api"

_LINE = '{"version": 1, "pid": %d, "scope_id": %s, "expiration_time": %r, "signal": %d}'
_OPENING = b'{"version"'


@dataclass
class FileTimerRequest:
    """A request to set or release one timer.

    Attributes:
        worker_pid: The process that the timer belongs to.
        scope_id: The timer's name within that process.
        expiration_time: The Unix time at which the timer expires. A negative one releases it.
        signal: The signal to send on expiry. With 0 or less, the expiry is only reported.
    """

    worker_pid: int
    scope_id: str
    expiration_time: float
    signal: int = 0
    version: int = field(default=VERSION, init=False)

    @property
    def worker_id(self) -> int:
        """This is torch's name for `worker_pid`."""
        return self.worker_pid

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks this too. torch's class is not abstract, so it has no `register`."""
        torchs = getattr(sys.modules.get(TORCHS_MODULE), "TimerRequest", None)
        ours: type = type(self)
        return _with_base(ours, torchs) if torchs else ours

    def __reduce__(self) -> tuple[object, ...]:
        return FileTimerRequest, (self.worker_pid, self.scope_id, self.expiration_time, self.signal)

    def to_json(self) -> str:
        """Return the request as the line of JSON that goes through the pipe."""
        return encode(self.worker_pid, self.scope_id, self.expiration_time, self.signal)


@cache
def _with_base(ours: type, torchs: type) -> type:
    return ours if issubclass(ours, torchs) else type(ours.__name__, (ours, torchs), {})


def encode(pid: int, scope_id: str, expiration_time: float, signal: int) -> str:
    """Return what `json.dumps` would give for a request, but faster."""
    when = expiration_time if type(expiration_time) is int else float(expiration_time)
    return _LINE % (pid, encode_basestring_ascii(scope_id), when, signal)


class Parser:
    """Cuts a byte stream into requests. No input can make it raise, or grow without bound."""

    def __init__(self) -> None:
        self.bad_lines = 0
        self._pending = b""

    def feed(self, data: bytes) -> list[FileTimerRequest]:
        *lines, pending = (self._pending + data).split(b"\n")
        self._pending = pending[-LONGEST_LINE:]
        requests = []
        for line in lines:
            request = _decode(line)
            if request is None:
                self.bad_lines += 1
                # Garbage with no newline sticks to the next line. If that is a release,
                # losing it would kill a healthy worker.
                start = line.rfind(_OPENING)
                request = _decode(line[start:]) if start > 0 else None
            if request:
                requests.append(request)
        return requests


def _decode(line: bytes) -> FileTimerRequest | None:
    if len(line) > LONGEST_LINE:
        return None
    try:
        fields = json.loads(line.decode())
        pid, scope_id, signal = fields["pid"], fields["scope_id"], fields["signal"]
        when = fields["expiration_time"]
        valid = (
            fields["version"] == VERSION
            and type(pid) is type(signal) is int
            and type(scope_id) is str
            and type(when) in (int, float)
            and math.isfinite(when)
            and signal < signals.NSIG
        )
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        return None
    return FileTimerRequest(pid, scope_id, when, signal) if valid else None
