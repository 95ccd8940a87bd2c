import logging
import os
from pathlib import Path

_log = logging.getLogger("resil.core")


class Appender:
    """A log file whose trouble must never end training: it warns once, and keeps trying."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._fd: int | None = None
        self._warned = False

    def write(self, data: bytes) -> None:
        try:
            if self._fd is None:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                self._fd = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
            while data:
                data = data[os.write(self._fd, data) :]
        except OSError as error:
            if not self._warned:
                self._warned = True
                _log.warning("cannot write %s (%s); training goes on", self.path, error.strerror)

    def close(self) -> None:
        fd, self._fd = self._fd, None
        try:
            if fd is not None:
                os.close(fd)
        except OSError as error:  # NFS reports a failed write only now
            _log.warning("cannot write %s (%s)", self.path, error.strerror)
