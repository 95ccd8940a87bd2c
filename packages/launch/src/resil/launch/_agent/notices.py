"""Turn signals to the launcher, and its time limit, into one request to stop."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from resil.core.events import EventWriter
from resil.core.processes import NOTICE_SIGNALS, signal_name
from resil.core.text import format_duration
from resil.launch._policy.verdict import StopRequest
from resil.launch._process.loop import Loop
from resil.launch._spec.options import LaunchOptions

_log = logging.getLogger("resil.launch")

_ALWAYS_HANDLED = (*NOTICE_SIGNALS, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGABRT)


@contextmanager
def noting_notices() -> Iterator[list[int]]:
    """For the seconds that counting the GPUs can take, before there is a loop to hear them."""
    heard: list[int] = []
    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            for signum in NOTICE_SIGNALS:
                earlier = signal.signal(signum, lambda number, _: heard.append(number))
                undo.callback(signal.signal, signum, earlier or signal.SIG_DFL)
        yield heard


class StopSignals:
    def __init__(self, loop: Loop, options: LaunchOptions, events: EventWriter) -> None:
        self._events = events
        self._grace_s = options.grace_s
        self._interrupted = False
        self.request: StopRequest | None = None
        self.hurry = False
        self.on_request: Callable[[StopRequest], None] = lambda _: None
        for signum in {*_ALWAYS_HANDLED, *options.signals_to_handle}:
            under_nohup = signum == signal.SIGHUP and signal.getsignal(signum) == signal.SIG_IGN
            if not under_nohup:
                loop.on_signal(signum, self._on_signal)
        if limit_s := options.time_limit_s:
            reason = f"the time limit of {format_duration(limit_s)} is up"
            loop.after(limit_s, lambda: self.ask(signal.SIGTERM, reason))

    def ask(self, signum: int, reason: str) -> None:
        """Only the first request counts: Slurm often sends its warning twice."""
        if self.request is None:
            self.request = StopRequest(signum, reason, time.monotonic())
            self._events.write("notice", signal=signal_name(signum), reason=reason)
            _log.info("%s: stopping the job within %s", reason, format_duration(self._grace_s))
            self.on_request(self.request)

    def _on_signal(self, signum: int) -> None:
        if signum != signal.SIGINT:
            self.ask(signum, f"got {signal_name(signum)}")
        elif self._interrupted:
            self.hurry = True
        else:
            self._interrupted = True
            self.ask(signum, "got Ctrl-C (a second one kills at once)")
