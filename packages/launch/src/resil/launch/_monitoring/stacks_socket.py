"""`resil stacks` reaches a live launcher through an abstract socket that its events name."""

import os
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from resil.core import ResilError, UsageError
from resil.core.records.event_files import load_events
from resil.core.records.events import Launch
from resil.core.storage.runs import DEFAULT_PARENT
from resil.launch._process.loop import Loop

_ANSWER_TIMEOUT_S = 15.0
_SEND_TIMEOUT_S = 1.0


class StacksSocket:
    def __init__(self, loop: Loop, answer: Callable[[], str]) -> None:
        self.name = f"resil-{os.urandom(8).hex()}"
        self._loop = loop
        self._answer = answer
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(f"\0{self.name}")
        self._socket.listen()
        self._socket.setblocking(False)
        loop.on_readable(self._socket.fileno(), self._serve)

    def close(self) -> None:
        self._loop.forget(self._socket.fileno())
        self._socket.close()

    def _serve(self) -> None:
        with suppress(OSError), self._socket.accept()[0] as connection:
            credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            if struct.unpack("3i", credentials)[1] in (0, os.geteuid()):  # It has no file mode.
                connection.settimeout(_SEND_TIMEOUT_S)
                answer = self._answer() or "no worker is running at the moment"
                connection.sendall(answer.encode(errors="backslashreplace"))


def live_stacks(run: str | os.PathLike[str] | None = None) -> str:
    """Return the grouped stacks of a live job's ranks on this machine. The job keeps running.

    `run` is a run folder, or the name of one under `.resil/runs`. The default is the latest run.
    """
    folder = Path(run) if run and os.path.isdir(run) else DEFAULT_PARENT / (run or "latest")
    launches = load_events(folder, Launch)
    if not launches:
        raise UsageError(f"{run or folder} is not a run folder; name the job's --run-dir")
    ours = [launch for launch in launches if launch.pod == socket.gethostname()]
    if not ours:
        raise ResilError(f"that job was started on {launches[-1].pod}; run this there")
    launch = ours[-1]
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_ANSWER_TIMEOUT_S)
        try:
            connection.connect(f"\0{launch.socket}")
            with connection.makefile(errors="replace") as reply:
                answer = reply.read()
        except TimeoutError:
            raise ResilError(
                f"waited {_ANSWER_TIMEOUT_S:g} s for the launcher (pid {launch.pid}); "
                "it may be suspended"
            ) from None
        except OSError:
            raise ResilError(f"the job in {folder} is not running") from None
    if not answer:
        raise ResilError("the launcher did not answer; run this as the job's own user")
    return answer
