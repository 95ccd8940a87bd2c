"""Deadlines, heartbeats and the timer server, all without torch. See docs/guides/timers.md."""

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
