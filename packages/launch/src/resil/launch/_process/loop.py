"""The one loop that supervises: it sleeps until a descriptor, a signal or a timer needs it."""

import heapq
import itertools
import os
import selectors
import signal
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress

_LONGEST_SLEEP_S = 3600.0  # epoll's timeout overflows after 24 days.


class Loop:
    def __init__(self, undo: ExitStack) -> None:
        self._selector = undo.enter_context(selectors.DefaultSelector())
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._timer_order = itertools.count()
        self._signal_callbacks: dict[int, Callable[[int], None]] = {}
        self._signalled, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        undo.callback(os.close, self._signalled)
        undo.callback(os.close, wakeup)
        self.on_readable(self._signalled, self._dispatch_signals)
        self._wakeup = wakeup
        self._from_threads: deque[Callable[[], None]] = deque()
        self._hears_signals = threading.current_thread() is threading.main_thread()
        if self._hears_signals:
            earlier = signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
            undo.callback(signal.set_wakeup_fd, earlier)

    def on_readable(self, fd: int, callback: Callable[[], None]) -> None:
        self._selector.register(fd, selectors.EVENT_READ, callback)

    def forget(self, fd: int) -> None:
        if fd in self._selector.get_map():
            self._selector.unregister(fd)

    def on_signal(self, signum: int, callback: Callable[[int], None], undo: ExitStack) -> None:
        """Run the callback in the loop until `undo` closes. Only the main thread hears signals."""
        if self._hears_signals:
            self._signal_callbacks[signum] = callback
            earlier = signal.signal(signum, lambda *_: None)  # The wakeup pipe notes it.
            undo.callback(signal.signal, signum, earlier or signal.SIG_DFL)

    def call_from_thread(self, callback: Callable[[], None]) -> None:
        self._from_threads.append(callback)
        with suppress(BlockingIOError):
            os.write(self._wakeup, b"\0")  # No signal has the number 0.

    def after(self, delay_s: float, callback: Callable[[], None]) -> None:
        entry = (time.monotonic() + delay_s, next(self._timer_order), callback)
        heapq.heappush(self._timers, entry)

    def wait_for(self, condition: Callable[[], object], timeout_s: float | None) -> bool:
        """Run callbacks until the condition holds. Callbacks must not call this."""
        deadline = float("inf") if timeout_s is None else time.monotonic() + timeout_s
        while not condition():
            expired = time.monotonic() >= deadline
            self.run_once(deadline)
            if expired:
                return bool(condition())
        return True

    def run_once(self, until: float = 0.0) -> None:
        until = min(until, self._timers[0][0]) if self._timers else until
        for key, _ in self._selector.select(min(until - time.monotonic(), _LONGEST_SLEEP_S)):
            if self._selector.get_map().get(key.fd) is key:  # A callback may have dropped it.
                key.data()
        while self._timers and self._timers[0][0] <= time.monotonic():
            heapq.heappop(self._timers)[2]()

    def _dispatch_signals(self) -> None:
        for signum in os.read(self._signalled, 4096):
            if callback := self._signal_callbacks.get(signum):
                callback(signum)
        while self._from_threads:
            self._from_threads.popleft()()
