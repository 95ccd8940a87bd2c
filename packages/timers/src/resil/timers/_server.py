import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, overload

from resil.core import UsageError
from resil.core.system.processes import signal_name
from resil.timers._clock import RunningClock
from resil.timers._fifo import Fifo
from resil.timers._request import FileTimerRequest, Parser
from resil.timers._table import MOST_PROCESSES, MOST_TIMERS, TimerTable

_log = logging.getLogger("resil.timers")

LogEvent = Callable[[str, FileTimerRequest | None], None]

_PID_LIMIT = 1 << 22  # This is Linux's PID_MAX_LIMIT.
_STOP_TIMEOUT_S = 10.0
_BUSY_SLEEP_S = 0.1
# Waking the server is half the cost of a request, so it pauses to let several requests gather.
_GATHER_S = 0.001


class FileTimerServer:
    """A thread that reads timer requests from a pipe, and signals a process whose timer expires.

    `max_interval` is the longest sleep while a timer is set. It bounds only how much time is given
    back to the timers after a suspension. `daemon` makes the thread a daemon. The thread calls
    `log_event(name, request)` for each event, so that function should be quick.
    """

    @overload
    def __init__(
        self,
        file_path: str | os.PathLike[str],
        max_interval: float = ...,
        daemon: bool = ...,
        log_event: LogEvent | None = ...,
    ) -> None: ...

    @overload
    def __init__(
        self,
        file_path: str | os.PathLike[str],
        run_id: str,
        max_interval: float = ...,
        daemon: bool = ...,
        log_event: LogEvent | None = ...,
    ) -> None: ...

    def __init__(self, file_path: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        # Newer torch takes a `run_id` here, which only labels its own debug output.
        kwargs.pop("run_id", None)
        self._configure(*(args[1:] if args and isinstance(args[0], str) else args), **kwargs)
        self._file_path = os.fspath(file_path)
        self._lock = threading.RLock()
        self._table = TimerTable()
        self._parser = Parser()
        self._refused = 0
        self._warned: set[str] = set()
        self._thread: threading.Thread | None = None
        self._clock: RunningClock | None = None
        self._wake: int | None = None
        self._stopping = False

    def _configure(
        self, max_interval: float = 10, daemon: bool = True, log_event: LogEvent | None = None
    ) -> None:
        if not max_interval > 0:
            raise UsageError(f"max_interval must be above 0, not {max_interval}")
        self._longest_sleep_s = min(max(max_interval, 1.0), 3600.0)
        self._daemon = daemon
        self._log_event = log_event

    @property
    def skipped(self) -> int:
        """How many lines were malformed, named a forbidden pid, or found the table full."""
        return self._parser.bad_lines + self._refused

    def start(self) -> None:
        """Make the pipe and start the thread. Raises UsageError if the path is taken."""
        if self._thread:
            raise RuntimeError("this FileTimerServer is already running")
        with ExitStack() as undo:
            self._fifo = self._open_fifo()
            undo.callback(self._fifo.close)
            woken, self._wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            undo.callback(os.close, woken)
            undo.callback(os.close, self._wake)
            self._clock = RunningClock(wakes_for=[self._fifo.fd, woken])
            undo.callback(self._clock.close)
            self._stopping, self._suspended_at_last_read_s = False, 0.0
            self._emit("watchdog started", None)
            watch = partial(self._watch, self._clock, woken)
            self._thread = threading.Thread(target=watch, name="resil-timers", daemon=self._daemon)
            self._thread.start()
            self._undo = undo.pop_all()

    def stop(self) -> None:
        """End the thread, drop all timers and remove the pipe."""
        thread, self._thread = self._thread, None
        if thread is None:
            return
        self._stopping = True
        self._wake_thread()
        if thread is not threading.current_thread():
            thread.join(_STOP_TIMEOUT_S)
            if thread.is_alive():
                _log.warning("waited %g s for the watchdog's log_event to return", _STOP_TIMEOUT_S)
                return
        with self._lock:
            for pid in list(self._table.processes):
                self._table.clear(pid)
            self._wake = self._clock = None
            self._undo.close()
        self._emit("watchdog stopped", None)

    def run_once(self) -> None:
        """Act on what has arrived and on what has expired, and then stop, as torch's does."""
        self._enforce()
        self.stop()

    def register_timers(self, timer_requests: Iterable[FileTimerRequest]) -> None:
        """Set or release timers, as if these requests had come through the pipe."""
        with self._lock:
            self._register(timer_requests, late_s=0.0)
            self._wake_thread()

    def clear_timers(self, worker_pids: Iterable[int]) -> None:
        """Drop all timers of these processes."""
        with self._lock:
            for pid in worker_pids:
                for timer in self._table.clear(pid):
                    self._emit("clear timer", timer.request)

    def get_expired_timers(self, deadline: float) -> dict[int, list[FileTimerRequest]]:
        """Return each pid's timers that expire by the Unix time `deadline`, the earliest first."""
        with self._lock:
            # Add 1 ms for reading two clocks, so that a timer's own expiration_time finds it.
            then = deadline - time.time() + self._now() + 1e-3
            expired = {pid: self._table.expired(pid, then) for pid in self._table.processes}
        return {pid: [t.request for t in timers] for pid, timers in expired.items() if timers}

    def _open_fifo(self) -> Fifo:
        return Fifo(self._file_path)

    def _signal(self, request: FileTimerRequest) -> None:
        self._table.processes[request.worker_pid].send_signal(request.signal)

    def _now(self) -> float:
        return self._clock.now() if self._clock else time.monotonic()

    def _wake_thread(self) -> None:
        if self._wake is not None:
            with suppress(BlockingIOError):
                os.write(self._wake, b".")

    def _watch(self, clock: RunningClock, woken: int) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        busy = False
        while not self._stopping:
            if busy:
                time.sleep(_GATHER_S)
            with self._lock:
                timer = self._table.earliest()
            # A suspension that ends together with a request shows only as a sleep that ran over.
            # So after a request, when more are likely, the next sleep is short.
            longest_s = _BUSY_SLEEP_S if busy else self._longest_sleep_s
            idle = longest_s if busy else None
            busy = clock.sleep(min(timer.deadline - clock.now(), longest_s) if timer else idle)
            with suppress(BlockingIOError):
                os.read(woken, 4096)
            if not self._stopping:
                self._enforce(clock.notice_gap)

    def _enforce(self, notice_gap: Callable[[], None] = lambda: None) -> None:
        with self._lock:
            while True:
                # Read the time before the pipe, so that every release sent by then is seen.
                notice_gap()
                now = self._now()
                if clock := self._clock:
                    # Requests that lay in the pipe during a suspension get that time back too.
                    late_s = clock.suspended_s - self._suspended_at_last_read_s
                    self._suspended_at_last_read_s = clock.suspended_s
                    self._register(self._parser.feed(self._fifo.read()), late_s)
                if self._parser.bad_lines:
                    self._warn_once("skipping lines that are not timer requests")
                timer = self._table.earliest()
                notice_gap()
                if timer is None or timer.deadline > min(now, self._now()):
                    return
                self._expire(timer.request.worker_pid, now)

    def _register(self, requests: Iterable[FileTimerRequest], late_s: float) -> None:
        unix_to_ours = self._now() - time.time()
        own_pid = os.getpid()
        for request in requests:
            pid, when = request.worker_pid, request.expiration_time
            if not 0 < pid <= _PID_LIMIT or pid == own_pid:
                self._refused += 1
                self._warn_once("refusing timers for the server's own pid, or for none")
            elif when < 0:
                if self._table.release(pid, request.scope_id):
                    self._emit("clear timer", request)
            elif self._table.set(request, when + unix_to_ours + late_s):
                self._emit("set timer", request)
            else:
                self._refused += 1
                limits = f"{MOST_TIMERS}, or {MOST_PROCESSES} processes"
                self._warn_once(f"refusing timers beyond {limits}")

    def _expire(self, pid: int, now: float) -> None:
        expired = [timer.request for timer in self._table.expired(pid, now)]
        if not self._table.processes[pid].is_alive:
            self.clear_timers([pid])
            return
        fatal = next((request for request in expired if request.signal > 0), None)
        try:
            if fatal:
                self._signal(fatal)  # Signal first, so that no callback can delay it.
        except ProcessLookupError:
            fatal = None
        except (OSError, ValueError) as error:
            name = signal_name(fatal.signal if fatal else 0)
            _log.error("cannot send %s to pid %d: %s", name, pid, error)
            self._emit("kill failed", fatal)
            fatal = None
        for request in expired:
            self._emit("timer expired", request)
        if fatal:
            self._emit("kill worker process", fatal)
        if any(request.signal > 0 for request in expired):
            self.clear_timers([pid])
        for request in expired:  # A timer with no signal leaves the process's later timers set.
            self._table.release(pid, request.scope_id)

    def _emit(self, name: str, request: FileTimerRequest | None) -> None:
        try:
            if self._log_event:
                self._log_event(name, request)
        except Exception as error:
            self._warn_once(f"log_event raised {type(error).__name__}; the watchdog goes on")

    def _warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            _log.warning("%s", text)
