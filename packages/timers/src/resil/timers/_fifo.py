"""The server's end of the named pipe."""

import errno
import fcntl
import os
import stat
from contextlib import suppress

from resil.core import UsageError

_PIPE_BYTES = 1 << 20  # the most that Linux gives without privileges: 10,000 requests


class PipeInUseError(UsageError):
    """A live server is reading that pipe."""


class Fifo:
    def __init__(self, path: str | None) -> None:
        """With no path it is an anonymous pipe, which not even SIGKILL can leave behind."""
        self._named = path is not None
        if path is None:
            ends = os.pipe()
            self.fd = _open_for_good(f"/proc/self/fd/{ends[0]}")
            self.path = f"/proc/{os.getpid()}/fd/{self.fd}"
            for end in ends:
                os.close(end)
        else:
            self.path = os.path.abspath(path)
            try:
                self.fd = _create(self.path)
            except OSError as error:
                raise UsageError(
                    f"cannot make the pipe {path} ({error.strerror}); choose another path"
                ) from None
        with suppress(OSError):
            fcntl.fcntl(self.fd, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

    def read(self) -> bytes:
        """All that is in the pipe now."""
        try:
            return os.read(self.fd, _PIPE_BYTES)
        except BlockingIOError:
            return b""

    def close(self) -> None:
        with suppress(OSError):
            if self._named and os.path.samestat(os.lstat(self.path), os.fstat(self.fd)):
                os.unlink(self.path)
        os.close(self.fd)


def _open_for_good(path: str) -> int:
    """Being a writer too, we never wait for a client, and never see one's end of file."""
    return os.open(path, os.O_RDWR | os.O_NONBLOCK)


def _create(path: str) -> int:
    """The pipe gets its name only once it is being read, so it never looks stale to a rival."""
    draft = f"{path}.{os.urandom(4).hex()}"
    os.mkfifo(draft, 0o600)
    try:
        os.chmod(draft, 0o600)  # whatever the umask
        fd = _open_for_good(draft)
        try:
            _remove_if_stale(path)
            os.link(draft, path)  # unlike a rename, this fails if a rival was quicker
        except BaseException:
            os.close(fd)
            raise
    finally:
        os.unlink(draft)
    return fd


def _remove_if_stale(path: str) -> None:
    try:
        found = os.lstat(path)
    except FileNotFoundError:
        return
    if not stat.S_ISFIFO(found.st_mode):
        raise UsageError(f"{path} exists and is not a named pipe; choose another path")
    try:
        os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK))
    except OSError as error:
        if error.errno != errno.ENXIO:  # which means that it has no reader
            raise
    else:
        raise PipeInUseError(f"another server is reading {path}; stop it, or choose another path")
    if os.path.samestat(found, os.lstat(path)):
        os.unlink(path)
