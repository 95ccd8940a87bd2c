"""Collect the submissions and cancels that are asked for, until they are committed together."""

import dataclasses
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

from resil.core import UsageError
from resil.core.options import Given
from resil.core.settings import Settings
from resil.core.text import short_path
from resil.slurm._config import SlurmConfig, SubmitRules
from resil.slurm._state.experiment import Experiment, Fingerprints, describe_experiment
from resil.slurm._state.tracker import Tracker
from resil.slurm._submit.commit import Commit, Group, Request, check_files
from resil.slurm._submit.directives import config_in_script
from resil.slurm._submit.draft import Draft, cluster_for
from resil.slurm._submit.identity import SignatureMatcher
from resil.slurm._submit.settings import SubmitDefaults


class Submitter:
    def __init__(self, tracker: Tracker, settings: Settings, profile: str | None) -> None:
        self.settings = settings
        self.profile = profile
        self.summaries: dict[str, str] = {}  # What the last commit asked for, by signature.
        self._tracker = tracker
        self._matcher = SignatureMatcher(tracker)
        self._fingerprints = Fingerprints()
        self._groups: list[Group] = []
        self._requested: set[str] = set()
        self._array: Group | None = None
        self._cancels: set[str] = set()

    @cached_property
    def defaults(self) -> SubmitDefaults:
        """The defaults are read only to submit, so a mistake in resil.toml blocks no cancel."""
        return SubmitDefaults(self.settings, self.profile)

    def describe(
        self,
        argv: Sequence[str | os.PathLike[str]],
        name: str | None,
        ignore: Collection[str],
        config_files: Collection[str | os.PathLike[str]],
        *,
        in_any_order: bool = False,
    ) -> Experiment:
        """With `in_any_order`, as for any Hydra script, the order of keys makes no difference."""
        fingerprints = self._fingerprints if self._array else Fingerprints()
        files = [config_files] if isinstance(config_files, str | os.PathLike) else config_files
        files = [*self.defaults.config_files, *files]
        patterns = [ignore] if isinstance(ignore, str) else list(ignore)
        stored, known = self.defaults.ignore, self._tracker.ledger.entries
        experiment = describe_experiment(argv, name, patterns, files, fingerprints)
        # An experiment from before resil.toml's `ignore` applied keeps its signature and its job.
        if not set(stored) <= set(patterns) and experiment.sig not in known:
            patterns = [*stored, *patterns]
            experiment = describe_experiment(argv, name, patterns, files, fingerprints)
        return self._matcher.matched(experiment, patterns, fingerprints, in_any_order=in_any_order)

    def request(self, experiment: Experiment, config: SlurmConfig, rules: SubmitRules) -> None:
        if not self._array:
            self.request_array([experiment], config, rules, self.defaults)
        elif config == self._array_config:
            self._add(experiment, self._array, rules, self._fingerprints)
        else:
            raise UsageError("an array shares one config; pass the one that job_array was given")

    def request_array(
        self,
        experiments: Iterable[Experiment],
        config: SlurmConfig,
        rules: SubmitRules,
        defaults: SubmitDefaults,
    ) -> None:
        group = self.group_for(config, defaults)
        fingerprints = Fingerprints()
        self._groups.append(group)
        for experiment in experiments:
            self._add(experiment, group, rules, fingerprints)

    def request_cancel(self, job: str) -> None:
        """`job` is Slurm's id, or a `Job.key`."""
        self._cancels.add(job)

    @contextmanager
    def array(self, config: SlurmConfig) -> Iterator[None]:
        if self._array:
            raise UsageError("job_array cannot be nested")
        self._array = group = self.group_for(config, self.defaults)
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

    def commit(self) -> list[str]:
        """Return the signatures of the experiments that have new jobs."""
        if self._array:
            raise UsageError("call commit after the job_array block")
        groups, cancels = self._groups, self._cancels
        self._groups, self._cancels, self._requested = [], set(), set()
        return self._carry_out(groups, cancels) if groups or cancels else []

    def cancel_now(self, job: str) -> None:
        """What has been requested meanwhile stays for the next commit."""
        self._carry_out([], {job})

    def drafts(self) -> list[Draft]:
        """Return what `commit` would submit, for a dry run."""
        tracker = self._tracker
        commit = Commit(tracker.root, tracker.root.load(), tracker.warn)
        return commit.prepare(self._groups, self._cancels)

    def group_for(self, config: SlurmConfig, defaults: SubmitDefaults) -> Group:
        choices = defaults.choices(config)
        after = [sig for sig in config.after if sig in self._requested]
        if earlier := [id_ for id_ in config.after if id_ not in self._requested]:
            self._tracker.reload()
            after += [sig for id_ in earlier for sig in self._tracker.find(id_)]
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
            in_script = config_in_script(script, group.config.launch_flags, self._tracker.warn)
        if any(in_script != other for other in group.in_scripts.values()):
            problem = f"{short_path(script)} has other #SBATCH lines than the rest of its array"
            raise UsageError(f"{problem}; submit it apart from them")
        group.in_scripts[script] = in_script
        if in_script:
            group.config = group.with_script(in_script)

    def _add(
        self, experiment: Experiment, group: Group, rules: SubmitRules, fingerprints: Fingerprints
    ) -> None:
        if not group.requests:
            cluster_for(group.config)
        self._apply_sbatch_lines(experiment, group)
        if entry := self._tracker.ledger.entries.get(experiment.sig):
            check_files(entry.experiment, experiment, rules, fingerprints)
        if experiment.sig not in self._requested:
            self._requested.add(experiment.sig)
            known_tag = entry.jobs[-1].tag if entry else None
            group.requests[experiment.sig] = Request(experiment, rules, known_tag)

    def _carry_out(self, groups: list[Group], cancels: set[str]) -> list[str]:
        tracker = self._tracker
        with tracker.root.locked() as lock_fd:
            tracker.reload()
            commit = Commit(tracker.root, tracker.ledger, tracker.warn)
            try:
                commit.carry_out(commit.prepare(groups, cancels), lock_fd)
            except BaseException:
                tracker.reload()  # The ledger in memory may hold changes that were never saved.
                raise
            finally:
                tracker.forget_states()
                self._matcher = SignatureMatcher(tracker)
        self.summaries = {sig: draft.resources.summary for sig, draft in commit.submitted.items()}
        if not cancels:
            tracker.found = commit.found
        return list(commit.submitted)
