"""Write and read the files of events: JSON Lines, with one file for each writer."""

import json
import os
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, Union

import msgspec

from resil.core._errors import ResilError
from resil.core.masking import mask_urls
from resil.core.records.events import AttemptEvent, Event
from resil.core.system.logs import Appender

FORMAT_VERSION = 1
_FOLDER = "events"

Kind = TypeVar("Kind", bound=Event)

_KINDS = {
    kind.__struct_config__.tag: kind
    for kind in (*Event.__subclasses__(), *AttemptEvent.__subclasses__())
}
_DECODER = msgspec.json.Decoder(Union[tuple(_KINDS.values())])  # noqa: UP007


class EventWriter:
    """Appends to a file of its own, because appends from several hosts can collide on NFS."""

    def __init__(self, run_dir: Path | None, writer: str) -> None:
        name = f"{writer}.{socket.gethostname()}.{os.getpid()}.jsonl"
        self._file = Appender(run_dir / _FOLDER / name) if run_dir else None

    def write(self, event: Event) -> None:
        event.time = time.time()
        if self._file:
            self._file.write(as_line(event))
            self._file.flush()  # The process may end, or be killed, right after this.

    def close(self) -> None:
        if self._file:
            self._file.close()


def as_line(event: Event) -> bytes:
    fields = {"version": FORMAT_VERSION, "time": event.time, **msgspec.to_builtins(event)}
    # Unlike msgspec's encoder, this one accepts a file name that is not UTF-8.
    return mask_urls(json.dumps(fields)).encode() + b"\n"


def event_from(fields: dict[str, Any]) -> Event:
    """Raises ValidationError if the fields do not suit the event that they name."""
    if kind := _KINDS.get(str(fields.get("event"))):
        return msgspec.convert(fields, kind)
    return msgspec.convert({"time": fields.get("time")}, Event)


def parse_event(line: bytes) -> Event | None:
    """Returns None for a line that is cut off or damaged."""
    event = None
    if b"://" in line:  # The first releases masked fewer kinds of URL as they wrote.
        line = mask_urls(line.decode(errors="replace")).encode()
    try:
        event = _DECODER.decode(line)
    except (msgspec.MsgspecError, ValueError, RecursionError):
        with suppress(msgspec.MsgspecError, ValueError):
            event = event_from(_fields_of(line) or {})
    return event if event and event.time else None


def event_files(run_dir: str | os.PathLike[str]) -> list[str]:
    folder = os.path.join(run_dir, _FOLDER)
    with suppress(OSError):
        return sorted(f"{folder}/{name}" for name in os.listdir(folder) if name.endswith(".jsonl"))
    return []


def load_events(run_dir: str | os.PathLike[str], *kinds: type[Kind]) -> list[Kind]:
    """A run's events of the given kinds, oldest first."""
    found = (event for event in map(parse_event, _lines(run_dir)) if isinstance(event, kinds))
    return sorted(found, key=lambda event: event.time)


def read_events(run_dir: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """Return all events of a live or finished run as dicts, oldest first.

    A line that a crash has cut off is skipped.
    """
    return sorted(filter(None, map(_fields_of, _lines(run_dir))), key=lambda event: event["time"])


def _lines(run_dir: str | os.PathLike[str]) -> Iterator[bytes]:
    for file in event_files(run_dir):
        try:
            with open(file, "rb") as lines:
                yield from lines
        except OSError as error:
            raise unreadable(file, error) from None


def unreadable(file: str, error: OSError) -> ResilError:
    return ResilError(f"cannot read {file} ({error.strerror}); make it readable, or move it away")


def _fields_of(line: bytes) -> dict[str, Any] | None:
    with suppress(ValueError, RecursionError):
        fields = json.loads(line)
        if type(fields) is dict and type(fields.get("time")) in (int, float):
            return fields
    return None
