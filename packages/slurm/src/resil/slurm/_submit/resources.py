"""Turn a SlurmConfig into the options of sbatch, srun and `resil launch`."""

import os
import re
from dataclasses import dataclass
from statistics import multimode

from resil.core import UsageError
from resil.slurm._commands import Node, Partition, Site
from resil.slurm._config import SlurmConfig, flag
from resil.slurm._state.batch import RESTART_IF_RESUMABLE

_TIME_TO_REQUEUE_S = 10
_SLURMS_ARRAY_PARALLELISM = 256
_SHARE_FOR_JOBS = 0.9  # A site may keep some of a node's memory for the system.

Options = dict[str, str | int | bool]


@dataclass(frozen=True, kw_only=True)
class Resources:
    sbatch: Options
    srun: list[str]
    launch: list[str] | None
    parallelism: int


def resources_for(config: SlurmConfig, site: Site | None) -> Resources:
    """Work out the options for a job on `site`, or on this machine if that is None."""
    partition = site.partition(config.partition) if site else None
    wants_gpus, kind = config.gpu_count or config.gpus_per_node, config.gpu_type
    choice = site.gpu_nodes(partition, config.constraint, kind) if site and wants_gpus else []
    nodes, gpus = _layout(config, choice if site else None, partition)
    if not site and (nodes > 1 or not config.one_task_per_node):
        fix = "leave out --nodes and --no-one-task-per-node"
        raise UsageError(f"--cluster local is one task on one node; {fix}")
    for name in ("mem_per_gpu", "cpus_per_gpu"):
        if getattr(config, name) and not gpus:
            instead = "--mem" if name == "mem_per_gpu" else "--cpus-per-task"
            raise UsageError(f"{flag(name)} needs --gpus; for a job with none, use {instead}")
    for option in config.launch_options:
        if option.startswith("--nnodes=") and re.split("[=:]", option)[-1] != str(nodes):
            raise UsageError(f"{option}, but the job would have {nodes}; give --nodes instead")
    tasks = 1 if config.one_task_per_node else gpus or 1
    cpus = config.cpus_per_task or (config.cpus_per_gpu or 0) * gpus // tasks
    per_gpu = config.megabytes("mem_per_gpu")
    megabytes = per_gpu * gpus if per_gpu else config.megabytes("mem")
    share = _fair_share(config, [each for each in choice if each.gpus >= gpus], partition)
    cpus = cpus or int(share.get("cpu", 0) * gpus) // tasks
    if megabytes is None and "mem" in share:
        megabytes = int(share["mem"] * gpus)
    wanted = {
        "nodes": nodes,
        "ntasks-per-node": tasks,
        "gres": ":".join(filter(None, ["gpu", kind, str(gpus)])) if gpus else None,
        "cpus-per-task": cpus or None,
        "mem": None if megabytes is None else f"{megabytes}M",
        "time": config.minutes,
        "signal": f"{config.warning_signal}@{config.lead_s}",
        "requeue": True,
        **config.texts,
    }
    sbatch = {name: value for name, value in wanted.items() if value is not None} | config.extra
    srun = [f"--kill-on-bad-exit={int(not config.one_task_per_node)}"]
    if "cpus-per-task" in sbatch:  # Since Slurm 22.05, srun does not inherit this option.
        srun.append(f"--cpus-per-task={sbatch['cpus-per-task']}")
    return Resources(
        sbatch=sbatch,
        srun=[*srun, *config.srun_args],
        launch=_launch_options(config, gpus, partition) if config.one_task_per_node else None,
        parallelism=config.array_parallelism or (_SLURMS_ARRAY_PARALLELISM if site else 1),
    )


def _fair_share(
    config: SlurmConfig, nodes: list[Node], partition: Partition | None
) -> dict[str, float]:
    """Return the CPUs and the megabytes for each GPU, unless the user or the site has a say.

    Slurm would give all of a node's ranks one CPU together.
    """
    if not nodes:
        return {}
    share = {
        "cpu": min(each.cpus / each.gpus for each in nodes),
        "mem": min(each.megabytes / each.gpus for each in nodes) * _SHARE_FOR_JOBS,
    }
    variables = (name for name in os.environ if name.startswith("SBATCH_"))
    said = " ".join([*config.extra, *variables, partition.job_defaults if partition else ""])
    return {name: each for name, each in share.items() if name not in said.lower()}


def _layout(
    config: SlurmConfig, choice: list[Node] | None, partition: Partition | None
) -> tuple[int, int]:
    """Return the number of nodes, and the number of GPUs on each."""
    gpus, nodes, each = config.gpu_count, config.nodes, config.gpus_per_node
    if not gpus:
        return nodes or 1, each or 0
    if nodes:
        if gpus % nodes or (each and gpus // nodes > each):
            among = f"{nodes} nodes of {each}" if each else f"{nodes} nodes"
            raise UsageError(
                f"{gpus} GPUs do not divide evenly among {among}; change --gpus or --nodes"
            )
        return nodes, gpus // nodes
    each = each or (gpus if choice is None else max(multimode(n.gpus for n in choice), default=0))
    if not each:
        raise UsageError(
            f"the partition {partition.name if partition else ''} shows no GPUs; name another "
            "with --partition, or give --gpus-per-node"
        )
    if gpus > each and gpus % each:
        raise UsageError(
            f"{gpus} GPUs do not divide evenly among nodes of {each}; ask for a multiple of that, "
            "or give --nodes"
        )
    return max(gpus // each, 1), min(gpus, each)


def _launch_options(config: SlurmConfig, gpus: int, partition: Partition | None) -> list[str]:
    """Return the options of `resil launch`. The user's come last, and so override resil's."""
    left_s = max(config.lead_s, partition.grace_s if partition else 0)
    given = config.launch_flags
    if "--run-dir" in given:
        raise UsageError("--run-dir is the experiment's folder here; use --root to move that")
    options = ["--max-restarts=3", "--renew-restarts"]
    asks_for_restarts = given & {"--max-restarts", "--elastic-level", "--resume-args"}
    if not (asks_for_restarts or config.auto_resumes):
        options.append(RESTART_IF_RESUMABLE)
    if "--shutdown-timeout" not in given:
        options.append(f"--grace={left_s - min(_TIME_TO_REQUEUE_S, left_s // 4)}")
    if gpus and "--devices" not in given:
        options.append(f"--nproc-per-node={gpus}")
    return [*options, *config.launch_options]
