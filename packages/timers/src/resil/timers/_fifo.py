"""The server's end of the named pipe."""

import errno
import fcntl
import os
import stat
from contextlib import suppress

from resil.core import UsageError

_PIPE_BYTES = 1 << 20  # Linux gives no more without privileges. It holds about 10,000 requests.


class PipeInUseError(UsageError):
    """A live server is reading that pipe."""


class Fifo:
    def __init__(self, path: str | None) -> None:
        """Make a named pipe, or with no path an anonymous one, which can never be left behind."""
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
        """Return all that is in the pipe now, without waiting."""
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
    """Open the pipe for writing too, so that the server never waits for a client or reads EOF."""
    return os.open(path, os.O_RDWR | os.O_NONBLOCK)


def _create(path: str) -> int:
    """Make the pipe, and name it only once it is open, so that no other server finds it stale."""
    draft = f"{path}.{os.urandom(4).hex()}"
    os.mkfifo(draft, 0o600)
    try:
        os.chmod(draft, 0o600)  # The umask may have taken bits away.
        fd = _open_for_good(draft)
        try:
            _remove_if_stale(path)
            os.link(draft, path)  # Unlike a rename, this fails if another server was quicker.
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
        if error.errno != errno.ENXIO:  # ENXIO means that the pipe has no reader.
            raise
    else:
        raise PipeInUseError(f"another server is reading {path}; stop it, or choose another path")
    if os.path.samestat(found, os.lstat(path)):
        os.unlink(path)
