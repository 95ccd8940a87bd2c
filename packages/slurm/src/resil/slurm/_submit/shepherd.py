import logging
import os
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from resil.core import ResilError, UsageError
from resil.core.settings import Settings
from resil.slurm._commands import Sighting
from resil.slurm._config import SlurmConfig, SubmitRules
from resil.slurm._state.batch import LOG_NAME, Batch, Record
from resil.slurm._state.experiment import Experiment, Fingerprints, describe_experiment
from resil.slurm._state.ledger import Job, Root
from resil.slurm._state.states import is_over
from resil.slurm._state.survey import Survey, survey
from resil.slurm._submit.commit import Commit, Group, Wish, check_files
from resil.slurm._submit.draft import Draft, cluster_for
from resil.slurm._submit.settings import SubmitDefaults, default_root

if TYPE_CHECKING:
    import submitit

_log = logging.getLogger("resil.slurm")

_HANDLE_REFRESH_S = 5.0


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


class Shepherd:
    """Keeps one job for each experiment. Any number of shepherds can share a root at once.

    It takes its defaults from resil.toml, as `resil submit` does.

    Args:
        root: The folder for all experiments, which the cluster's nodes must be able to see.
            The default is the project's `.resil`.
        log: A function that gets warnings. By default they go to the `resil.slurm` logger.
        profile: The profile of resil.toml to use.
    """

    def __init__(
        self,
        root: str | os.PathLike[str] | None = None,
        log: Callable[[str], None] | None = None,
        *,
        profile: str | None = None,
    ) -> None:
        self._settings, self._profile = Settings(), profile
        self._root = Root(default_root(self._settings) if root is None else root)
        self._log = log or _log.warning
        self._warned: set[str] = set()
        self._ledger = self._root.load()
        self._found = Survey()
        self._updated_at: float | None = None
        self._fingerprints = Fingerprints()
        self._groups: list[Group] = []
        self._wished: set[str] = set()
        self._array: Group | None = None
        self._cancels: set[str] = set()

    def get_sheep_from_argv(
        self,
        argv: Sequence[str | os.PathLike[str]],
        *,
        name: str | None = None,
        ignore: Collection[str] = (),
        config_files: Collection[str | os.PathLike[str]] = (),
    ) -> Sheep:
        """`argv` begins with a script, `module:function`, `-m MODULE` or `--no-python COMMAND`."""
        fingerprints = self._fingerprints if self._array else Fingerprints()
        files = [config_files] if isinstance(config_files, str | os.PathLike) else config_files
        files = [*self._defaults.config_files, *files]
        own = [ignore] if isinstance(ignore, str) else list(ignore)
        stored, known = self._defaults.ignore, self._ledger.entries
        experiment = describe_experiment(argv, name, [*stored, *own], files, fingerprints)
        if stored and known and experiment.sig not in known:
            # It may have been submitted before the file's `ignore` applied, and must not run twice.
            earlier = describe_experiment(argv, name, own, files, fingerprints)
            experiment = earlier if earlier.sig in known else experiment
        return Sheep(self, experiment)

    def get_sheep_from_sig(self, sig: str) -> Sheep | None:
        """A prefix will do, if only one experiment has it."""
        entries = self._ledger.entries
        found = (
            [sig] if sig in entries else [each for each in entries if sig and each.startswith(sig)]
        )
        if len(found) > 1:
            raise UsageError(f"{sig} begins {found[0]} and {found[1]}; give more of it")
        return Sheep(self, entries[found[0]].experiment) if found else None

    def get_sheep_from_job_id(self, job_id: str | int) -> Sheep | None:
        for entry in reversed(self._ledger.entries.values()):
            if any(self._ledger.id_of(job) == str(job_id) for job in entry.jobs):
                return Sheep(self, entry.experiment)
        return None

    def flock(self) -> list[Sheep]:
        """Every experiment that has had a job, the oldest first."""
        return [Sheep(self, entry.experiment) for entry in self._ledger.entries.values()]

    def update(self) -> None:
        """Ask Slurm about all jobs at once."""
        self._ledger, before = self._root.load(), self._root.load()
        jobs = [job for entry in self._ledger.entries.values() for job in entry.jobs]
        self._found = survey(self._root, self._ledger, jobs, self._warn)
        self._updated_at = time.monotonic()
        if self._ledger != before:
            with suppress(ResilError), self._root.locked(wait_s=0):  # or the next one will
                if self._root.load() == before:
                    self._root.save(self._ledger)

    def maybe_submit_lazy(
        self, sheep: Sheep, config: SlurmConfig, rules: SubmitRules | None = None
    ) -> None:
        """At `commit`, give it a job if it has none, or if the rules say so."""
        rules = rules or SubmitRules()
        if self._array and config != self._array_config:
            raise UsageError("an array shares one config; pass the one that job_array was given")
        config = self._array.config if self._array else self._defaults.complete(config)
        if not (self._array and self._array.wishes):
            cluster_for(config)
        if entry := self._ledger.entries.get(sheep.sig):
            fingerprints = self._fingerprints if self._array else Fingerprints()
            check_files(entry.experiment, sheep._experiment, rules, fingerprints)
        if sheep.sig not in self._wished:
            self._wished.add(sheep.sig)
            if not self._array:
                self._groups.append(Group(config, {}))
            wish = Wish(sheep._experiment, rules, entry.jobs[-1].tag if entry else None)
            (self._array or self._groups[-1]).wishes[sheep.sig] = wish

    def cancel_lazy(self, job: "Sheep | submitit.Job[None] | str") -> None:
        """At `commit`, cancel it. A job that is not provably this root's is left alone."""
        if isinstance(job, Sheep):
            self._cancels.update(f"{each.tag}_{each.index}" for each in job._jobs[-1:])
        else:
            self._cancels.add(str(getattr(job, "job_id", job)))

    @contextmanager
    def job_array(self, config: SlurmConfig) -> Iterator[None]:
        """What is submitted inside goes as one array. An exception drops all of it."""
        if self._array:
            raise UsageError("job_array cannot be nested")
        self._array = group = Group(self._defaults.complete(config), {})
        self._array_config = config
        self._fingerprints = Fingerprints()
        try:
            yield
            self._groups.append(group)
        except BaseException:
            self._wished -= set(group.wishes)
            raise
        finally:
            self._array = None

    def commit(self) -> list[Sheep]:
        """Cancel, then submit. Returns the sheep that have got a new job."""
        if self._array:
            raise UsageError("call commit after the job_array block")
        groups, cancels = self._groups, self._cancels
        self._groups, self._cancels, self._wished = [], set(), set()
        return self._commit(groups, cancels) if groups or cancels else []

    @cached_property
    def _defaults(self) -> SubmitDefaults:
        """Read only for a submission, so that a mistake in the file does not block a cancel."""
        return SubmitDefaults(self._settings, self._profile)

    def _commit(self, groups: list[Group], cancels: set[str]) -> list[Sheep]:
        with self._root.locked() as lock_fd:
            self._ledger = self._root.load()
            commit = Commit(self._root, self._ledger, self._warn)
            try:
                commit.carry_out(commit.prepare(groups, cancels), lock_fd)
            except BaseException:
                self._ledger = self._root.load()
                raise
            finally:
                self._found, self._updated_at = Survey(), None
        if not cancels:
            self._found = commit.found
        return [Sheep(self, self._ledger.entries[sig].experiment) for sig in commit.submitted]

    def _drafts(self) -> list[Draft]:
        """What `commit` would submit."""
        return Commit(self._root, self._root.load(), self._warn).prepare(
            self._groups, self._cancels
        )

    def _sighting(self, job: Job) -> Sighting:
        is_known = (
            job.ended_as or (job.tag, job.index) in self._found.seen or self._found.unreachable
        )
        if not is_known and self._updated_at is None:
            self.update()
        return self._found.of(job)

    def _handle(self, sheep: Sheep, job: Job) -> "submitit.Job[None]":
        from resil.slurm._submit.submitit_api import JobHandle  # it is slow to import

        def ask() -> str:
            if time.monotonic() - (self._updated_at or -_HANDLE_REFRESH_S) >= _HANDLE_REFRESH_S:
                self.update()
            now = (each for each in sheep._jobs if (each.tag, each.index) == (job.tag, job.index))
            return self._found.of(next(now, job)).state

        def cancel() -> None:
            self._commit([], {f"{job.tag}_{job.index}"})

        return JobHandle(sheep.log, self._ledger.id_of(job) or "", ask, cancel)

    def _warn(self, text: str) -> None:
        if (topic := text.partition(":")[0]) not in self._warned:
            self._warned.add(topic)
            self._log(text)
