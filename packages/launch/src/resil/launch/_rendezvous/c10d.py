"""A rendezvous store on torch's TCPStore. A child process speaks to it, since that needs torch."""

import errno
import os
import socket
import subprocess
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from resil.core import UsageError
from resil.core.ipc.channel import Channel
from resil.launch._helpers import linux
from resil.launch._process.spawners import BOOT_FILE, boot_environment
from resil.launch._process.worker_store import listening_socket
from resil.launch._rendezvous.store import StoreError, StoreGoneError
from resil.launch._spec import addresses
from resil.launch._spec.entrypoint import python_with_torch
from resil.launch._spec.options import RendezvousOptions

_EXIT_TIMEOUT_S = 10.0


class C10dBackend:
    """Starts that child, which also hosts the store if this node is the host."""

    def __init__(self, rendezvous: RendezvousOptions, job_id: str) -> None:
        self._endpoint = endpoint = rendezvous.endpoints[0]
        listener = _listen_if_host(rendezvous)
        self.is_hosted_here = listener is not None
        self._channel, theirs = Channel.pair()
        boot = boot_environment(
            "c10d_store",
            launcher=os.getpid(),
            channel_fd=theirs,
            listen_fd=listener and listener.fileno(),
            host=_reach(listener) if listener else addresses.numeric(endpoint.host),
            port=endpoint.port,
            prefix=f"resil/{job_id}",
            silence_s=rendezvous.silence_s,
            timeout_s=rendezvous.read_timeout_s,
        )
        # The store asks DNS about each new connection, and serves nobody while it waits.
        env = {"RES_OPTIONS": "timeout:1 attempts:1", **os.environ, **boot}
        with linux.signals_blocked():  # The child inherits this. Slurm signals all of a job.
            self._process = subprocess.Popen(
                [python_with_torch(), BOOT_FILE],
                env={**env, "TORCH_CPP_LOG_LEVEL": "FATAL"},
                pass_fds=[theirs, *([listener.fileno()] if listener else [])],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )
        os.close(theirs)
        if listener:
            listener.close()

    def connect(self) -> "C10dStore":
        if not self.is_hosted_here:  # torch's own retries are silent, and take seconds.
            try:
                socket.create_connection(self._endpoint, timeout=2).close()
            except (OSError, UnicodeError) as error:
                raise StoreError(str(getattr(error, "strerror", None) or error)) from None
        return self.connection()

    def connection(self) -> "C10dStore":
        ours, theirs = Channel.pair()
        with suppress(OSError):  # If this fails, the first call will say so.
            self._channel.send("connect", [theirs])
        os.close(theirs)
        return C10dStore(self, ours)

    def close(self) -> None:
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_TIMEOUT_S)
        self._channel.close()


class C10dStore:
    def __init__(self, backend: C10dBackend, channel: Channel) -> None:
        self._backend = backend
        self._channel = channel

    def clone(self) -> "C10dStore":
        return self._backend.connection()

    def close(self) -> None:
        self._channel.close()

    def __getattr__(self, method: str) -> Callable[..., Any]:
        """Every other call of a `Store` goes to the child, which has a method of that name."""
        return partial(self._call, method)

    def _call(self, method: str, *arguments: object) -> Any:
        """The child bounds the wait, and the launcher gives up on the session in any case."""
        try:
            self._channel.send(method, arguments=arguments)
            reply = self._channel.receive(None)
        except (OSError, EOFError):
            raise StoreGoneError("the process that speaks to it has died") from None
        assert reply
        if "error" in reply:
            raise StoreGoneError(reply["error"])
        return reply["result"]


def _listen_if_host(rendezvous: RendezvousOptions) -> socket.socket | None:
    host, port = rendezvous.endpoints[0]
    if not (addresses.is_this_machine(host) if rendezvous.is_host is None else rendezvous.is_host):
        return None
    try:
        return listening_socket(
            addresses.numeric(host) if addresses.is_loopback(host) else "", port
        )
    except OSError as error:
        if rendezvous.is_host is None and error.errno == errno.EADDRINUSE:
            return None  # Another launcher on this machine came first.
        raise UsageError(
            f"cannot host the job's store on port {port} ({os.strerror(error.errno or 0)}); "
            "give every node another port"
        ) from None


def _reach(listener: socket.socket) -> str:
    address: str = listener.getsockname()[0]
    return address if addresses.is_loopback(address) else "127.0.0.1"
