"""The timer server that every job gets, so that `resil.timers.expires` needs no set-up."""

import logging
import os
import signal
from collections.abc import Callable

from resil.core.system.processes import signal_name
from resil.launch._process.loop import Loop
from resil.launch._process.slot import Slot
from resil.timers import FileTimerRequest, FileTimerServer
from resil.timers.internal import TIMER_FILE_VARIABLE, Fifo, PipeInUseError

_log = logging.getLogger("resil.launch")


class TimerService(FileTimerServer):
    """It leaves the killing of a worker to the loop, which takes every rank's stack first."""

    def __init__(
        self, loop: Loop, running: Callable[[], list[Slot]], on_expiry: Callable[[Slot, str], None]
    ) -> None:
        self.path = os.environ.get(TIMER_FILE_VARIABLE, "")
        super().__init__(self.path, max_interval=1, log_event=self._on_event)
        self._loop = loop
        self._running = running
        self._on_expiry = on_expiry
        try:
            self.start()
        except PipeInUseError:
            _log.info("timers go to the server that is already reading %s", self.path)

    def _open_fifo(self) -> Fifo:
        fifo = Fifo(self.path or None)
        self.path = fifo.path
        return fifo

    def _signal(self, request: FileTimerRequest) -> None:
        def workers() -> list[Slot]:
            return [slot for slot in self._running() if slot.status.pid == request.worker_pid]

        def in_the_loop() -> None:
            for slot in workers():
                self._on_expiry(slot, request.scope_id)

        if request.signal == signal.SIGKILL and workers():
            self._loop.call_from_thread(in_the_loop)
            return
        super()._signal(request)
        name, pid = signal_name(request.signal), request.worker_pid
        _log.warning("the timer %r expired; sent %s to pid %d", request.scope_id, name, pid)

    def _on_event(self, name: str, request: FileTimerRequest | None) -> None:
        if name == "timer expired" and request and request.signal <= 0:
            _log.warning("the timer %r of pid %d expired", request.scope_id, request.worker_pid)
