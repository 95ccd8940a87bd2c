"""A clock that stands still while this process is suspended, and the sleep that notices that."""

import ctypes
import errno
import math
import select
import time
from collections.abc import Iterable

_TOO_LATE_S = 0.25
_EVENT_BYTES = 16


class RunningClock:
    """Leaves out suspensions, as `scontrol suspend` and Ctrl-Z stop the workers too."""

    def __init__(self, wakes_for: Iterable[int]) -> None:
        self._epoll = select.epoll()
        for fd in wakes_for:
            self._epoll.register(fd, select.EPOLLIN)
        # Linux fails this call with EINTR after a suspension, even with all signals blocked (see
        # signal(7)). Python's own wrapper would hide that by trying again.
        self._epoll_wait = ctypes.CDLL(None, use_errno=True).epoll_wait
        self._event = ctypes.create_string_buffer(_EVENT_BYTES)
        self.suspended_s = 0.0
        self._awake_at: tuple[float, float] | None = None

    def now(self) -> float:
        return time.monotonic() - self.suspended_s

    def notice_gap(self) -> None:
        """Count as suspended any long gap in which this thread neither slept nor ran."""
        earlier = self._awake_at
        self._awake_at = (time.monotonic(), time.thread_time())
        if earlier:
            gap_s = (self._awake_at[0] - earlier[0]) - (self._awake_at[1] - earlier[1])
            self.suspended_s += gap_s if gap_s > _TOO_LATE_S else 0.0

    def sleep(self, timeout_s: float | None) -> bool:
        """Return True once a descriptor is readable, or else False. Block all signals first."""
        self.notice_gap()
        began = time.monotonic()
        timeout_ms = -1 if timeout_s is None else math.ceil(max(timeout_s, 0) * 1000)
        result = self._epoll_wait(self._epoll.fileno(), self._event, 1, timeout_ms)
        stopped = result < 0 and ctypes.get_errno() == errno.EINTR
        self._awake_at = (time.monotonic(), time.thread_time())
        slept_s = self._awake_at[0] - began
        # The whole sleep counts as suspended, because a late kill is safer than an early one.
        if stopped or (timeout_s is not None and slept_s > max(timeout_s, 0) + _TOO_LATE_S):
            self.suspended_s += slept_s
        return bool(result > 0)

    def close(self) -> None:
        self._epoll.close()
