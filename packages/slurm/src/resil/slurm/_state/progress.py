"""How far an experiment has got, from its events."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from resil.core.hooks.steps import resumed_from
from resil.core.records import events
from resil.core.records.checks import DamagedRecordError
from resil.core.records.event_files import load_events
from resil.slurm._state.stored import FORMAT_VERSION, read_stored, write_stored

_KINDS: tuple[type[events.Event], ...] = (events.JobStart, events.Attempt, events.Restore)
_KINDS += (events.FirstStep, events.Steps, events.Save, events.Failure, events.Provenance)
_KINDS += (events.Unprotected,)
_CACHE = ".progress.json"
_WORTH_CACHING_BYTES = 20_000


class Progress(Struct, kw_only=True):
    """An experiment's progress. `step` covers all of its jobs, and the rest only the latest."""

    version: int = FORMAT_VERSION
    restarts: int = 0
    step: int | None = None
    cause: str | None = None  # This is the root cause of the latest failure.
    began_again: bool = False  # If set, a requeued job trains with no sign of having resumed.
    unprotected: str | None = None  # This problem has come since the latest save.
    changed_files: list[str] = []
    commit: str | None = None
    is_clean: bool | None = None
    nodes: str | None = None
    event_bytes: int = 0


def read_progress(folder: str) -> Progress:
    """Summarize the events. Most experiments are over, so the answer is cached until they grow."""
    try:
        with os.scandir(f"{folder}/events") as files:
            size = sum(file.stat().st_size for file in files)
    except OSError:
        return Progress()
    if size > _WORTH_CACHING_BYTES:
        with suppress(OSError, DamagedRecordError):  # The events have all that the cache has.
            if (known := read_stored(Path(folder, _CACHE), Progress)).event_bytes == size:
                return known
    progress = summarize(load_events(folder, *_KINDS))
    progress.event_bytes = size
    if size > _WORTH_CACHING_BYTES:
        with suppress(OSError):
            write_stored(Path(folder, _CACHE), progress)
    return progress


def summarize(record: Iterable[events.Event]) -> Progress:
    progress, base, attempt = Progress(), 0, None
    failed: set[object] = set()
    must_resume = False
    lasting_lapse = None  # No save mends this one.
    for event in record:
        match event:
            case events.JobStart():
                if not event.requeues:
                    progress = Progress(step=progress.step)
                must_resume = bool(event.requeues and progress.step)
                progress.changed_files = event.changed_files
                progress.cause, attempt, failed = None, None, set()
            case events.Provenance():
                progress.commit, progress.is_clean = event.commit, event.is_clean
                progress.nodes = event.nodes
            case events.Attempt() if event.attempt != attempt:
                progress.restarts += attempt in failed
                base, attempt = 0, event.attempt
                must_resume &= not event.checkpoint
            case events.Restore(step) if step:
                base, must_resume = resumed_from(base or None, step) or 0, False
            case events.FirstStep():
                if isinstance(event.from_step, int) and event.from_step:
                    base, must_resume = resumed_from(base or None, event.from_step) or 0, False
                progress.began_again |= must_resume and event.had_state is not True
                progress.step, must_resume = base + 1, False
            case events.Steps():
                progress.step = base + event.steps
            case events.Save():
                progress.step = max(progress.step or 0, event.step)
                progress.unprotected = lasting_lapse
            case events.Unprotected():
                progress.unprotected = event.problem
                lasting_lapse = event.problem if event.is_lasting else lasting_lapse
            case events.Failure() if event.attempt not in failed:
                progress.cause = event.cause
                failed.add(event.attempt)
    return progress
