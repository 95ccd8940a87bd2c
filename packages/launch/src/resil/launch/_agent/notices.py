"""Turn signals to the launcher, its time limit and a cloud's warnings into one request to stop."""

import logging
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack

from resil.core.records import events
from resil.core.system.processes import NOTICE_SIGNALS, signal_name
from resil.core.text import format_duration, is_url
from resil.launch._policy.verdict import StopRequest
from resil.launch._process.loop import Loop
from resil.launch._spec.options import LaunchOptions

_log = logging.getLogger("resil.launch")

_ECHO_S = 0.05
_EXIT_S = 2.0  # A cloud's warning may be one poll old, and the launcher needs a moment to end.
_LEAST_GRACE_S = 5.0  # If no time is left, killing the workers at once would gain nothing.
_INTERRUPTS = (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGABRT)


class Notices:
    """It is made first of all, so that no notice is missed and the time limit starts at once."""

    def __init__(self, loop: Loop, options: LaunchOptions, undo: ExitStack) -> None:
        self._loop, self._options = loop, options
        self.on_signal: Callable[[int], None] = self.stop_on_signal  # A controller steps in here.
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
        self._period_s, self._has_warned_of_slow_saves = options.grace_s, False

    def listen_to_the_cloud(self, undo: ExitStack) -> None:
        from resil.launch._monitoring import clouds  # http.client takes a while to import.

        def on_warning(reason: str, left_s: float) -> None:
            self.ask(signal.SIGTERM, reason, max(left_s - _EXIT_S, _LEAST_GRACE_S))

        if cloud := clouds.cloud_for(self._options):
            self._period_s = cloud.period_s - _EXIT_S
            undo.callback(clouds.Poller(cloud, self._loop, on_warning).stop)

    def check_that_saves_fit(self, event: events.Event) -> None:
        """Say so while there is time to act, and not when a notice comes."""
        if not isinstance(event, events.Save) or self._has_warned_of_slow_saves or self.request:
            return
        took_s = event.blocked_s + event.write_s
        if took_s > self._period_s and (self._options.cloud_notices or is_url(event.path)):
            self._has_warned_of_slow_saves = True
            _log.warning(
                "the save of step %d took %s, and a notice leaves %s, so it may lose the steps "
                "since the last save; save more often, or get a longer notice or a quicker store",
                event.step,
                format_duration(took_s),
                format_duration(self._period_s),
            )

    def listen_for_interrupts(self, undo: ExitStack) -> None:
        """Until there are workers to stop in order, Ctrl-C and its like just end the launcher."""
        for signum in {*_INTERRUPTS, *self._options.signals_to_handle}:
            under_nohup = signum == signal.SIGHUP and signal.getsignal(signum) == signal.SIG_IGN
            if not under_nohup:
                self._loop.on_signal(signum, self._on_signal, undo)

    def ask(self, signum: int, reason: str, grace_s: float | None = None) -> None:
        """Only the first request counts, because Slurm often sends its warning twice."""
        if self.request is None:
            self.request = StopRequest(signum, reason, time.monotonic(), grace_s)
            grace = format_duration(self.request.grace_or(self._options.grace_s))
            _log.info("%s: stopping the job within %s", reason, grace)
            self.on_request(self.request)

    def _on_signal(self, signum: int) -> None:
        self.on_signal(signum)

    def stop_on_signal(self, signum: int) -> None:
        if signum != signal.SIGINT:
            self.ask(signum, f"got {signal_name(signum)}")
        elif self._interrupted_at is not None:
            # A wrapper such as `timeout` sends one Ctrl-C both to us and to our process group.
            self.hurry |= time.monotonic() - self._interrupted_at > _ECHO_S
        else:
            self._interrupted_at = time.monotonic()
            self.ask(signum, "got Ctrl-C (a second one kills at once)")
