"""Give each event to the command of `--on-event`."""

import os
import signal
import subprocess
import threading
from contextlib import suppress

from resil.core.records import events
from resil.core.records.event_files import as_line
from resil.launch._notifications.outbox import Outbox

_LIMIT_S = 30


class EventHook:
    def __init__(self, command: str) -> None:
        # With `timeout`, the limit holds even if the launcher is killed.
        self._argv = ["timeout", "-s", "KILL", str(_LIMIT_S), "sh", "-c", command]
        self._process: subprocess.Popen[bytes] | None = None
        self._is_closed, self._starting = False, threading.Lock()
        self._outbox = Outbox("--on-event", self._run)

    def on_event(self, event: events.Event) -> None:
        self._outbox.put(as_line(event))

    def close(self) -> None:
        self._outbox.close()
        with self._starting:
            self._is_closed = True
            self._kill()

    def _run(self, line: bytes) -> str | None:
        with self._starting:
            if self._is_closed:
                return None
            try:
                self._process = process = subprocess.Popen(
                    self._argv, stdin=subprocess.PIPE, start_new_session=True
                )
            except OSError as error:
                return f"cannot start {self._argv[0]} ({error.strerror})"
        process.communicate(line)
        with self._starting:
            self._kill()  # It may have left something in the background.
        if process.returncode in (-signal.SIGKILL, 128 + signal.SIGKILL):
            return f"the command was killed; it may take {_LIMIT_S} s for one event"
        return f"the command exited {process.returncode}" if process.returncode else None

    def _kill(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
