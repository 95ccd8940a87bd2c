"""JSON messages, with descriptors attached, between the processes of one node."""

import json
import os
import select
import socket
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

from resil.core.system.files import anonymous_file

Message = dict[str, Any]

_PACKET_BYTES = 1 << 16
_MOST_FDS = 253  # This is the kernel's own limit.
_IN_A_FILE = b"file"
_SEND_TIMEOUT_S = 5.0


class _Socket(socket.socket):
    def __del__(self) -> None:
        """Stay open, with no ResourceWarning: a worker's link lasts as long as its process."""


class Channel:
    """One end of a packet socket. Each message arrives whole, however many processes write."""

    def __init__(self, fd: int) -> None:
        self._socket = _Socket(fileno=fd)
        # This undoes a default timeout that the script may have set for its own sockets.
        self._socket.setblocking(True)

    @classmethod
    def pair(cls) -> tuple["Channel", int]:
        """Return our end, and the descriptor of the end to hand to the other process."""
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        return cls(ours.detach()), theirs.detach()

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def hang_up(self) -> None:
        """End the connection, and so wake a thread that waits in `receive`. That one closes it."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def send(self, kind: str, /, fds: Sequence[int] = (), **fields: object) -> None:
        """Raises OSError if the other end is gone, or takes nothing for some seconds."""
        packet = json.dumps({"kind": kind, **fields}).encode()
        with ExitStack() as cleanup:
            if len(packet) > _PACKET_BYTES:  # A command line can outgrow a socket's buffer.
                file = cleanup.enter_context(open(anonymous_file("resil-message"), "wb"))
                file.write(packet)
                file.seek(0)
                packet, fds = _IN_A_FILE, [*fds, file.fileno()]
            if not self._ready(select.POLLOUT, _SEND_TIMEOUT_S):
                raise TimeoutError(f"a {kind!r} message was not taken in {_SEND_TIMEOUT_S:g} s")
            socket.send_fds(self._socket, [packet], list(fds))

    def receive(self, timeout_s: float | None) -> Message | None:
        """The next message, with its descriptors under "fds"; None if none came in time.

        Raises EOFError once the other end is closed. That also bounds a wait with no timeout.
        """
        if not self._ready(select.POLLIN, timeout_s):
            return None
        try:
            packet, fds, _, _ = socket.recv_fds(self._socket, _PACKET_BYTES, _MOST_FDS)
        except ConnectionError:
            raise EOFError from None
        if not packet:
            raise EOFError
        for fd in fds:
            os.set_inheritable(fd, False)
        if packet == _IN_A_FILE:
            with open(fds.pop(), "rb") as file:
                packet = file.read()
        return {**json.loads(packet), "fds": fds}

    def _ready(self, condition: int, timeout_s: float | None) -> bool:
        poller = select.poll()
        poller.register(self._socket, condition)
        return bool(poller.poll(None if timeout_s is None else max(timeout_s, 0) * 1000))
