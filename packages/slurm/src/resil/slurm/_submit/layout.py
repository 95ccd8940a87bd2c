"""Work out a job's nodes and GPUs, whether they were asked for in resil's words or in sbatch's."""

from statistics import multimode
from typing import NamedTuple

from resil.core import UsageError
from resil.slurm._config import SlurmConfig, typed_gpus
from resil.slurm._sbatch import Options, gpus_in_gres
from resil.slurm._site import GpuNode, Partition, Site

# The layout takes the place of these options of sbatch, which count in tasks or sockets.
IN_THE_LAYOUT = ("ntasks", "ntasks-per-node", "gpus-per-task", "gpus-per-socket")


class Layout(NamedTuple):
    nodes: int
    gpus: int  # Each node has this many.
    gpu_type: str | None
    tasks: int  # sbatch's options ask for this many on each node. They become resil's workers.
    candidates: list[GpuNode]  # These nodes of the partition have enough GPUs.


def layout_for(config: SlurmConfig, site: Site | None, partition: Partition | None) -> Layout:
    extra, nodes = config.extra, config.nodes
    all_tasks, tasks = _count(extra, "ntasks"), _count(extra, "ntasks-per-node")
    gpu_type, fixed = _gpus_on_each_node(extra, tasks)
    gpu_type, all_gpus = gpu_type or config.gpu_type, config.gpu_count
    if all_tasks and not tasks and "gpus-per-task" in extra and not _has_gres_gpus(extra):
        all_gpus, fixed = fixed * all_tasks, 0
    if all_tasks and tasks and not nodes:
        nodes = max(all_tasks // tasks, 1)
    elif fixed and all_tasks > fixed and not (nodes or all_gpus):
        raise UsageError(
            f"--ntasks {all_tasks} is more than the {fixed} GPU(s) of a node; for CPU cores, use "
            "--cpus-per-task, and for more nodes, add --nodes"
        )
    per_node = fixed or typed_gpus(config.gpus_per_node or 0)[1]
    wants_gpus = all_gpus or per_node
    choice = site.gpu_nodes(partition, config.constraint, gpu_type) if site and wants_gpus else []
    if all_gpus and not (nodes or per_node):
        per_node = _usual_gpus(choice, partition) if site else all_gpus
    nodes, gpus = _divided(all_gpus, nodes, per_node)
    if fixed and gpus != fixed:
        problem = f"--gpus is {all_gpus}, but sbatch's options ask for {fixed} on each node"
        raise UsageError(f"{problem}; give only one of them")
    if all_tasks and (all_tasks % nodes or (tasks and tasks * nodes != all_tasks)):
        raise UsageError(f"--ntasks {all_tasks} does not fill {nodes} nodes evenly; change it")
    candidates = [node for node in choice if node.gpus >= gpus]
    return Layout(nodes, gpus, gpu_type, all_tasks // nodes or tasks or 1, candidates)


def _count(extra: Options, name: str) -> int:
    """Return 0 if the option is not given."""
    text = str(extra.get(name, ""))
    if name in extra and not (text.isdecimal() and 0 < int(text[:7]) < 10**6):
        raise UsageError(f"--{name} takes a whole number from 1 up, not {text!r}")
    return int(text or 0)


def _has_gres_gpus(extra: Options) -> bool:
    return bool(gpus_in_gres(extra.get("gres", "")))


def _gpus_on_each_node(extra: Options, tasks: int) -> tuple[str | None, int]:
    """Return the type and the number of the GPUs that sbatch's options ask for."""
    kinds = gpus_in_gres(extra.get("gres", ""))
    for name in extra.keys() & {"gpus-per-task", "gpus-per-socket"}:
        multiple = tasks if name == "gpus-per-task" else _count(extra, "sockets-per-node")
        share = gpus_in_gres(f"gpu:{extra[name]}")
        if len(share) != 1:
            raise UsageError(f"--{name} takes a number, or a type and a number as in a100:2")
        if not kinds:  # Beside --gres, it only says how the tasks share those GPUs.
            kinds = [(gpu_type, count * (multiple or 1)) for gpu_type, count in share]
    return kinds[0][0] if len(kinds) == 1 else None, sum(count for _, count in kinds)


def _usual_gpus(choice: list[GpuNode], partition: Partition | None) -> int:
    if not choice:
        raise UsageError(
            f"the partition {partition.name if partition else ''} shows no GPUs; name another "
            "with --partition, or give --gpus-per-node"
        )
    return max(multimode(node.gpus for node in choice))


def _divided(gpus: int, nodes: int | None, per_node: int) -> tuple[int, int]:
    """Return the number of nodes, and the number of GPUs on each."""
    if not gpus:
        return nodes or 1, per_node
    if nodes:
        if gpus % nodes or (per_node and gpus // nodes > per_node):
            among = f"{nodes} nodes of {per_node}" if per_node else f"{nodes} nodes"
            raise UsageError(
                f"{gpus} GPUs do not divide evenly among {among}; change --gpus or --nodes"
            )
        return nodes, gpus // nodes
    if gpus > per_node and gpus % per_node:
        raise UsageError(
            f"{gpus} GPUs do not divide evenly among nodes of {per_node}; ask for a multiple of "
            "that, or give --nodes"
        )
    return max(gpus // per_node, 1), min(gpus, per_node)
