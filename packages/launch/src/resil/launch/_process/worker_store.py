"""The c10d store through which the workers find each other.

The launcher owns the listening socket, so the port is ours before any worker starts, and a
worker that connects early waits in the backlog instead of backing off. The process that serves
it is started at the first connection: a job that never connects never pays for torch.
"""

import logging
import os
import socket
from collections.abc import Callable

from resil.core import UsageError
from resil.core.ipc.channel import Channel
from resil.launch._process.loop import Loop

_log = logging.getLogger("resil.launch")

_RESET_TIMEOUT_S = 10.0
_MAX_FAILED_STARTS = 3

HOST = "the process that serves the workers' store"


def listening_socket(address: str, port: int) -> socket.socket:
    """An empty address stands for all of them."""
    both = not address and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family, backlog=4096, dualstack_ipv6=both)


class Listener:
    def __init__(self, address: str, port: int) -> None:
        try:
            self.socket = listening_socket(address, port)
        except OSError as error:
            raise UsageError(
                f"cannot listen on {address} port {port} ({os.strerror(error.errno or 0)}); "
                "leave out --master-addr and --master-port to get a free port"
            ) from None
        self.address = address or "127.0.0.1"  # This machine reaches the port here.
        self.port: int = self.socket.getsockname()[1]


class WorkerStore:
    def __init__(
        self,
        listener: Listener,
        loop: Loop,
        start_host: Callable[[int], None],
        on_unserved: Callable[["WorkerStore"], None],
    ) -> None:
        """`start_host` runs `store_host.main` somewhere, on the descriptor that it is given.

        `on_unserved` is called when a worker connects, and no host can be started.
        """
        self._listener, self.port = listener, listener.port
        self._loop = loop
        self._start_host, self._on_unserved = start_host, on_unserved
        self._failed_starts = 0
        self._host: Channel | None = None
        self.host_pid: int | None = None  # It is set while the host is serving.

    def renew(self) -> None:
        """Have an empty store ready for the next attempt."""
        self._failed_starts = 0
        if self._host and self.host_pid:
            self._ask_for_store(self._host)
            if self._loop.wait_for(lambda: self.host_pid or not self._host, _RESET_TIMEOUT_S):
                if self._host:
                    return
            else:
                _log.warning("waited %g s for a new store; replacing its host", _RESET_TIMEOUT_S)
        self.close()
        self._refuse_backlog()
        self._loop.on_readable(self._listener.socket.fileno(), self._on_first_connection)

    def close(self) -> None:
        self._loop.forget(self._listener.socket.fileno())
        if self._host:
            self._loop.forget(self._host.fileno())
            self._host.close()
        self._host = self.host_pid = None

    def serve_now(self) -> None:
        if not self._host:
            self._on_first_connection()

    def _on_first_connection(self) -> None:
        if self._failed_starts >= _MAX_FAILED_STARTS:
            # Refusing is not enough, as torch's client would try again for half an hour.
            self._refuse_backlog()
            self._on_unserved(self)
            return
        self._loop.forget(self._listener.socket.fileno())
        self._host, theirs = Channel.pair()
        self._loop.on_readable(self._host.fileno(), self._read)
        self._ask_for_store(self._host)
        self._start_host(theirs)
        os.close(theirs)

    def _ask_for_store(self, host: Channel) -> None:
        self.host_pid = None
        listener = self._listener
        try:
            fds = [listener.socket.fileno()]
            host.send("serve", fds, address=listener.address, port=listener.port)
        except OSError:
            self.close()

    def _read(self) -> None:
        try:
            if self._host and (message := self._host.receive(0)):
                self.host_pid = message["pid"]
        except EOFError:
            _log.warning("%s has died%s", HOST, "" if self.host_pid else " while it was starting")
            self._failed_starts = 0 if self.host_pid else self._failed_starts + 1
            self.close()
            self._loop.on_readable(self._listener.socket.fileno(), self._on_first_connection)

    def _refuse_backlog(self) -> None:
        """Close the connections that wait for a store that is not coming."""
        self._listener.socket.setblocking(False)
        try:
            while True:
                self._listener.socket.accept()[0].close()
        except OSError:
            pass
