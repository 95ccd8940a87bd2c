"""The record of a run, as typed events. docs/reference/formats.md describes the files.

Writers fill in every field. A default only lets a reader accept a line that lacks the field,
and a field that is UNSET is left out of the line.
"""

import re
from typing import Annotated, Any

from msgspec import UNSET, Meta, Struct, UnsetType

Seconds = Annotated[float, Meta(ge=0, lt=1e11)]


def _name_in_files(class_name: str) -> str:
    return re.sub(r"\B(?=[A-Z])", "_", class_name).lower()


class Event(Struct, kw_only=True, tag_field="event", tag=_name_in_files, gc=False):
    """A reader gets a bare Event for a kind that a later release has added."""

    time: Seconds = 0.0


class AttemptEvent(Event, kw_only=True):
    attempt: int | UnsetType = UNSET  # The launcher fills this in.


class Launch(Event):
    pod: str
    run_id: str = ""
    pid: int = 0
    socket: str = ""
    meeting: str | None = None  # The launchers of one job have the same value.


class Attempt(Event):
    attempt: int
    checkpoint: str | None = None
    nodes: int = 1
    node_rank: int = 0


class Start(AttemptEvent):
    container: str = ""
    pid: int = 0
    warm: bool = False
    command: str = ""


class FirstStep(AttemptEvent):
    recovery_s: float | None = None
    from_step: int | UnsetType = UNSET
    had_state: bool | UnsetType = UNSET
    phases: dict[str, Seconds] | UnsetType = UNSET  # They add up to `recovery_s`.


class Steps(AttemptEvent):
    steps: int
    is_last: bool | UnsetType = UNSET


class Snapshots(AttemptEvent):
    """The totals of the attempt so far, on the worker of this node that has waited longest."""

    count: int = 0
    blocked_s: Seconds = 0.0


class WorkerUsage(Struct, gc=False):
    memory: int
    cpu: float = 0.0
    pace: tuple[Seconds, Seconds, Seconds] | UnsetType = UNSET  # This is a `stragglers.Pace`.


class Usage(AttemptEvent):
    workers: dict[str, WorkerUsage]
    memory_limit: int = 0
    gpus: list[dict[str, Any]] | UnsetType = UNSET


class GpuError(AttemptEvent):
    error: str


class Unfit(Event):
    reason: str


class Notice(Event):
    reason: str
    signal: str = ""


class WorkerNotice(AttemptEvent):
    container: str | UnsetType = UNSET


class WorkerAgreedStop(AttemptEvent):
    container: str | UnsetType = UNSET


class Restore(AttemptEvent):
    step: int
    source: str = ""
    seconds: float = 0.0


class Save(AttemptEvent):
    blocked_s: Seconds
    write_s: Seconds
    step: int = 0
    path: str | UnsetType = UNSET


class SnapshotSaved(AttemptEvent):
    step: int
    seconds: Seconds = 0.0
    path: str | UnsetType = UNSET


class TrainerSaved(AttemptEvent):
    """transformers has no hook before a save, so unlike a `Save` this has no duration."""

    step: int
    path: str = ""


class Unprotected(AttemptEvent):
    """A save has failed, or resil's own code has. A later `Save` shows that this is over."""

    problem: str
    traceback: str = ""
    is_lasting: bool = False  # Saves go on, but a resume would refuse them.


class Nonfinite(AttemptEvent):
    step: int
    problem: str = ""
    action: str = "warn"


class Rollback(AttemptEvent):
    step: int  # This is the step that went bad.
    skipped: bool = False


class Hang(Event):
    container: str = ""
    reason: str = ""
    silent_s: Seconds = 0.0


class Stall(Event):
    container: str
    silent_s: float
    place: str | None


class Exit(AttemptEvent):
    returncode: int | None
    container: str = ""
    steps: int = 0
    ago_s: Seconds = 0.0


class Failure(AttemptEvent):
    cause: str
    container: str | None = None
    status: int = 1
    oom_kills: int | None = None
    host: str = ""
    log: str | None = None
    details: str = ""  # This is the whole "Root cause" message, with the stacks of a hang.
    traceback: str = ""
    remark: str = ""  # This says what resil did next, or why it gave up.


class End(Event):
    status: int
    lost_node: bool = False
    broken_host: str | UnsetType = UNSET  # This node has a broken GPU, and should be avoided.


class JobStart(Event):
    submitted_at: Seconds
    job_id: str = ""
    requeues: int = 0
    changed_files: list[str] = []


class Provenance(Event):
    nodes: str = ""
    commit: str | None = None
    is_clean: bool | None = None
    python: str = ""
    packages: dict[str, str] = {}


class Requeue(Event):
    reason: str
    job_id: str = ""


class JobEnd(Event):
    job_id: str
    status: int
    note: str = ""
