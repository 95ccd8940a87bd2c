"""Turn signals to the launcher, and its time limit, into one request to stop."""

import logging
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack

from resil.core.processes import NOTICE_SIGNALS, signal_name
from resil.core.text import format_duration
from resil.launch._policy.verdict import StopRequest
from resil.launch._process.loop import Loop
from resil.launch._spec.options import LaunchOptions

_log = logging.getLogger("resil.launch")

_ECHO_S = 0.05
_INTERRUPTS = (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGABRT)


class Notices:
    """It is made first of all, so that no notice is missed and the time limit starts at once."""

    def __init__(self, loop: Loop, options: LaunchOptions, undo: ExitStack) -> None:
        self._loop, self._options = loop, options
        self._interrupted_at: float | None = None
        self.request: StopRequest | None = None
        self.hurry = False  # A second Ctrl-C sets this.
        self.on_request: Callable[[StopRequest], None] = lambda _: None
        for signum in NOTICE_SIGNALS:
            loop.on_signal(signum, self._on_signal, undo)
        # A tuner that runs trials in one process may limit each with signal.alarm.
        loop.on_signal(signal.SIGALRM, lambda _: self.ask(signal.SIGTERM, "got SIGALRM"), undo)
        if limit_s := options.time_limit_s:
            reason = f"the time limit of {format_duration(limit_s)} is up"
            loop.after(limit_s, lambda: self.ask(signal.SIGTERM, reason))

    def hear_interrupts(self, undo: ExitStack) -> None:
        """Until there are workers to stop in order, Ctrl-C and its like just end the launcher."""
        for signum in {*_INTERRUPTS, *self._options.signals_to_handle}:
            under_nohup = signum == signal.SIGHUP and signal.getsignal(signum) == signal.SIG_IGN
            if not under_nohup:
                self._loop.on_signal(signum, self._on_signal, undo)

    def ask(self, signum: int, reason: str) -> None:
        """Only the first request counts, because Slurm often sends its warning twice."""
        if self.request is None:
            self.request = StopRequest(signum, reason, time.monotonic())
            grace = format_duration(self._options.grace_s)
            _log.info("%s: stopping the job within %s", reason, grace)
            self.on_request(self.request)

    def _on_signal(self, signum: int) -> None:
        if signum != signal.SIGINT:
            self.ask(signum, f"got {signal_name(signum)}")
        elif self._interrupted_at is not None:
            # A wrapper such as `timeout` sends one Ctrl-C both to us and to our process group.
            self.hurry |= time.monotonic() - self._interrupted_at > _ECHO_S
        else:
            self._interrupted_at = time.monotonic()
            self.ask(signum, "got Ctrl-C (a second one kills at once)")
