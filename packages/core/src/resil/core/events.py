"""The record of a run: versioned JSON Lines, one file for each writer. See docs/formats.md."""

import json
import os
import socket
import time
from collections.abc import Callable, Collection, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from resil.core.files import Appender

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
    return sorted(events_named(run_dir, None), key=lambda event: event["time"])


def event_files(run_dir: str | os.PathLike[str]) -> list[str]:
    folder = os.path.join(run_dir, _FOLDER)
    try:
        return [
            f"{folder}/{name}" for name in sorted(os.listdir(folder)) if name.endswith(".jsonl")
        ]
    except OSError:
        return []


def events_named(
    run_dir: str | os.PathLike[str], names: Collection[str] | None
) -> Iterator[dict[str, Any]]:
    """One writer after another, in little memory."""
    for file in event_files(run_dir):
        with open(file, "rb") as lines:
            for event in filter(None, map(parse_event, lines)):
                if names is None or str(event.get("event")) in names:
                    yield event


def parse_event(line: bytes) -> dict[str, Any] | None:
    try:
        event = _fast_decoder()(line)
    except (ValueError, RecursionError):
        try:
            event = json.loads(line)  # Python writes NaN and lone surrogates; strict JSON has none
        except (ValueError, RecursionError):
            return None
    return event if type(event) is dict and type(event.get("time")) in (int, float) else None


@cache
def _fast_decoder() -> Callable[[bytes], Any]:
    from msgspec.json import decode  # a worker's interpreter may lack it, and only writes

    return decode
