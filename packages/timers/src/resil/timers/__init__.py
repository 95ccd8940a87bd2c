"""Deadlines, heartbeats and the watchdog that enforces them. See docs/hangs.md.

Importing this does not import torch.
"""

from resil.timers._client import FileTimerClient, configure, expires
from resil.timers._progress import heartbeat, section
from resil.timers._request import FileTimerRequest
from resil.timers._server import FileTimerServer

__all__ = [
    "FileTimerClient",
    "FileTimerRequest",
    "FileTimerServer",
    "configure",
    "expires",
    "heartbeat",
    "section",
]
