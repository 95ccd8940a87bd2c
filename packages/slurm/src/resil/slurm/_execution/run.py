"""What every run of a job does at its start and its end, on Slurm or on this machine."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from resil.core import ExitStatus
from resil.core.records.event_files import EventWriter
from resil.core.records.events import JobEnd, JobStart, Requeue
from resil.core.system.files import take_lock
from resil.core.text import format_duration, short_path
from resil.slurm._execution.configs import edited_configs
from resil.slurm._state.batch import LOG_NAME, Batch, BatchPlan, JobRecord
from resil.slurm._state.experiment import Fingerprints

RUN_LOCK = "job.lock"  # Every task holds a shared lock on this file for as long as it can write.

_PREDECESSOR_WAIT_S = 900.0


class JobRun:
    def __init__(
        self, batch: Batch, plan: BatchPlan, index: int, job_id: str, requeues: int
    ) -> None:
        self._batch = batch
        self._plan = plan
        self._index = index
        self._job_id = job_id
        self.task = plan.tasks[index]
        self.folder = Path(self.task.folder)
        self.record = batch.record(index) or JobRecord(job_id=job_id)
        if self.record.is_unreadable:
            self.log(f"warning: {self.record.note}, so its requeues are counted anew")
            self.record = JobRecord(job_id=job_id)
        self.has_finished = self.record.exit_status == 0 and self.record.job_id == job_id
        self._last_end = self.record.exit_status, self.record.note
        self.record.requeues, self.record.exit_status, self.record.note = requeues, None, ""
        self._events = EventWriter(self.folder, "job")

    def begin(self, interrupted: Callable[[], bool]) -> int | None:
        """Record that the job has started. If it must not run, return its exit status."""
        if self.record.job_id != self._job_id:
            self.log(f"job {self._job_id} does not run, as it repeats job {self.record.job_id}")
            return 1
        status, note = self._last_end
        if status and self.record.may_be_revived:
            # From 24.05, Slurm remembers that grace, and requeues the job at its next exit.
            self.record.may_be_revived = False
            self.log(f"Slurm has started job {self._job_id} again, but it had ended")
            return self.end(status, note)
        self.save()
        if self._batch.is_cancelled(self._index):
            return self.end(1, "it had been cancelled")
        # A requeued job does not wait: its last run has ended, but a dead node's lock can linger.
        if not self.record.requeues and not self._await_predecessor(interrupted):
            waited = f"waited up to {format_duration(_PREDECESSOR_WAIT_S)}"
            return self.end(1, f"{waited} for an earlier job to stop writing in {self.folder}")
        changed = self._changed_files()
        edited = list(edited_configs(self.task, changed, has_run=bool(self.record.requeues)))
        again = f", after requeue {self.record.requeues}" if self.record.requeues else ""
        self.log(f"job {self._job_id} of {self.task.sig} starts on {os.uname().nodename}{again}")
        event = JobStart(self._plan.submitted_at, self._job_id, self.record.requeues, changed)
        self._events.write(event)
        if edited:
            problem = f"{short_path(edited[0])} has changed since the job was submitted"
            fix = "put it back and retry, or retry with --accept-changes"
            return self.end(ExitStatus.USAGE, f"{problem}; {fix}")
        for path in changed:
            self.log(f"warning: {path} has changed since this experiment was submitted")
        return None

    def record_requeue(self, reason: str) -> None:
        self.record.may_be_revived |= reason == "preemption"
        self.save()
        self._events.write(Requeue(reason, self._job_id))
        self.log(f"requeueing job {self._job_id}: {reason}")

    def end(self, exit_status: int, note: str = "") -> int:
        self.record.exit_status, self.record.note = int(exit_status), note
        self.save()
        self._events.write(JobEnd(self._job_id, exit_status, note))
        self._events.close()
        reason = f": {note}" if note else ""
        self.log(f"job {self._job_id} ends with status {exit_status}{reason}")
        return exit_status

    def save(self) -> None:
        try:
            self._batch.write_record(self._index, self.record)
        except OSError as error:
            self.log(f"warning: cannot write in {self._batch.path} ({error.strerror})")

    def log(self, text: str) -> None:
        with suppress(OSError), open(self.folder / LOG_NAME, "a") as log:
            log.write(f"[resil] {time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n")

    def _changed_files(self) -> list[str]:
        fingerprints, cwd = Fingerprints(), self.task.cwd
        return [
            path
            for path in fingerprints.changed(self.task.files, cwd)
            if not self._batch.acceptance_mark(self._index, fingerprints.of(path, cwd)).exists()
        ]

    def _await_predecessor(self, interrupted: Callable[[], bool]) -> bool:
        deadline = time.monotonic() + _PREDECESSOR_WAIT_S
        with suppress(OSError), open(self.folder / RUN_LOCK, "a") as lock:
            while not take_lock(lock.fileno(), 1.0):
                if interrupted() or time.monotonic() > deadline:
                    return False
        return True
