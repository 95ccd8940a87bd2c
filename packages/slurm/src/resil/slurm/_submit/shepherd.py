"""The documented interface to experiments, in Dora's words. Other modules do the work."""

import logging
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from resil.core import UsageError
from resil.core.settings import Settings
from resil.slurm._config import SlurmConfig, SubmitRules
from resil.slurm._state import selection
from resil.slurm._state.batch import LOG_NAME
from resil.slurm._state.experiment import LEADS, Experiment
from resil.slurm._state.ledger import Job, Root
from resil.slurm._state.states import is_over
from resil.slurm._state.tracker import TrackedExperiment, Tracker
from resil.slurm._submit.settings import default_root
from resil.slurm._submit.submitter import Submitter

if TYPE_CHECKING:
    import submitit

_log = logging.getLogger("resil.slurm")

_HANDLE_REFRESH_S = 5.0

Mode = Literal["standard", "force", "cache"]


def no_log(text: str) -> None:
    """Pass this as a `Shepherd`'s `log` to drop its warnings."""


class Sheep(TrackedExperiment):
    """An experiment and its latest job, as last seen by the `Shepherd` that made this object."""

    def __init__(self, shepherd: "Shepherd", experiment: Experiment) -> None:
        super().__init__(shepherd.tracker, experiment)
        self._submitter = shepherd.submitter

    def __repr__(self) -> str:
        return f"Sheep({self.sig}, job {self.job_id})"

    @property
    def sig(self) -> str:
        """The experiment's signature."""
        return self.experiment.sig

    @property
    def name(self) -> str | None:
        """The name that the experiment was given, if any."""
        return self.experiment.name

    @property
    def argv(self) -> list[str]:
        """The experiment's script, module or command, followed by its arguments."""
        lead = [word for word, kind in LEADS.items() if kind == self.experiment.kind]
        return [*lead, self.experiment.target, *self.experiment.args]

    @property
    def folder(self) -> Path:
        """The experiment's run folder, which its jobs find in `RESIL_RUN_DIR`."""
        return self.tracker.root.folder(self.sig)

    @property
    def xp(self) -> "Sheep":
        """The sheep itself, since Dora keeps `sig`, `argv` and `folder` under this name."""
        return self

    @property
    def log(self) -> Path:
        """The file that holds the output of all the experiment's jobs."""
        return self.folder / LOG_NAME

    @property
    def job_id(self) -> str | None:
        """The id of the latest job, or None if there is none."""
        return self.tracker.ledger.id_of(self.jobs[-1]) if self.jobs else None

    @property
    def job(self) -> "submitit.Job[None] | None":
        """A submitit handle on the latest job, or None if there is none."""
        return self._handle(self.jobs[-1]) if self.job_id else None

    @property
    def earlier_jobs(self) -> "list[submitit.Job[None]]":
        """Handles on the jobs before the latest, the oldest first."""
        return [self._handle(job) for job in self.jobs[:-1]]

    @property
    def reason(self) -> str:
        """Slurm's reason why the job is pending, or an empty string if it is not pending."""
        return self.tracker.status_of(self.jobs[-1]).reason if self.state() == "PENDING" else ""

    def state(self, mode: Mode = "standard") -> str | None:
        """Return the job's Slurm state, or MISSING, UNKNOWN or SUBMITTING. With no job, None.

        Slurm is asked only if the shepherd has no answer yet. With the mode "force" it is asked in
        any case, and with "cache" never.
        """
        if mode not in ("standard", "force", "cache"):
            raise UsageError(f"mode must be 'standard', 'force' or 'cache', not {mode!r}")
        if mode == "force":
            self.tracker.update()
        look = self.tracker.found.of if mode == "cache" else self.tracker.status_of
        return look(self.jobs[-1]).state if self.jobs else None

    def is_done(self, mode: Mode = "standard") -> bool:
        """Return whether the latest job is over, completed or not. With no job, False."""
        return is_over(self.state(mode))

    def _handle(self, job: Job) -> "submitit.Job[None]":
        from resil.slurm._submit.submitit_api import JobHandle  # submitit is slow to import.

        def ask() -> str:
            self.tracker.update_if_older_than(_HANDLE_REFRESH_S)
            reloaded = next((other for other in self.jobs if other.key == job.key), job)
            return self.tracker.found.of(reloaded).state

        cancel = partial(self._submitter.cancel_now, job.key)
        return JobHandle(self.log, self.tracker.ledger.id_of(job) or "", ask, cancel)


class Shepherd:
    """Keeps one job for each experiment. Any number of shepherds can share a root at once.

    It takes its defaults from resil.toml, as `resil submit` does.

    Args:
        root: The folder for all experiments, which the cluster's nodes must be able to see.
            The default is the project's `.resil`.
        log: A function that gets warnings. By default they go to the `resil.slurm` logger.
        profile: The profile of resil.toml to use.
        settings: With False, resil.toml is not read.
    """

    def __init__(
        self,
        root: str | os.PathLike[str] | None = None,
        log: Callable[[str], None] | None = None,
        *,
        profile: str | None = None,
        settings: bool = True,
    ) -> None:
        stored = Settings(settings)
        folder = default_root(stored) if root is None else root
        self.tracker = Tracker(Root(folder), log or _log.warning)
        self.submitter = Submitter(self.tracker, stored, profile)

    def get_sheep_from_argv(
        self,
        argv: Sequence[str | os.PathLike[str]],
        *,
        name: str | None = None,
        ignore: Collection[str] = (),
        config_files: Collection[str | os.PathLike[str]] = (),
    ) -> Sheep:
        """Return the experiment for a command, whether or not it has been submitted.

        Args:
            argv: A script, `module:function`, `-m MODULE` or `--no-python COMMAND`, with arguments.
            name: A name that tells equal commands apart.
            ignore: Patterns for the options and keys to leave out of the signature.
            config_files: Files that must not change between two submissions of the experiment.
        """
        return Sheep(self, self.submitter.describe(argv, name, ignore, config_files))

    def get_sheep_from_sig(self, sig: str) -> Sheep | None:
        """Return the experiment with this signature or unique prefix of one, or None."""
        ledger = self.tracker.ledger
        found = sig if sig in ledger.entries else selection.with_prefix(ledger, sig)
        return _sheep_of(self, found) if found else None

    def get_sheep_from_job_id(self, job_id: str | int) -> Sheep | None:
        """Return the experiment that has or had this job, or None."""
        found = selection.with_job(self.tracker.ledger, str(job_id))
        return _sheep_of(self, found) if found else None

    def flock(self) -> list[Sheep]:
        """Return every experiment that has had a job, the oldest first."""
        return [Sheep(self, entry.experiment) for entry in self.tracker.ledger.entries.values()]

    def update(self) -> None:
        """Refresh the states of all jobs, by asking Slurm about all of them at once."""
        self.tracker.update()

    def maybe_submit_lazy(
        self, sheep: Sheep, config: SlurmConfig, rules: SubmitRules | None = None
    ) -> None:
        """Have `commit` give the experiment a job, if it has none or if `rules` say so."""
        self.submitter.request(sheep.experiment, config, rules or SubmitRules())

    def cancel_lazy(self, job: "Sheep | submitit.Job[None] | str") -> None:
        """Have `commit` cancel a job. One that is not known to be this root's is left alone."""
        if not isinstance(job, Sheep):
            self.submitter.request_cancel(str(getattr(job, "job_id", job)))
        elif job.jobs:
            self.submitter.request_cancel(job.jobs[-1].key)

    @contextmanager
    def job_array(self, config: SlurmConfig) -> Iterator[None]:
        """Group the block's submissions into one array. An exception drops all of them."""
        with self.submitter.array(config):
            yield

    def commit(self) -> list[Sheep]:
        """Carry out the lazy cancels and then the submissions. Returns the sheep with new jobs."""
        return [_sheep_of(self, sig) for sig in self.submitter.commit()]


def find_sheep(shepherd: Shepherd, id_: str) -> list[Sheep]:
    """Return what a signature, the start of one, a job, an array or a name stands for."""
    return [_sheep_of(shepherd, sig) for sig in shepherd.tracker.find(id_)]


def _sheep_of(shepherd: Shepherd, sig: str) -> Sheep:
    return Sheep(shepherd, shepherd.tracker.ledger.entries[sig].experiment)
