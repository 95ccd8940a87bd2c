"""Describe a process to start, and send that over a socket."""

import json
import os
import resource
import signal
import socket
from dataclasses import dataclass, field

_MOST_BYTES = 200_000
_MOST_FDS = 64


@dataclass
class Request:
    argv: list[str]
    env: dict[str, str]
    cwd: str
    fds: dict[int, int]  # From the number in the new process to the descriptor that we hold.
    # The rest is what a child inherits from the process that asks for it.
    blocked_signals: list[int] = field(
        default_factory=lambda: list(signal.pthread_sigmask(signal.SIG_BLOCK, []))
    )
    ignored_signals: list[int] = field(
        default_factory=lambda: [
            signum
            for signum in signal.valid_signals()
            if signal.getsignal(signum) == signal.SIG_IGN
        ]
    )
    open_files_limit: tuple[int, int] = field(
        default_factory=lambda: resource.getrlimit(resource.RLIMIT_NOFILE)
    )
    cpus: list[int] = field(default_factory=lambda: list(os.sched_getaffinity(0)))

    def send(self, connection):
        fields = vars(self) | {"fds": list(self.fds)}
        socket.send_fds(connection, [json.dumps(fields).encode()], list(self.fds.values()))

    @classmethod
    def receive(cls, connection):
        """Return None if the other end has closed."""
        data, fds, _, _ = socket.recv_fds(connection, _MOST_BYTES, _MOST_FDS)
        if not data:
            return None
        fields = json.loads(data)
        return cls(**fields | {"fds": dict(zip(fields["fds"], fds, strict=True))})

    def apply(self):
        """Give this process all that was asked for, but for `argv` and `env`."""
        os.chdir(self.cwd)
        os.sched_setaffinity(0, self.cpus)
        resource.setrlimit(resource.RLIMIT_NOFILE, self.open_files_limit)
        # Move them out of the way first, as a descriptor may sit on the number that another wants.
        first_free = max(*self.fds, *self.fds.values()) + 1
        for offset, fd in enumerate(self.fds.values()):
            os.dup2(fd, first_free + offset)
        os.closerange(0, first_free)
        for offset, number in enumerate(self.fds):
            os.dup2(first_free + offset, number)
        for fd in open_fds():
            if fd not in self.fds:
                os.close(fd)
        for signum in self.ignored_signals:
            signal.signal(signum, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_SETMASK, self.blocked_signals)


def open_fds():
    listed = os.listdir("/proc/self/fd")
    # The listing's own descriptor is closed by now.
    return [int(fd) for fd in listed if os.path.lexists(f"/proc/self/fd/{fd}")]
