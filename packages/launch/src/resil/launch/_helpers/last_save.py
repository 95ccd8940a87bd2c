"""The process that writes snapshots to disk when no worker is left to do so."""

from __future__ import annotations

import importlib
import os
import signal
import traceback
from typing import NoReturn

from resil.core.ipc.channel import Channel
from resil.launch._helpers import linux


def main(channel_fd: int) -> NoReturn:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # Slurm signals every process.
    linux.rename_process("resil-last-save")
    try:
        # The launcher does not depend on that package. It is here only if the script has used it.
        importlib.import_module("resil.checkpoint._last_save").serve(Channel(channel_fd))
    except (EOFError, ConnectionError):
        pass
    except Exception:
        traceback.print_exc()
    os._exit(0)  # A fork of a worker must not run the script's exit handlers.
