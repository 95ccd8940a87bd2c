"""A submission that is ready to go. Making one checks all that it can, and writes nothing."""

import os
import shlex
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from resil.core import UsageError
from resil.slurm import _commands
from resil.slurm._config import SlurmConfig
from resil.slurm._sbatch import Options
from resil.slurm._site import Site
from resil.slurm._state.batch import Batch, BatchPlan, Task
from resil.slurm._state.experiment import Experiment, paths_in
from resil.slurm._state.ledger import Choices, LedgerEntry, Root
from resil.slurm._state.survey import job_name
from resil.slurm._submit.git import Clone
from resil.slurm._submit.resources import Resources, resources_for


@dataclass
class Draft:
    root: Root
    cluster: Literal["slurm", "local"]
    config: SlurmConfig
    resources: Resources
    clone: Clone | None
    experiments: Sequence[Experiment]
    is_array: bool
    choices: Choices | None = None
    predecessors: Sequence[str] = ()  # The jobs with these ids must have ended before it starts,
    awaited: Sequence[str] = ()  # and these must have completed.
    tag: str = field(default_factory=lambda: os.urandom(5).hex())

    @cached_property
    def _folders(self) -> str:
        return str(self.root.folder(""))

    @property
    def batch(self) -> Batch:
        return Batch(self.root.batch(self.tag))

    @property
    def keeps_state_elsewhere(self) -> bool:
        """Whether --auto-resume has its state outside the experiment's folder."""
        return self.config.auto_resumes and "--checkpoint-dir" in self.config.launch_flags

    def options(self) -> Options:
        first, count = self.experiments[0], len(self.experiments)
        label = first.name or os.path.basename(first.target).removesuffix(".py")
        folder = str(self.batch.path).replace("%", "%%")
        options = self.resources.sbatch | {
            "job-name": job_name(label, self.tag),
            "output": f"{folder}/{'%a' if self.is_array else 0}.out",
        }
        if self.is_array:
            options["array"] = f"0-{count - 1}%{min(count, self.resources.parallelism)}"
        kinds = {"afterany": self.predecessors, "afterok": self.awaited}
        if waits := [":".join([kind, *ids]) for kind, ids in kinds.items() if ids]:
            options["dependency"] = ",".join(
                filter(None, [str(options.get("dependency", "")), *waits])
            )
        if self.awaited:  # What it waits for may fail, and be retried.
            options["kill-on-invalid-dep"] = "no"
        return options

    def script(self) -> str:
        from resil.slurm._submit.submitit_api import batch_script  # submitit is slow to import.

        words = [sys.executable, "-m", "resil.slurm._job", str(self.batch.path)]
        if self.cluster == "local":
            words = self.batch.task_command(self.plan(()))
        return batch_script(self.options(), self.resources.setup, shlex.join(["exec", *words]))

    def plan(self, entries: Sequence[LedgerEntry]) -> BatchPlan:
        first, clone = self.experiments[0], self.clone
        # Python would put the working folder, which is the live tree, ahead of the clone.
        hides_cwd = clone and first.kind in ("module", "function", "call")
        return BatchPlan(
            submitted_at=time.time(),
            tasks=list(map(self._task, self.experiments, entries)),
            env={"PYTHONSAFEPATH": "1"} if hides_cwd else {},
            python_path=clone.python_path(first.cwd) if clone else [],
            launch_options=self.resources.launch,
            srun_options=self.resources.srun,
            lead_s=self.config.lead_s,
            max_num_timeout=self.config.max_num_timeout,
            parallelism=self.resources.parallelism,
            wrap=self.config.words("wrap"),
            python=self.config.words("python"),
            after=list(self.config.after),
            dependents=self.config.dependents,
            max_stalled_requeues=self.config.max_stalled_requeues,
            commit=clone.commit if clone else None,
        )

    def command(self, experiment: Experiment) -> list[str]:
        target, args, clone = experiment.target, experiment.args, self.clone
        if clone:
            if experiment.kind != "call":
                args = [clone.argument(word, experiment) for word in args]
            copy = clone.file(target, experiment.cwd)
            if experiment.kind == "script" and not copy:
                raise UsageError(f"--git-save: {target} is not in the commit; git add it")
            target = copy or target
        has_launcher = self.resources.launch is not None
        match experiment.kind:
            case "module":
                return ["-m", target, *args]
            case "command":
                return ["--no-python", target, *args]
            case "function" | "call":
                name = os.path.basename(target)
                lead = ["--call"] if experiment.kind == "call" else []
                module = name.partition(":")[0]
                warm = [f"--preload={module}"] if has_launcher and "-" not in module else []
                return [*warm, "-m", "resil.slurm._call", *lead, name, *args]
        return [target, *args]

    def _task(self, experiment: Experiment, entry: LedgerEntry) -> Task:
        files = experiment.files | experiment.configs
        home = os.path.dirname(experiment.target)
        python_path = [home] if home and experiment.kind == "call" else []
        if clone := self.clone:
            named = (path for word in experiment.args for path in paths_in(word))
            for path in (*named, *experiment.configs):
                if clone.file(path, experiment.cwd):
                    files.pop(path, None)  # The job reads the clone's copy, which cannot change.
            python_path = [*clone.folders(python_path), *python_path]
        return Task(
            sig=experiment.sig,
            run_id=entry.run_id,
            folder=f"{self._folders}/{experiment.sig}",
            cwd=experiment.cwd,
            command=self.command(experiment),
            files=files,
            env=experiment.env,
            python_path=python_path,
            source=home,
            declared_configs=experiment.declared_configs,
            # Every job of the run says so, as the first may be killed before the launcher starts.
            # The launcher sets aside only state that was begun under another run id.
            launch_options=["--fresh"] if entry.is_fresh and self.keeps_state_elsewhere else [],
        )


def cluster_for(config: SlurmConfig) -> Literal["slurm", "local"]:
    if config.cluster == "local" or (config.cluster == "auto" and not _commands.is_installed()):
        return "local"
    if not _commands.is_installed():
        raise UsageError(
            "Slurm is not installed here (no sbatch on the PATH); add --cluster local to run on "
            "this machine"
        )
    return "slurm"


def runs_elsewhere(config: SlurmConfig) -> bool:
    """Whether the job may have files that cannot be seen from here, or not yet."""
    fetches = config.setup or any(word.startswith("--init") for word in config.launch_options)
    return bool(fetches or config.wrap or config.python)


def make_drafts(
    root: Root, experiments: Sequence[Experiment], config: SlurmConfig, site: Site
) -> list[Draft]:
    """Make one draft, or several if the array is larger than the cluster allows."""
    if "\\" in (path := str(root.path)) or not path.isprintable():
        raise UsageError(f"Slurm cannot write its output under {path!r}; name another --root")
    cluster = cluster_for(config)
    resources = resources_for(config, site if cluster == "slurm" else None)
    clone = Clone.of(experiments[0], root.path / "code") if config.git_save else None
    size = site.largest_array if cluster == "slurm" and len(experiments) > 1 else len(experiments)
    if config.array_parallelism and size < len(experiments):  # The parts share the one limit.
        parts = -(-len(experiments) // size)
        resources = replace(resources, parallelism=max(config.array_parallelism // parts, 1))
    for script in {experiment.target for experiment in experiments if experiment.kind == "script"}:
        if not (runs_elsewhere(config) or os.path.exists(script)):
            raise UsageError(f"no such script: {script}")
    chunks = [experiments[start : start + size] for start in range(0, len(experiments), size)]
    drafts = [Draft(root, cluster, config, resources, clone, chunk, size > 1) for chunk in chunks]
    if clone:
        for experiment in experiments:
            drafts[0].command(experiment)  # This raises if the script is not in the commit.
    return drafts
