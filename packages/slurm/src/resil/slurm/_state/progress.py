"""How far an experiment has got, from its events."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from resil.core.events import events_named
from resil.core.steps import resumed_from

_EVENTS = ("job_start", "attempt", "restore", "first_step", "steps", "save", "failure")
_CACHE = ".progress.json"
_WORTH_CACHING_BYTES = 20_000


class Progress(Struct, kw_only=True):
    """Of the latest job, but for `step`."""

    restarts: int = 0
    step: int | None = None
    cause: str | None = None  # of the latest failure
    began_again: bool = False  # it was requeued, trains, and shows no sign of having resumed
    changed_files: list[str] = []
    event_bytes: int = 0


def read_progress(folder: str) -> Progress:
    """Most experiments are over, so the answer is kept for as long as no event is added."""
    try:
        with os.scandir(f"{folder}/events") as files:
            size = sum(file.stat().st_size for file in files)
    except OSError:
        return Progress()
    if size > _WORTH_CACHING_BYTES:
        with suppress(OSError, msgspec.MsgspecError), open(f"{folder}/{_CACHE}", "rb") as file:
            if (known := msgspec.json.decode(file.read(), type=Progress)).event_bytes == size:
                return known
    progress = summarize(sorted(events_named(folder, _EVENTS), key=lambda event: event["time"]))
    progress.event_bytes = size
    if size > _WORTH_CACHING_BYTES:
        with suppress(OSError):
            Path(folder, _CACHE).write_bytes(msgspec.json.encode(progress))
    return progress


def summarize(events: Iterable[Mapping[str, Any]]) -> Progress:
    progress, base, attempt = Progress(), 0, None
    failed: set[object] = set()
    must_resume = False
    for event in events:
        with suppress(KeyError, TypeError):
            match event["event"]:
                case "job_start":
                    if not event["requeues"]:
                        progress = Progress(step=progress.step)
                    must_resume = bool(event["requeues"] and progress.step)
                    progress.changed_files = list(event["changed_files"])
                    progress.cause, attempt, failed = None, None, set()
                case "attempt" if event["attempt"] != attempt:
                    progress.restarts += attempt in failed
                    base, attempt = 0, event["attempt"]
                    must_resume &= not event.get("checkpoint")
                case "restore" | "first_step":
                    if resumed_at := event.get("step") or event.get("from_step"):
                        base = resumed_from(base or None, resumed_at) or 0
                    must_resume &= not (resumed_at or event.get("had_state"))
                    if event["event"] == "first_step":
                        progress.began_again, must_resume = (
                            progress.began_again or must_resume,
                            False,
                        )
                        progress.step = base + 1
                case "steps":
                    progress.step = base + event["steps"]
                case "save":
                    progress.step = max(progress.step or 0, event["step"])
                case "failure":
                    is_first = event["attempt"] not in failed
                    progress.cause = str(event["cause"]) if is_first else progress.cause
                    failed.add(event["attempt"])
    return progress
