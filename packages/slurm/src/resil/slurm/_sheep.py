from pathlib import Path
from typing import TYPE_CHECKING

from resil.slurm._batch import LOG_NAME, Batch, Record
from resil.slurm._experiment import Experiment
from resil.slurm._ledger import Job
from resil.slurm._states import is_over

if TYPE_CHECKING:
    import submitit

    from resil.slurm._shepherd import Shepherd


class Sheep:
    """An experiment with its latest job, as its shepherd last saw them. Get one from there."""

    def __init__(self, shepherd: "Shepherd", experiment: Experiment) -> None:
        self._shepherd = shepherd
        self._experiment = experiment

    def __repr__(self) -> str:
        return f"Sheep({self.sig}, job {self.job_id})"

    @property
    def sig(self) -> str:
        return self._experiment.sig

    @property
    def name(self) -> str | None:
        return self._experiment.name

    @property
    def argv(self) -> list[str]:
        lead = {"module": ["-m"], "command": ["--no-python"]}.get(self._experiment.kind, [])
        return [*lead, self._experiment.target, *self._experiment.args]

    @property
    def folder(self) -> Path:
        """The job's RESIL_RUN_DIR."""
        return self._shepherd._root.folder(self.sig)

    @property
    def log(self) -> Path:
        """All output of all its jobs."""
        return self.folder / LOG_NAME

    @property
    def job_id(self) -> str | None:
        return self._shepherd._ledger.id_of(self._jobs[-1]) if self._jobs else None

    @property
    def job(self) -> "submitit.Job[None] | None":
        return self._shepherd._handle(self, self._jobs[-1]) if self.job_id else None

    @property
    def earlier_jobs(self) -> "list[submitit.Job[None]]":
        """The oldest first."""
        return [self._shepherd._handle(self, job) for job in self._jobs[:-1]]

    @property
    def reason(self) -> str:
        """Slurm's, for a job that waits."""
        return self._shepherd._sighting(self._jobs[-1]).reason if self.state() == "PENDING" else ""

    def state(self) -> str | None:
        """Slurm's word, or MISSING, UNKNOWN or SUBMITTING. None if it has never had a job."""
        return self._shepherd._sighting(self._jobs[-1]).state if self._jobs else None

    def is_done(self) -> bool:
        """Whether its job is over, well or badly."""
        return is_over(self.state())

    @property
    def _jobs(self) -> list[Job]:
        entry = self._shepherd._ledger.entries.get(self.sig)
        return entry.jobs if entry else []

    @property
    def _record(self) -> Record | None:
        job = self._jobs[-1] if self._jobs else None
        return Batch(self._shepherd._root.batch(job.tag)).record(job.index) if job else None
