"""The record of a run: versioned JSON Lines, one file for each writer. See docs/formats.md."""

import json
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from resil.core._appender import Appender

FORMAT_VERSION = 1
_FOLDER = "events"


class EventWriter:
    """Appends to a file of its own, since appends from several hosts can collide on NFS."""

    def __init__(self, run_dir: Path | None, writer: str) -> None:
        name = f"{writer}.{socket.gethostname()}.{os.getpid()}.jsonl"
        self._file = Appender(run_dir / _FOLDER / name) if run_dir else None

    def write(self, event: str, **fields: object) -> None:
        if self._file:
            record = {"version": FORMAT_VERSION, "time": time.time(), "event": event, **fields}
            self._file.write(json.dumps(record).encode() + b"\n")

    def close(self) -> None:
        if self._file:
            self._file.close()


def read_events(run_dir: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """All events of a live or finished run, oldest first. A line that was cut off is skipped."""
    files = sorted(Path(run_dir, _FOLDER).glob("*.jsonl"))
    return sorted((event for file in files for event in _read(file)), key=lambda e: e["time"])


def _read(file: Path) -> Iterator[dict[str, Any]]:
    with file.open("rb") as lines:
        for line in lines:
            try:
                event = json.loads(line)
            except ValueError:
                continue
            if isinstance(event, dict) and isinstance(event.get("time"), int | float):
                yield event
