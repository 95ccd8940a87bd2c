"""Keep the latest view of a root: its ledger, and what Slurm last said of its jobs."""

import time
from collections.abc import Callable
from contextlib import suppress

import msgspec

from resil.core import ResilError, UsageError
from resil.core.text import format_duration, short_path
from resil.slurm._commands import JobStatus
from resil.slurm._state import selection
from resil.slurm._state.batch import Batch, JobRecord
from resil.slurm._state.experiment import Experiment
from resil.slurm._state.ledger import Job, Root, Submission
from resil.slurm._state.survey import Survey, survey

_LEDGER_PATIENCE_S = 300.0


class Tracker:
    def __init__(self, root: Root, log: Callable[[str], None]) -> None:
        self.root = root
        self.ledger = root.load()
        self.found = Survey()
        self._log = log
        self._warned: set[str] = set()
        self._updated_at: float | None = None
        self._failing_since: float | None = None

    def reload(self) -> None:
        """Read the ledger again, and ask Slurm nothing."""
        self.ledger = self.root.load()

    def update(self) -> None:
        self.reload()
        self._survey()

    def update_if_older_than(self, age_s: float) -> None:
        if self._updated_at is None or time.monotonic() - self._updated_at >= age_s:
            self.update()

    def update_while_waiting(self) -> bool:
        """Return False if the ledger cannot be read just now, as on a network file system."""
        try:
            self.ledger = self.root.load(must_exist=bool(self.ledger.entries))
            self._survey()
        except ResilError as error:
            self._failing_since = self._failing_since or time.monotonic()
            if time.monotonic() - self._failing_since > _LEDGER_PATIENCE_S:
                self._failing_since = None
                raise
            self.warn(f"trying again for up to {format_duration(_LEDGER_PATIENCE_S)}: {error}")
            return False
        self._failing_since = None
        return True

    def forget_states(self) -> None:
        """Have the next question about a job go to Slurm."""
        self.found = Survey()
        self._updated_at = None

    def status_of(self, job: Job) -> JobStatus:
        """Slurm is asked only if there is no answer yet."""
        is_known = job.ended_as or (job.tag, job.index) in self.found.seen
        if not (is_known or self.found.unreachable) and self._updated_at is None:
            self.update()
        return self.found.of(job)

    def find(self, id_: str) -> list[str]:
        """Return the signatures for a signature, the start of one, a job, an array or a name."""
        if sigs := selection.find(self.ledger, id_):
            return sigs
        root = short_path(self.root.path)
        raise UsageError(f"no experiment or job {id_!r} in {root}; see resil status")

    def warn(self, text: str) -> None:
        """A wait asks Slurm many times, so each topic is logged once."""
        topic = text.partition(":")[0]
        if topic not in self._warned:
            self._warned.add(topic)
            self._log(text)

    def _survey(self) -> None:
        before = msgspec.json.encode(self.ledger)
        jobs = [job for entry in self.ledger.entries.values() for job in entry.jobs]
        self.found = survey(self.root, self.ledger, jobs, self.warn)
        self._updated_at = time.monotonic()
        if msgspec.json.encode(self.ledger) != before:
            with suppress(ResilError), self.root.locked(wait_s=0):  # A later update can save it.
                if msgspec.json.encode(self.root.load()) == before:
                    self.root.save(self.ledger)


class TrackedExperiment:
    """What resil's own code may know of a `Sheep`, beyond its documented members."""

    def __init__(self, tracker: Tracker, experiment: Experiment) -> None:
        self.tracker = tracker
        self.experiment = experiment

    @property
    def jobs(self) -> list[Job]:
        """The latest comes last."""
        entry = self.tracker.ledger.entries.get(self.experiment.sig)
        return entry.jobs if entry else []

    @property
    def submission(self) -> Submission | None:
        """The call of sbatch that made the latest job."""
        return self.tracker.ledger.submissions[self.jobs[-1].tag] if self.jobs else None

    @property
    def record(self) -> JobRecord | None:
        """What the latest job has recorded about itself, once it has started."""
        if not self.jobs:
            return None
        job = self.jobs[-1]
        return Batch(self.tracker.root.batch(job.tag)).record(job.index)
