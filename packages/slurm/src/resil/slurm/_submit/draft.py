"""A submission that is ready to go. Making one checks all that it can, and writes nothing."""

import os
import shlex
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from resil.core import UsageError
from resil.slurm import _commands
from resil.slurm._commands import Site
from resil.slurm._config import SlurmConfig
from resil.slurm._state.batch import Batch, Plan, Task
from resil.slurm._state.experiment import Experiment, paths_in
from resil.slurm._state.ledger import Root
from resil.slurm._state.survey import job_name
from resil.slurm._submit.git import Clone
from resil.slurm._submit.resources import Options, Resources, resources_for


@dataclass
class Draft:
    root: Root
    cluster: Literal["slurm", "local"]
    config: SlurmConfig
    resources: Resources
    clone: Clone | None
    experiments: Sequence[Experiment]
    is_array: bool
    after: Sequence[str] = ()  # The jobs with these ids must have ended before this one starts.
    tag: str = field(default_factory=lambda: os.urandom(5).hex())

    @property
    def batch(self) -> Batch:
        return Batch(self.root.batch(self.tag))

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
        if self.after:
            waits = [options.get("dependency"), f"afterany:{':'.join(self.after)}"]
            options["dependency"] = ",".join(str(each) for each in waits if each)
        return options

    def script(self) -> str:
        from resil.slurm._submit.submitit_api import batch_script  # submitit is slow to import.

        module = "resil.slurm._job" if self.cluster == "slurm" else "resil.slurm._task"
        command = shlex.join(["exec", sys.executable, "-m", module, str(self.batch.path)])
        return batch_script(self.options(), self.config.setup, command)

    def plan(self, run_ids: Sequence[str]) -> Plan:
        first, clone = self.experiments[0], self.clone
        # Python would put the working folder, which is the live tree, ahead of the clone.
        hides_cwd = clone and first.kind in ("module", "function")
        return Plan(
            submitted_at=time.time(),
            tasks=list(map(self._task, self.experiments, run_ids)),
            env={"PYTHONSAFEPATH": "1"} if hides_cwd else {},
            python_path=clone.python_path(first.cwd) if clone else [],
            launch_options=self.resources.launch,
            srun_options=self.resources.srun,
            lead_s=self.config.lead_s,
            max_num_timeout=self.config.max_num_timeout,
            parallelism=self.resources.parallelism,
        )

    def command(self, experiment: Experiment) -> list[str]:
        target, args, clone = experiment.target, experiment.args, self.clone
        if clone:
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
            case "function":
                warm = [f"--preload={target.partition(':')[0]}"] * has_launcher
                return [*warm, "-m", "resil.slurm._call", target, *args]
        return [target, *args]

    def _task(self, experiment: Experiment, run_id: str) -> Task:
        files = dict(experiment.files)
        for path in (path for word in experiment.args for path in paths_in(word)):
            if self.clone and path in files and self.clone.file(path, experiment.cwd):
                del files[path]  # The job reads the clone's copy, which cannot change.
        return Task(
            sig=experiment.sig,
            run_id=run_id,
            folder=str(self.root.folder(experiment.sig)),
            cwd=experiment.cwd,
            command=self.command(experiment),
            files=files,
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
    fetches = config.setup or any(word.startswith("--init") for word in config.launch_options)
    for experiment in experiments:
        if experiment.kind == "script" and not (fetches or os.path.exists(experiment.target)):
            raise UsageError(f"no such script: {experiment.target}")
    chunks = [experiments[start : start + size] for start in range(0, len(experiments), size)]
    drafts = [Draft(root, cluster, config, resources, clone, chunk, size > 1) for chunk in chunks]
    for experiment in experiments if clone else ():
        drafts[0].command(experiment)  # This raises if the script is not in the commit.
    return drafts
