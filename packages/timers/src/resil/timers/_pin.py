"""A hold on one process, which does not pass to the next process with its pid."""

import errno
import os
import select
import signal
from contextlib import suppress

_NO_SUCH_PROCESS = (errno.ESRCH, errno.EINVAL, errno.ENOENT)  # the last two: a thread's id


class Pin:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._fd: int | None = None
        self._birth: str | None = None
        try:
            self._fd = os.pidfd_open(pid)
            self._exit = select.poll()
            self._exit.register(self._fd, select.POLLIN)
        except (AttributeError, OSError) as error:
            # Before Linux 5.3, or out of descriptors: the start time tells processes apart too.
            if getattr(error, "errno", None) not in _NO_SUCH_PROCESS:
                self._birth = _birth(pid)

    @property
    def is_alive(self) -> bool:
        if self._fd is not None:
            return not self._exit.poll(0)
        return self._birth is not None and self._birth == _birth(self._pid)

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
        self._fd = self._birth = None


def _birth(pid: int) -> str | None:
    with suppress(OSError), open(f"/proc/{pid}/stat", errors="replace") as file:
        fields = file.read().rpartition(")")[2].split()
        if fields and fields[0] != "Z":
            return fields[19]
    return None
