"""Leave the user's terminal as we found it, with all the output on it."""

import logging
import os
import termios
from contextlib import ExitStack, suppress

from resil.core.text import format_duration
from resil.launch._output.console import console
from resil.launch._output.routes import STDERR, STDOUT

_log = logging.getLogger("resil.launch")


def flush_consoles(grace_s: float) -> None:
    """Nothing is left to supervise, so a reader such as `less` may take its time."""
    if False in [console(stream).flush(grace_s) for stream in (STDOUT, STDERR)]:
        waited = format_duration(grace_s)
        _log.warning("waited %s (--grace) for the output to be read; it is in the logs", waited)


def restore_terminal_later(undo: ExitStack) -> None:
    """Put the modes back when `undo` closes. A worker that is killed at a prompt turns echo off."""

    def in_foreground() -> bool:
        return os.tcgetpgrp(0) == os.getpgrp()

    def restore() -> None:
        with suppress(OSError, termios.error):
            if in_foreground():
                termios.tcsetattr(0, termios.TCSANOW, modes)

    with suppress(OSError, termios.error):
        if in_foreground():
            modes = termios.tcgetattr(0)
            undo.callback(restore)
