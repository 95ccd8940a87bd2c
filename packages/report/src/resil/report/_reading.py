"""Read a run's event files into launchers and their attempts, and put all on one clock."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median

from resil.core.hooks.steps import resumed_from
from resil.core.records import events
from resil.core.records.event_files import event_files, parse_event, unreadable
from resil.core.records.events import Event
from resil.core.stragglers import Pace

_SAVES = (events.Save, events.SnapshotSaved, events.TrainerSaved)
_MOST_SAMPLES = 2000  # About this many samples of memory are read from each file.


@dataclass(slots=True)
class Attempt:
    """One attempt, as one node saw it or as all nodes saw it together."""

    began: float
    ended: float  # If the launcher vanished, this is the time of its last event.
    closed: bool = False  # This is True once the exit of a worker is on record.
    first_step: float | None = None
    from_step: int | None = None
    restore: events.Restore | None = None
    steps: int = 0
    snapshots: int = 0
    snapshots_s: float = 0.0  # Training waited this long for all of them together.
    trouble: float | None = None  # The first worker to exit with an error did so at this time.
    hung_from: float | None = None
    hung_until: float | None = None
    stop: float | None = None
    stop_reason: str | None = None
    failure: events.Failure | None = None
    counts: list[tuple[float, int]] = field(default_factory=list)  # It had made so many steps then.
    rolled_back: bool = False
    saves: list[tuple[float, float, float]] = field(default_factory=list)  # (at, blocked, written)

    @property
    def cause(self) -> str | None:
        return self.failure.cause if self.failure else None


@dataclass
class Launcher:
    host: str
    began: float
    ended: float
    rendezvous: str | None = None  # The launchers of one job share this id.
    status: int | None = None
    shift: float = 0.0  # Adding this to the launcher's times brings them onto the job's clock.
    node_rank: int = 0
    failure: events.Failure | None = None  # This is its last, which may be before any attempt.
    attempts: dict[int, Attempt] = field(default_factory=dict)
    step_times: list[tuple[float, float]] = field(default_factory=list)
    memory: list[tuple[float, float]] = field(default_factory=list)
    paces: dict[tuple[int, str], Pace] = field(default_factory=dict)  # By (attempt, container).


@dataclass
class EventLog:
    launchers: list[Launcher] = field(default_factory=list)
    job_starts: list[tuple[float, float]] = field(default_factory=list)  # (started, submitted)
    requeues: list[tuple[float, str]] = field(default_factory=list)
    rollbacks: set[tuple[object, int, bool]] = field(default_factory=set)  # (attempt, step, skip)
    bad_numbers: dict[int, str] = field(default_factory=dict)  # Training went on after these steps.
    phases: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    commands: dict[str, str] = field(default_factory=dict)  # The keys are containers.
    # These hold (at, step, path).
    checkpoints: list[tuple[float, int | None, str]] = field(default_factory=list)
    saved_snapshots: set[int] = field(default_factory=set)  # A launcher wrote these steps to disk.
    provenance: list[events.Provenance] = field(default_factory=list)
    job_ends: list[tuple[float, str]] = field(default_factory=list)  # (at, note)
    lapses: list[str] = field(default_factory=list)  # These left the run unprotected.
    skipped: int = 0


def read_run(*run_dirs: str | os.PathLike[str]) -> EventLog:
    record = EventLog()
    for file in (file for run_dir in run_dirs for file in event_files(run_dir)):
        reader = _Reader(record)
        try:
            for at, event in _events(file, record):
                try:
                    reader.take(at, event)
                except OverflowError:
                    record.skipped += 1
        except OSError as error:
            raise unreadable(file, error) from None
    return record


def launches(record: EventLog) -> list[list[Launcher]]:
    """Group the launchers by job, and align their clocks by when each attempt began."""
    groups = defaultdict(list)
    for launcher in record.launchers:
        groups[launcher.rendezvous or id(launcher)].append(launcher)
    for group in groups.values():
        group.sort(
            key=lambda launcher: (min(launcher.attempts, default=math.inf), launcher.node_rank)
        )
        began: dict[int, float] = {}
        for launcher in group:
            gaps = [
                began[n] - attempt.began for n, attempt in launcher.attempts.items() if n in began
            ]
            launcher.shift = median(gaps) if gaps else 0.0
            began = {n: a.began + launcher.shift for n, a in launcher.attempts.items()} | began
    return sorted(groups.values(), key=lambda group: group[0].began)


def _events(file: str, record: EventLog) -> Iterator[tuple[float, Event]]:
    """Yield a file's events, with times that never go back and with usage samples thinned out."""
    latest, correction = 0.0, 0.0
    stride = max(os.path.getsize(file) // (_MOST_SAMPLES * 1000), 1)
    samples = 0
    with open(file, "rb") as lines:
        for line in lines:
            if stride > 1 and b'"event": "usage"' in line and (samples := samples + 1) % stride:
                continue
            event = parse_event(line)
            if event is None:
                record.skipped += 1
                continue
            at = event.time + correction
            if at < latest:
                correction, at = correction + latest - at, latest
            latest = at
            yield at, event


class _Reader:
    """It compares types, because `isinstance` and `match` are slow on a million structs."""

    def __init__(self, record: EventLog) -> None:
        self._record = record
        self._launcher: Launcher | None = None
        self._attempt: Attempt | None = None
        self._counted = 0.0, 0  # This is the time of the last count of steps, and that count.

    def take(self, at: float, event: Event) -> None:
        launcher = self._launcher
        if type(event) in _SAVES and (path := getattr(event, "path", None)):
            self._record.checkpoints.append((at, getattr(event, "step", None), path))
        if type(event) is events.Launch:
            self._launcher = Launcher(event.pod, at, at, event.meeting or None)
            self._attempt = None
            self._record.launchers.append(self._launcher)
        elif type(event) is events.JobStart:
            self._record.job_starts.append((at, event.submitted_at))
        elif type(event) is events.Requeue:
            self._record.requeues.append((at, event.reason))
        elif type(event) is events.Provenance:
            self._record.provenance.append(event)
        elif type(event) is events.JobEnd:
            self._record.job_ends.append((at, event.note))
        elif launcher:
            launcher.ended = at
            if type(event) is events.Failure:
                launcher.failure = event
            if type(event) is events.Attempt:
                self._attempt = launcher.attempts[event.attempt] = Attempt(at, at)
                launcher.node_rank = event.node_rank
                if event.checkpoint:
                    self._record.checkpoints.append((at, None, event.checkpoint))
            elif type(event) is events.Start:
                self._record.commands[event.container] = event.command
            elif type(event) is events.End:
                launcher.status = event.status
            elif self._attempt:
                self._take_in_attempt(at, event, launcher, self._attempt)

    def _take_in_attempt(self, at: float, event: Event, launcher: Launcher, now: Attempt) -> None:
        if not now.closed:
            now.ended = at
        if type(event) is events.Steps:
            now.steps = event.steps
            since, count = self._counted
            if now.steps > count and now.first_step and event.is_last is not True:
                launcher.step_times.append((at, (at - since) / (now.steps - count)))
            self._counted = at, now.steps
            if event.is_last is not True:
                now.counts.append(self._counted)
        elif type(event) is events.Snapshots:
            now.snapshots, now.snapshots_s = max(event.count, 0), event.blocked_s
        elif type(event) is events.SnapshotSaved:
            self._record.saved_snapshots.add(event.step)
        elif type(event) is events.Usage:
            launcher.memory.append((at, sum(worker.memory for worker in event.workers.values())))
            for name, worker in event.workers.items():
                if worker.pace:
                    launcher.paces[event.attempt or 0, name] = Pace(*worker.pace)
        elif type(event) is events.FirstStep:
            now.first_step, now.steps, self._counted = at, 1, (at, 1)
            for name, seconds in (event.phases or {}).items():
                self._record.phases[name].append(seconds)
            if isinstance(event.from_step, int):
                now.from_step = resumed_from(now.from_step, event.from_step)
        elif type(event) is events.Restore and now.first_step is None:
            now.from_step, now.restore = event.step, event
        elif type(event) is events.Save:
            blocked_s, write_s = event.blocked_s, event.write_s
            now.saves.append((at - write_s - blocked_s, blocked_s, write_s))
        elif type(event) is events.Rollback:  # Every node records it.
            now.rolled_back = True
            attempt = launcher.rendezvous or id(launcher), event.attempt
            self._record.rollbacks.add((attempt, event.step, event.skipped))
        elif type(event) is events.Nonfinite and event.action == "warn":
            self._record.bad_numbers.setdefault(event.step, event.problem)
        elif type(event) is events.Unprotected:
            self._record.lapses.append(event.problem)
        elif type(event) is events.Hang:
            now.hung_from, now.hung_until = at - event.silent_s, at
        elif type(event) is events.Notice and not now.closed:
            now.stop, now.stop_reason = now.stop or at, event.reason
        elif type(event) is events.WorkerAgreedStop:
            now.stop = at
        elif type(event) is events.Exit:
            now.closed = True
            if event.returncode != 0:
                now.trouble = min(now.trouble or at, at - event.ago_s)
        elif type(event) is events.Failure and now.failure is None:
            now.failure = event
