"""Turn a SlurmConfig into the options of sbatch, srun and `resil launch`."""

import os
import re
from dataclasses import dataclass

from resil.core import UsageError
from resil.core.system.shell import until_one_fails
from resil.core.text import format_duration
from resil.slurm._config import SlurmConfig, flag
from resil.slurm._sbatch import Options, gpus_in_gres, megabytes_in
from resil.slurm._site import Partition, Site
from resil.slurm._state.batch import RESTART_IF_RESUMABLE
from resil.slurm._submit.layout import IN_THE_LAYOUT, Layout, layout_for

_TIME_TO_REQUEUE_S = 10
_SLURMS_ARRAY_PARALLELISM = 256
_SHARE_FOR_JOBS = 0.9  # A site may keep some of a node's memory for the system.
# With one of these options, variables or defaults of a partition, the user or the site has a say.
_SETS_CPUS = {"cpus-per-gpu", "SBATCH_CPUS_PER_GPU", "DefCpuPerGPU"}
_SETS_MEMORY = {"mem", "mem-per-cpu", "mem-per-gpu", "DefMemPerGPU"}
_SETS_MEMORY |= {"SBATCH_MEM_PER_NODE", "SBATCH_MEM_PER_CPU", "SBATCH_MEM_PER_GPU"}


@dataclass(frozen=True, kw_only=True)
class Resources:
    sbatch: Options
    setup: list[str]
    srun: list[str]
    launch: list[str] | None
    parallelism: int
    summary: str  # This shows the user how the options were read.


def resources_for(config: SlurmConfig, site: Site | None) -> Resources:
    """Work out the options for a job on `site`, or on this machine if that is None."""
    if site:
        site.require_our_own_cluster()
    partition = site.partition(config.partition, config.qos) if site else None
    layout, extra = layout_for(config, site, partition), config.extra
    _check(config, layout, is_local=not site)
    workers = layout.gpus or layout.tasks
    tasks = 1 if config.one_task_per_node else workers
    said = {*extra, *os.environ, *re.findall(r"\w+", partition.job_defaults if partition else "")}
    cpus = _cpus_per_task(config, layout, tasks, takes_share=not said & _SETS_CPUS)
    megabytes = _megabytes(config, layout, takes_share=not said & _SETS_MEMORY)
    wanted = {
        "nodes": layout.nodes,
        "mem": None if megabytes is None else f"{megabytes}M",
        "time": config.minutes,
        "signal": f"{config.warning_signal}@{config.lead_s}",
        "requeue": True,
        **config.texts,
        **{name: value for name, value in extra.items() if name not in IN_THE_LAYOUT},
        "ntasks-per-node": tasks,
        "cpus-per-task": cpus or None,
        "gres": _gres(layout, str(extra.get("gres", ""))) or None,
    }
    sbatch = {name: value for name, value in wanted.items() if value is not None}
    srun = [f"--kill-on-bad-exit={int(not config.one_task_per_node)}"]
    if cpus:  # Since Slurm 22.05, srun does not inherit this option.
        srun.append(f"--cpus-per-task={cpus}")
    launch = _launch_options(config, layout, partition) if config.one_task_per_node else None
    return Resources(
        sbatch=sbatch,
        setup=_setup(config),
        srun=[*srun, *config.srun_args],
        launch=launch,
        parallelism=config.array_parallelism or (_SLURMS_ARRAY_PARALLELISM if site else 1),
        summary=_summary(layout, _workers_in(launch or []) or str(tasks), cpus * tasks, sbatch),
    )


def _check(config: SlurmConfig, layout: Layout, is_local: bool) -> None:
    nodes, gpus = layout.nodes, layout.gpus
    if is_local and (nodes > 1 or not config.one_task_per_node):
        fix = "leave out --nodes and --no-one-task-per-node"
        raise UsageError(f"--cluster local is one task on one node; {fix}")
    for name, instead in {"mem_per_gpu": "--mem", "cpus_per_gpu": "--cpus-per-task"}.items():
        if getattr(config, name) and not gpus:
            raise UsageError(f"{flag(name)} needs --gpus; for a job with none, use {instead}")
    for option in config.launch_options:
        if option.startswith("--nnodes=") and re.split("[=:]", option)[-1] != str(nodes):
            raise UsageError(f"{option}, but the job would have {nodes}; give --nodes instead")
    if gpus and layout.tasks not in (1, gpus) and "--nproc-per-node" not in config.launch_flags:
        raise UsageError(
            f"each node would have {layout.tasks} tasks and {gpus} GPUs, but resil starts a worker "
            f"for each GPU; for {layout.tasks} workers, add --nproc-per-node {layout.tasks}"
        )


def _cpus_per_task(config: SlurmConfig, layout: Layout, tasks: int, takes_share: bool) -> int:
    """Return 0 to leave it to Slurm. The launcher's task has the CPUs of all that it stands for."""
    asked = str(config.extra.get("cpus-per-task", config.cpus_per_task or 0))
    if not asked.isdecimal():
        raise UsageError(f"--cpus-per-task takes a whole number, not {asked!r}")
    stands_for = layout.tasks if config.one_task_per_node else 1
    if int(asked):
        return int(asked) * stands_for
    if config.cpus_per_gpu:
        return config.cpus_per_gpu * layout.gpus // tasks
    if not (layout.gpus and layout.candidates and takes_share):
        return stands_for if takes_share and stands_for > 1 else 0
    # Slurm would give all of a node's ranks one CPU together.
    share = min(node.cpus / node.gpus for node in layout.candidates) * layout.gpus
    if per_cpu := megabytes_in(config.extra.get("mem-per-cpu", "")):  # More would never be free.
        share = min(share, _share_of_memory(layout) / per_cpu)
    return int(share) // tasks


def _megabytes(config: SlurmConfig, layout: Layout, takes_share: bool) -> int | None:
    if per_gpu := config.megabytes("mem_per_gpu"):
        return per_gpu * layout.gpus
    if config.mem is None and layout.gpus and layout.candidates and takes_share:
        return _share_of_memory(layout)
    return config.megabytes("mem")


def _share_of_memory(layout: Layout) -> int:
    per_gpu = min(node.megabytes / node.gpus for node in layout.candidates)
    return int(per_gpu * _SHARE_FOR_JOBS * layout.gpus)


def _gres(layout: Layout, given: str) -> str:
    if not layout.gpus or gpus_in_gres(given):
        return given
    gpus = ":".join(filter(None, ["gpu", layout.gpu_type, str(layout.gpus)]))
    return f"{gpus},{given}" if given else gpus


def _setup(config: SlurmConfig) -> list[str]:
    try:
        return list(filter(None, (until_one_fails(text, "/bin/bash") for text in config.setup)))
    except ValueError as error:
        raise UsageError(f"--setup: {error}") from None


def _launch_options(config: SlurmConfig, layout: Layout, partition: Partition | None) -> list[str]:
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
    if (layout.gpus or layout.tasks > 1) and "--devices" not in given:
        options.append(f"--nproc-per-node={layout.gpus or layout.tasks}")
    return [*options, *config.launch_options]


def _workers_in(launch: list[str]) -> str | None:
    for name, _, value in (word.partition("=") for word in reversed(launch)):
        if name == "--nproc-per-node":
            return value
        if name == "--devices":
            return str(len(re.findall(r"\d+", value)))
    return None


def _summary(layout: Layout, workers: str, cpus: int, sbatch: Options) -> str:
    parts = [_counted(workers, "worker")]
    if layout.gpus:
        parts.append(_counted(layout.gpus, f"{layout.gpu_type or ''} GPU".strip()))
    if cpus:
        parts.append(_counted(cpus, "CPU"))
    for name, share in {"mem": "", "mem-per-cpu": " for each CPU"}.items():
        if megabytes := megabytes_in(sbatch.get(name, "")):
            parts.append(f"{round(megabytes / 1024, 2):g} GB of memory{share}")
    nodes = "1 node with" if layout.nodes == 1 else f"{layout.nodes} nodes, each with"
    listed = " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
    limit = f", for {format_duration(60 * int(sbatch['time']))}" if "time" in sbatch else ""
    return f"{nodes} {listed}{limit}"


def _counted(count: int | str, thing: str) -> str:
    return f"{count} {thing}" if str(count) == "1" else f"{count} {thing}s"
