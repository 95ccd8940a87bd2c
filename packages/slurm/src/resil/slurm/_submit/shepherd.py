import dataclasses
import logging
import os
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import msgspec

from resil.core import ResilError, UsageError
from resil.core.options import Given
from resil.core.settings import Settings
from resil.core.text import format_duration, short_path
from resil.slurm._commands import JobStatus
from resil.slurm._config import SlurmConfig, SubmitRules
from resil.slurm._state import selection
from resil.slurm._state.batch import LOG_NAME, Batch, JobRecord
from resil.slurm._state.experiment import (
    LEADS,
    Experiment,
    Fingerprints,
    describe_experiment,
    signature_of,
)
from resil.slurm._state.key_order import KeyOrders
from resil.slurm._state.ledger import Job, Root, Submission
from resil.slurm._state.states import is_over
from resil.slurm._state.survey import Survey, survey
from resil.slurm._submit.commit import Commit, Group, Request, check_files
from resil.slurm._submit.directives import config_in_script
from resil.slurm._submit.draft import Draft, cluster_for
from resil.slurm._submit.settings import SubmitDefaults, default_root

if TYPE_CHECKING:
    import submitit

_log = logging.getLogger("resil.slurm")

_HANDLE_REFRESH_S = 5.0
_LEDGER_PATIENCE_S = 300.0

Mode = Literal["standard", "force", "cache"]


def no_log(text: str) -> None:
    """Pass this as a `Shepherd`'s `log` to drop its warnings."""


class Sheep:
    """An experiment and its latest job, as last seen by the `Shepherd` that made this object."""

    def __init__(self, shepherd: "Shepherd", experiment: Experiment) -> None:
        self._shepherd = shepherd
        self._experiment = experiment

    def __repr__(self) -> str:
        return f"Sheep({self.sig}, job {self.job_id})"

    @property
    def sig(self) -> str:
        """The experiment's signature."""
        return self._experiment.sig

    @property
    def name(self) -> str | None:
        """The name that the experiment was given, if any."""
        return self._experiment.name

    @property
    def argv(self) -> list[str]:
        """The experiment's script, module or command, followed by its arguments."""
        lead = [word for word, kind in LEADS.items() if kind == self._experiment.kind]
        return [*lead, self._experiment.target, *self._experiment.args]

    @property
    def folder(self) -> Path:
        """The experiment's run folder, which its jobs find in `RESIL_RUN_DIR`."""
        return self._shepherd._root.folder(self.sig)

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
        return self._shepherd._ledger.id_of(self._jobs[-1]) if self._jobs else None

    @property
    def job(self) -> "submitit.Job[None] | None":
        """A submitit handle on the latest job, or None if there is none."""
        return self._shepherd._handle(self, self._jobs[-1]) if self.job_id else None

    @property
    def earlier_jobs(self) -> "list[submitit.Job[None]]":
        """Handles on the jobs before the latest, the oldest first."""
        return [self._shepherd._handle(self, job) for job in self._jobs[:-1]]

    @property
    def reason(self) -> str:
        """Slurm's reason why the job is pending, or an empty string if it is not pending."""
        return self._shepherd._status(self._jobs[-1]).reason if self.state() == "PENDING" else ""

    def state(self, mode: Mode = "standard") -> str | None:
        """Return the job's Slurm state, or MISSING, UNKNOWN or SUBMITTING. With no job, None.

        Slurm is asked only if the shepherd has no answer yet. With the mode "force" it is asked in
        any case, and with "cache" never.
        """
        if mode not in ("standard", "force", "cache"):
            raise UsageError(f"mode must be 'standard', 'force' or 'cache', not {mode!r}")
        if mode == "force":
            self._shepherd.update()
        look = self._shepherd._found.of if mode == "cache" else self._shepherd._status
        return look(self._jobs[-1]).state if self._jobs else None

    def is_done(self, mode: Mode = "standard") -> bool:
        """Return whether the latest job is over, completed or not. With no job, False."""
        return is_over(self.state(mode))

    @property
    def _submission(self) -> Submission | None:
        return self._shepherd._ledger.submissions[self._jobs[-1].tag] if self._jobs else None

    @property
    def _jobs(self) -> list[Job]:
        entry = self._shepherd._ledger.entries.get(self.sig)
        return entry.jobs if entry else []

    @property
    def _record(self) -> JobRecord | None:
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
        self._settings, self._profile = Settings(settings), profile
        self._root = Root(default_root(self._settings) if root is None else root)
        self._log = log or _log.warning
        self._warned: set[str] = set()
        self._ledger = self._root.load()
        self._found = Survey()
        self._updated_at: float | None = None
        self._failing_since: float | None = None
        self._fingerprints = Fingerprints()
        self._groups: list[Group] = []
        self._requested: set[str] = set()
        self._array: Group | None = None
        self._cancels: set[str] = set()
        self._moved_signatures: dict[tuple[str, ...], dict[str, str]] = {}
        self._key_orders: dict[tuple[str, ...], KeyOrders] = {}
        self._summaries: dict[
            str, str
        ] = {}  # These say what the last commit asked for, by signature.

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
        return self._sheep_for(argv, name, ignore, config_files)

    def get_sheep_from_sig(self, sig: str) -> Sheep | None:
        """Return the experiment with this signature or unique prefix of one, or None."""
        found = sig if sig in self._ledger.entries else selection.with_prefix(self._ledger, sig)
        return self._sheep(found) if found else None

    def get_sheep_from_job_id(self, job_id: str | int) -> Sheep | None:
        """Return the experiment that has or had this job, or None."""
        found = selection.with_job(self._ledger, str(job_id))
        return self._sheep(found) if found else None

    def flock(self) -> list[Sheep]:
        """Return every experiment that has had a job, the oldest first."""
        return [Sheep(self, entry.experiment) for entry in self._ledger.entries.values()]

    def update(self) -> None:
        """Refresh the states of all jobs, by asking Slurm about all of them at once."""
        self._ledger = self._root.load()
        self._survey()

    def maybe_submit_lazy(
        self, sheep: Sheep, config: SlurmConfig, rules: SubmitRules | None = None
    ) -> None:
        """Have `commit` give the experiment a job, if it has none or if `rules` say so."""
        rules = rules or SubmitRules()
        if self._array and config != self._array_config:
            raise UsageError("an array shares one config; pass the one that job_array was given")
        if self._array:
            self._request(sheep, self._array, rules, self._fingerprints)
        else:
            self._request_array([sheep], config, rules, self._defaults)

    def cancel_lazy(self, job: "Sheep | submitit.Job[None] | str") -> None:
        """Have `commit` cancel a job. One that is not known to be this root's is left alone."""
        if isinstance(job, Sheep):
            self._cancels.update(f"{each.tag}_{each.index}" for each in job._jobs[-1:])
        else:
            self._cancels.add(str(getattr(job, "job_id", job)))

    @contextmanager
    def job_array(self, config: SlurmConfig) -> Iterator[None]:
        """Group the block's submissions into one array. An exception drops all of them."""
        if self._array:
            raise UsageError("job_array cannot be nested")
        self._array = group = self._group(config, self._defaults)
        self._array_config = config
        self._fingerprints = Fingerprints()
        try:
            yield
            self._groups.append(group)
        except BaseException:
            self._requested -= set(group.requests)
            raise
        finally:
            self._array = None

    def commit(self) -> list[Sheep]:
        """Carry out the lazy cancels and then the submissions. Returns the sheep with new jobs."""
        if self._array:
            raise UsageError("call commit after the job_array block")
        groups, cancels = self._groups, self._cancels
        self._groups, self._cancels, self._requested = [], set(), set()
        return self._commit(groups, cancels) if groups or cancels else []

    @cached_property
    def _defaults(self) -> SubmitDefaults:
        """The defaults are read only to submit, so a mistake in resil.toml blocks no cancel."""
        return SubmitDefaults(self._settings, self._profile)

    def _update_while_waiting(self) -> bool:
        """Return False if the ledger cannot be read just now, as on a network file system."""
        try:
            self._ledger = self._root.load(must_exist=bool(self._ledger.entries))
            self._survey()
        except ResilError as error:
            self._failing_since = self._failing_since or time.monotonic()
            if time.monotonic() - self._failing_since > _LEDGER_PATIENCE_S:
                self._failing_since = None
                raise
            self._warn(f"trying again for up to {format_duration(_LEDGER_PATIENCE_S)}: {error}")
            return False
        self._failing_since = None
        return True

    def _survey(self) -> None:
        before = msgspec.json.encode(self._ledger)
        jobs = [job for entry in self._ledger.entries.values() for job in entry.jobs]
        self._found = survey(self._root, self._ledger, jobs, self._warn)
        self._updated_at = time.monotonic()
        if msgspec.json.encode(self._ledger) != before:
            with suppress(ResilError), self._root.locked(wait_s=0):  # A later update can save it.
                if msgspec.json.encode(self._root.load()) == before:
                    self._root.save(self._ledger)

    def _sheep_for(
        self,
        argv: Sequence[str | os.PathLike[str]],
        name: str | None,
        ignore: Collection[str],
        config_files: Collection[str | os.PathLike[str]],
        *,
        in_any_order: bool = False,
    ) -> Sheep:
        """With `in_any_order`, as for any Hydra script, the order of keys makes no difference."""
        fingerprints = self._fingerprints if self._array else Fingerprints()
        files = [config_files] if isinstance(config_files, str | os.PathLike) else config_files
        files = [*self._defaults.config_files, *files]
        patterns = [ignore] if isinstance(ignore, str) else list(ignore)
        stored, known = self._defaults.ignore, self._ledger.entries
        experiment = describe_experiment(argv, name, patterns, files, fingerprints)
        # An experiment from before resil.toml's `ignore` applied keeps its signature and its job.
        if not set(stored) <= set(patterns) and experiment.sig not in known:
            patterns = [*stored, *patterns]
            experiment = describe_experiment(argv, name, patterns, files, fingerprints)
        if experiment.sig not in known and (sig := self._moved(patterns).get(experiment.sig)):
            experiment = msgspec.structs.replace(experiment, sig=sig, has_moved=True)
        if experiment.sig not in known:
            is_module = experiment.kind in ("module", "function")
            folders = fingerprints.config_folders(experiment.target, is_module)
            if in_any_order or folders.is_hydras:
                experiment = self._orders_of(experiment, patterns, folders.groups).matched(
                    experiment
                )
        return Sheep(self, experiment)

    def _moved(self, ignore: Sequence[str]) -> dict[str, str]:
        """Map the signatures that moved experiments would get now to those that they have."""
        if (key := tuple(ignore)) not in self._moved_signatures:
            known = (entry.experiment for entry in self._ledger.entries.values())
            moved = {signature_of(other, ignore): other.sig for other in known if other.has_moved}
            self._moved_signatures[key] = moved
        return self._moved_signatures[key]

    def _orders_of(
        self, experiment: Experiment, ignore: Sequence[str], groups: Collection[str]
    ) -> KeyOrders:
        program = experiment.kind, experiment.target
        if (key := (*program, *ignore)) not in self._key_orders:
            known = (entry.experiment for entry in self._ledger.entries.values())
            alike = (other for other in known if (other.kind, other.target) == program)
            self._key_orders[key] = KeyOrders(alike, ignore, groups)
        return self._key_orders[key]

    def _sheep(self, sig: str) -> Sheep:
        return Sheep(self, self._ledger.entries[sig].experiment)

    def _find(self, id_: str) -> list[Sheep]:
        """Return what a signature, the start of one, a job, an array or a name stands for."""
        if sigs := selection.find(self._ledger, id_):
            return list(map(self._sheep, sigs))
        root = short_path(self._root.path)
        raise UsageError(f"no experiment or job {id_!r} in {root}; see resil status")

    def _group(self, config: SlurmConfig, defaults: SubmitDefaults) -> Group:
        choices = defaults.choices(config)
        after = [sig for sig in config.after if sig in self._requested]
        if earlier := [id_ for id_ in config.after if id_ not in self._requested]:
            self._ledger = self._root.load()
            after += [sheep.sig for id_ in earlier for sheep in self._find(id_)]
        if after:
            choices.config["after"] = after

        def with_script(in_script: Given) -> SlurmConfig:
            return dataclasses.replace(defaults.complete(config, in_script), after=after)

        return Group(with_script({}), choices, {}, with_script)

    def _apply_sbatch_lines(self, experiment: Experiment, group: Group) -> None:
        script = os.path.join(experiment.cwd, experiment.target)
        if script in group.in_scripts:
            return
        in_script: Given = {}
        if experiment.kind in ("script", "command"):
            in_script = config_in_script(script, group.config.launch_flags, self._warn)
        if any(in_script != other for other in group.in_scripts.values()):
            problem = f"{short_path(script)} has other #SBATCH lines than the rest of its array"
            raise UsageError(f"{problem}; submit it apart from them")
        group.in_scripts[script] = in_script
        if in_script:
            group.config = group.with_script(in_script)

    def _request_array(
        self,
        flock: Sequence[Sheep],
        config: SlurmConfig,
        rules: SubmitRules,
        defaults: SubmitDefaults,
    ) -> None:
        group, fingerprints = self._group(config, defaults), Fingerprints()
        self._groups.append(group)
        for sheep in flock:
            self._request(sheep, group, rules, fingerprints)

    def _request(
        self, sheep: Sheep, group: Group, rules: SubmitRules, fingerprints: Fingerprints
    ) -> None:
        if not group.requests:
            cluster_for(group.config)
        self._apply_sbatch_lines(sheep._experiment, group)
        if entry := self._ledger.entries.get(sheep.sig):
            check_files(entry.experiment, sheep._experiment, rules, fingerprints)
        if sheep.sig not in self._requested:
            self._requested.add(sheep.sig)
            known_tag = entry.jobs[-1].tag if entry else None
            group.requests[sheep.sig] = Request(sheep._experiment, rules, known_tag)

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
                self._found, self._updated_at, self._key_orders = Survey(), None, {}
        self._summaries = {sig: draft.resources.summary for sig, draft in commit.submitted.items()}
        if not cancels:
            self._found = commit.found
        return list(map(self._sheep, commit.submitted))

    def _drafts(self) -> list[Draft]:
        """Return what `commit` would submit, for a dry run."""
        commit = Commit(self._root, self._root.load(), self._warn)
        return commit.prepare(self._groups, self._cancels)

    def _status(self, job: Job) -> JobStatus:
        is_known = job.ended_as or (job.tag, job.index) in self._found.seen
        if not (is_known or self._found.unreachable) and self._updated_at is None:
            self.update()
        return self._found.of(job)

    def _handle(self, sheep: Sheep, job: Job) -> "submitit.Job[None]":
        from resil.slurm._submit.submitit_api import JobHandle  # submitit is slow to import.

        def ask() -> str:
            if time.monotonic() - (self._updated_at or -_HANDLE_REFRESH_S) >= _HANDLE_REFRESH_S:
                self.update()
            now = (each for each in sheep._jobs if (each.tag, each.index) == (job.tag, job.index))
            return self._found.of(next(now, job)).state

        cancel = partial(self._commit, [], {f"{job.tag}_{job.index}"})
        return JobHandle(sheep.log, self._ledger.id_of(job) or "", ask, cancel)

    def _warn(self, text: str) -> None:
        if (topic := text.partition(":")[0]) not in self._warned:
            self._warned.add(topic)
            self._log(text)
