"""The timer server that every job gets, so that `resil.timers.expires` needs no set-up."""

import logging
import os
import signal
from collections.abc import Callable

from resil.core.processes import signal_name
from resil.launch._process.loop import Loop
from resil.timers import FileTimerRequest, FileTimerServer
from resil.timers._client import TIMER_FILE_VARIABLE
from resil.timers._fifo import Fifo, PipeInUseError

_log = logging.getLogger("resil.launch")


class TimerService(FileTimerServer):
    """Leaves the killing of a worker to the loop, which takes everyone's stacks first."""

    def __init__(
        self,
        loop: Loop,
        is_worker: Callable[[int], bool],
        on_expiry: Callable[[FileTimerRequest], None],
    ) -> None:
        self.path = os.environ.get(TIMER_FILE_VARIABLE, "")
        super().__init__(self.path, max_interval=1, log_event=self._on_event)
        self._loop = loop
        self._is_worker = is_worker
        self._on_expiry = on_expiry
        try:
            self.start()
        except PipeInUseError:
            _log.info("timers go to the server that is already reading %s", self.path)

    def _open_fifo(self) -> Fifo:
        fifo = Fifo(self.path or None)
        self.path = fifo.path
        return fifo

    def _is_for_the_loop(self, request: FileTimerRequest) -> bool:
        return request.signal == signal.SIGKILL and self._is_worker(request.worker_pid)

    def _signal(self, request: FileTimerRequest) -> None:
        if self._is_for_the_loop(request):
            self._loop.call_from_thread(lambda: self._on_expiry(request))
            return
        super()._signal(request)
        name, pid = signal_name(request.signal), request.worker_pid
        _log.warning("the timer %r expired; sent %s to pid %d", request.scope_id, name, pid)

    def _on_event(self, name: str, request: FileTimerRequest | None) -> None:
        if name == "timer expired" and request and request.signal <= 0:
            _log.warning("the timer %r of pid %d expired", request.scope_id, request.worker_pid)
