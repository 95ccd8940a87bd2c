"""Turn the launcher's keys, which are mostly submitit's, into a `SlurmConfig`."""

import re
from typing import Any

from hydra_plugins.resil_launcher import ResilConf
from resil.core import UsageError
from resil.slurm import SlurmConfig

_SAME = "nodes cpus_per_gpu partition qos account comment constraint exclude max_num_timeout"
_SAME += " array_parallelism setup srun_args python cluster wrap after git_save one_task_per_node"
_RENAMED = {"timeout_min": "time", "mem_gb": "mem", "signal_delay_s": "lead_time"}
_GPUS = re.compile(r"gpu(?::(?!\d+$)([\w.-]+))?(?::(\d+))?")


def config_from(keys: dict[str, Any]) -> SlurmConfig:
    given = {name: value for name, value in keys.items() if value is not None}
    fields = {name: given[name] for name in _SAME.split() if name in given}
    fields |= {ours: given[theirs] for theirs, ours in _RENAMED.items() if theirs in given}
    sbatch = dict(given["additional_parameters"])
    tasks = given.get("tasks_per_node", 1)
    if "mem_per_gpu" in given:  # For submitit, as for Slurm, a bare number is megabytes.
        size = given["mem_per_gpu"]
        fields["mem_per_gpu"] = f"{size}M" if size.isdecimal() else size
    if "mem_per_cpu" in given:
        sbatch["mem-per-cpu"] = given["mem_per_cpu"]
    kind = None
    node_gpus = given.get("gpus_per_node") or given.get("gpus_per_task", 0) * tasks
    if gpus := _GPUS.fullmatch(given.get("gres", "")):
        kind, node_gpus = gpus[1], int(gpus[2] or 1)
    elif "gres" in given:
        sbatch["gres"] = given["gres"]
    if "gpus" in given:
        fields["gpus"] = int(given["gpus"]) if given["gpus"].isdecimal() else given["gpus"]
    elif node_gpus:
        count = node_gpus * fields.setdefault("nodes", 1)
        fields["gpus"] = f"{kind}:{count}" if kind else count
    has_launcher = given.get("one_task_per_node", True)
    if "cpus_per_task" in given:  # What submitit calls tasks are the workers of one task here.
        fields["cpus_per_task"] = given["cpus_per_task"] * (tasks if has_launcher else 1)
    if not has_launcher and "tasks_per_node" in given and tasks != (node_gpus or 1):
        raise UsageError(
            "with one_task_per_node=false, there is a task for each GPU; ask for those"
        )
    workers = [f"--nproc-per-node={tasks}"] if has_launcher and (node_gpus or tasks > 1) else []
    return SlurmConfig(**fields, sbatch=sbatch, launch_options=[*workers, *_launch_words(given)])


def _launch_words(given: dict[str, Any]) -> list[str]:
    words = []
    if "auto_resume" in given:
        words.append("--auto-resume" if given["auto_resume"] else "--no-auto-resume")
    for name in ("max_restarts", "hang_timeout"):
        if name in given:
            words.append(f"--{name.replace('_', '-')}={given[name]}")
    return [*words, *given["launch_options"]]


def in_the_launchers_words(message: str) -> str:
    """Replace the options of `resil submit`, which a Hydra command does not take."""
    keys = {name: name for name in vars(ResilConf())} | {v: k for k, v in _RENAMED.items()}

    def key(flag: re.Match[str]) -> str:
        name = keys.get(flag[1].replace("-", "_"))
        is_switch = name and getattr(ResilConf, name, None) is False
        return f"hydra.launcher.{name}{'=true' if is_switch else ''}" if name else flag[0]

    return re.sub(r"--([a-z][a-z-]+)", key, message)
