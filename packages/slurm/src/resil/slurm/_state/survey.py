"""Find out where all of a ledger's jobs stand, in at most two queries."""

import os
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from resil.core.system.files import is_locked
from resil.slurm import _commands
from resil.slurm._commands import JobStatus, SlurmError
from resil.slurm._state.batch import Batch
from resil.slurm._state.ledger import Job, Ledger, Root
from resil.slurm._state.states import MISSING, SUBMITTING, UNKNOWN, is_over, state_after_queue

JOB_TAG = re.compile(r"\.([0-9a-f]{10})$")


@dataclass
class Survey:
    seen: dict[tuple[str, int], JobStatus] = field(default_factory=dict)  # Keys are (tag, index).
    strays: list[str] = field(default_factory=list)  # These live jobs repeat a submission of ours.
    unreachable: SlurmError | None = None

    def of(self, job: Job) -> JobStatus:
        return self.seen.get((job.tag, job.index)) or JobStatus("", job.ended_as or UNKNOWN)


def job_name(label: str, tag: str) -> str:
    return f"{re.sub(r'[^A-Za-z0-9_-]+', '_', label)[:40]}.{tag}"


def survey(
    root: Root, ledger: Ledger, jobs: Collection[Job], warn: Callable[[str], None]
) -> Survey:
    """Find the status of each job, and fill in the ledger's missing ids and final states."""
    found = Survey()
    on_slurm = [job for job in jobs if ledger.submissions[job.tag].cluster == "slurm"]
    queue: dict[str, dict[str, JobStatus]] = {}
    owners = {tag: root.owner(ledger, tag) for tag in {job.tag for job in on_slurm}}
    if on_slurm:
        try:
            queue = _by_tag(_commands.queue({os.getuid(), *owners.values()}))
        except SlurmError as error:
            found.unreachable, on_slurm = error, []
            warn(f"cannot reach Slurm, so the state of its jobs is unknown: {error}")
    for tag, submission in ledger.submissions.items():
        if submission.id is None and not submission.void:
            submission.id = _lost_id(Batch(root.batch(tag)), queue.get(tag, {}))
        live = (job_id for job_id, seen in queue.get(tag, {}).items() if not is_over(seen.state))
        found.strays += [job_id for job_id in live if job_id.partition("_")[0] != submission.id]
    forgotten = []
    for job in on_slurm:
        if (job_id := ledger.id_of(job)) is None:
            found.seen[job.tag, job.index] = JobStatus("", SUBMITTING)
        elif status := queue.get(job.tag, {}).get(job_id):
            # From 24.05, Slurm can requeue a job that has finished, or show it as PREEMPTED.
            has_finished = Batch(root.batch(job.tag)).has_finished(job.index)
            found.seen[job.tag, job.index] = (
                JobStatus(job_id, "COMPLETED") if has_finished else status
            )
        elif job.ended_as is None:
            forgotten.append((job, job_id))
    _look_up(root, forgotten, found, warn)
    for job in on_slurm:  # With PrivateData, Slurm hides a colleague's job although it runs.
        if owners[job.tag] != os.getuid() and found.of(job).state == MISSING:
            found.seen[job.tag, job.index] = found.of(job)._replace(state=UNKNOWN)
    alive: dict[str, bool] = {}
    for job in jobs:
        if ledger.submissions[job.tag].cluster == "local" and job.ended_as is None:
            batch = Batch(root.batch(job.tag))
            if job.tag not in alive:  # Check the lock first, or a job that just ended looks lost.
                alive[job.tag] = is_locked(batch.alive)
            job_id = ledger.id_of(job)
            state = _local_state(batch, job.index, alive[job.tag]) if job_id else SUBMITTING
            reason = "Dependency" if ledger.submissions[job.tag].after else ""
            found.seen[job.tag, job.index] = JobStatus(job_id or "", state, reason)
        if status := found.seen.get((job.tag, job.index)):
            is_certain = is_over(status.state) and status.state != MISSING
            job.ended_as = status.state if is_certain else None
    return found


def _by_tag(rows: Iterable[tuple[str, JobStatus]]) -> dict[str, dict[str, JobStatus]]:
    """Group jobs by the tag in their name. An id alone proves nothing, as Slurm reuses ids."""
    tagged: dict[str, dict[str, JobStatus]] = {}
    for name, status in rows:
        if tag := JOB_TAG.search(name):
            tagged.setdefault(tag[1], {})[status.job_id] = status
    return tagged


def _lost_id(batch: Batch, queued: Collection[str]) -> str | None:
    """Find the job id of a submission whose submitter died before it could record the id."""
    if record := batch.any_record():
        return record.job_id.partition("_")[0]
    if is_locked(batch.alive):
        return local_id(batch)
    return min((job_id.partition("_")[0] for job_id in queued), key=int, default=None)


def local_id(batch: Batch) -> str:
    return f"local-{batch.path.name[:6]}"


def _look_up(
    root: Root, forgotten: list[tuple[Job, str]], found: Survey, warn: Callable[[str], None]
) -> None:
    history = None
    if forgotten:
        try:
            history = _by_tag(_commands.history([job_id for _, job_id in forgotten]))
        except SlurmError as error:
            warn(f"Slurm's accounting does not answer, so states come from the queue: {error}")
    for job, job_id in forgotten:
        accounted = (history or {}).get(job.tag, {}).get(job_id)
        batch = Batch(root.batch(job.tag))
        record, cancelled = batch.record(job.index), batch.is_cancelled(job.index)
        state = state_after_queue(accounted, history is not None, record, cancelled)
        found.seen[job.tag, job.index] = JobStatus(job_id, state)


def _local_state(batch: Batch, index: int, alive: bool) -> str:
    record, cancelled = batch.record(index), batch.is_cancelled(index)
    if alive and record and record.exit_status is None:
        return "COMPLETING" if cancelled else "RUNNING"
    if alive and not record and not cancelled:
        return "PENDING"
    return state_after_queue(None, True, record, cancelled)
