"""A handle on one process, which never refers to a later process that reuses its pid."""

import errno
import os
import select
import signal

from resil.core.system import proc

_NO_SUCH_PROCESS = (errno.ESRCH, errno.EINVAL, errno.ENOENT)  # A thread's id gives the last two.


class ProcessHandle:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._fd: int | None = None
        self._start_time: int | None = None
        try:
            self._fd = os.pidfd_open(pid)
            self._exit = select.poll()
            self._exit.register(self._fd, select.POLLIN)
        except (AttributeError, OSError) as error:
            # With no pidfd (before Linux 5.3, or out of descriptors), go by the start time.
            if getattr(error, "errno", None) not in _NO_SUCH_PROCESS:
                self._start_time = _start_time(pid)

    @property
    def is_alive(self) -> bool:
        if self._fd is not None:
            return not self._exit.poll(0)
        return self._start_time is not None and self._start_time == _start_time(self._pid)

    def send_signal(self, signum: int) -> None:
        """Raises ProcessLookupError if the process has gone."""
        if not self.is_alive:
            raise ProcessLookupError(self._pid)
        if self._fd is None:
            os.kill(self._pid, signum)
        else:
            signal.pidfd_send_signal(self._fd, signum)

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
        self._fd = self._start_time = None


def _start_time(pid: int) -> int | None:
    process = proc.process(pid)
    return process.start_ticks if process and process.state != "Z" else None
