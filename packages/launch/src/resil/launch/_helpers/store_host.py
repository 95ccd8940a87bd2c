"""The process that serves the workers' c10d store, empty again for each attempt.

A reused store would hand gloo the last attempt's addresses. A store inside rank 0 would go
when that rank finishes first, and freeze when it is stopped.
"""

import os
import signal
from contextlib import suppress
from typing import NoReturn

from resil.core.ipc.channel import Channel
from resil.launch._helpers import linux


def main(channel_fd: int) -> NoReturn:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    linux.rename_process("resil-store")
    from torch.distributed import TCPStore

    channel = Channel(channel_fd)
    store = None
    with suppress(EOFError, ConnectionError):
        while request := channel.receive(None):
            del store  # This closes its connections and its copy of the listening socket.
            address, port, (fd,) = request["address"], request["port"], request["fds"]
            store = TCPStore(
                address, port, is_master=True, wait_for_workers=False, master_listen_fd=fd
            )
            channel.send("serving", pid=os.getpid())
    os._exit(0)  # A fork of a worker must not run the script's exit handlers.
