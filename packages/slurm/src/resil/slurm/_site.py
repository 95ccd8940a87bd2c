"""Ask Slurm what a submission needs to know about the cluster."""

import os
import pwd
import re
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from resil.core import UsageError
from resil.slurm._commands import ACCOUNTING_TIMEOUT_S, SlurmError, fields, run

_GPUS = re.compile(r"(?:^|,)gpu(?::([^:,]+))?(?::no_consume)?:(\d+)")


class Preemption(NamedTuple):
    mode: str
    grace_s: int


class Partition(NamedTuple):
    name: str
    grace_s: int
    cancels_on_preemption: bool = False
    job_defaults: str = ""  # These are such as DefCpuPerGPU=8.


class GpuNode(NamedTuple):
    gpus: int
    cpus: int
    megabytes: int


class Site:
    def require_our_own_cluster(self) -> None:
        """A later command may lack the variable, and would then take the job for lost."""
        for variable in ("SBATCH_CLUSTERS", "SLURM_CLUSTERS"):
            if (named := os.environ.get(variable)) and named != self.settings["ClusterName"]:
                raise UsageError(
                    f"{variable} names {named}, and resil can follow jobs only on "
                    f"{self.settings['ClusterName']}; unset it, or submit on that cluster"
                )

    def partition(self, wanted: str | None, qos: str | None = None) -> Partition | None:
        """Return the first partition in `wanted` or the default one, as it is for that QOS."""
        name = (wanted or os.environ.get("SBATCH_PARTITION", "")).partition(",")[0]
        for shown in self._partitions:
            if shown["PartitionName"] == name or (not name and shown.get("Default") == "YES"):
                mode, grace_s = self._preemption_of(shown["PartitionName"], qos)
                defaults = shown.get("JobDefaults", "")
                return Partition(shown["PartitionName"], grace_s, "CANCEL" in mode, defaults)
        if name:
            known = ", ".join(partition["PartitionName"] for partition in self._partitions)
            raise UsageError(f"there is no partition {name!r}; choose from {known}")
        return None

    def gpu_nodes(
        self, partition: Partition | None, constraint: str | None, gpu_type: str | None
    ) -> list[GpuNode]:
        is_plain_list = constraint and re.fullmatch(r"[\w&.-]+", constraint)
        needed = set(str(constraint).split("&") if is_plain_list else ())
        nodes, types = [], set()
        for node in map(
            fields, run("scontrol", "--all", "--oneliner", "show", "node").splitlines()
        ):
            if partition and partition.name not in node.get("Partitions", "").split(","):
                continue
            found = _GPUS.findall(re.sub(r"\(.*?\)", "", node.get("Gres", "")))
            types |= {kind for kind, _ in found if kind}
            gpus = sum(int(count) for kind, count in found if gpu_type in (None, kind))
            if gpus and needed <= set(node.get("AvailableFeatures", "").split(",")):
                # No job can have the cores and the memory that a site keeps for the system.
                cpus = int(node.get("CPUEfctv", node["CPUTot"]))
                megabytes = int(node["RealMemory"]) - int(node.get("MemSpecLimit", 0))
                nodes.append(GpuNode(gpus, cpus, megabytes))
        if gpu_type and gpu_type not in types:
            fix = f"choose from {', '.join(sorted(types))}" if types else "give only a number"
            place = f"the partition {partition.name}" if partition else "the cluster"
            raise UsageError(f"{place} has no GPU of the type {gpu_type}; {fix}")
        return nodes

    @cached_property
    def settings(self) -> dict[str, str]:
        return dict(re.findall(r"(?m)^(\w+)\s*= (.*)$", run("scontrol", "show", "config")))

    @cached_property
    def largest_array(self) -> int:
        limits = re.findall(r"max_array_tasks=(\d+)", self.settings.get("SchedulerParameters", ""))
        return max(min(map(int, [self.settings.get("MaxArraySize", 1001), *limits])), 1)

    @property
    def preempts_by_qos(self) -> bool:
        return self.settings.get("PreemptType", "").endswith("qos")

    @cached_property
    def preemptions(self) -> dict[str, Preemption]:
        """They go by QOS if that decides, since a partition's then count for nothing."""
        if not self.preempts_by_qos:
            return {
                one["PartitionName"]: Preemption(one["PreemptMode"], int(one.get("GraceTime", 0)))
                for one in self._partitions
            }
        usual = self.settings["PreemptMode"]
        return {
            name: Preemption(usual if "cluster" in mode else mode.upper(), _seconds(grace))
            for name, mode, grace in _accounts("qos", "format=Name,PreemptMode,GraceTime")
        }

    def _preemption_of(self, partition: str, qos: str | None) -> Preemption:
        if not self.preempts_by_qos:
            return self.preemptions[partition]
        # A compute node may not reach the database. The cluster's mode holds for a QOS with none.
        with suppress(SlurmError, KeyError):
            named = (qos or os.environ.get("SBATCH_QOS") or self._default_qos()).partition(",")[0]
            return self.preemptions[named.lower()]
        return Preemption(self.settings["PreemptMode"], 0)

    def _default_qos(self) -> str:
        """If the user's accounts have different ones, it returns none of them."""
        user, cluster = pwd.getpwuid(os.getuid()).pw_name, self.settings["ClusterName"]
        rows = _accounts("assoc", f"user={user}", f"cluster={cluster}", "format=User,DefaultQOS")
        names = {name or "normal" for _, name in rows} or {"normal"}
        return names.pop() if len(names) == 1 else ""

    @cached_property
    def _partitions(self) -> list[dict[str, str]]:
        answer = run("scontrol", "--all", "--oneliner", "show", "partition")
        return [shown for shown in map(fields, answer.splitlines()) if "PartitionName" in shown]


def _accounts(*what: str) -> list[list[str]]:
    answer = run(
        "sacctmgr", "--noheader", "--parsable2", "show", *what, timeout_s=ACCOUNTING_TIMEOUT_S
    )
    return [line.split("|") for line in answer.splitlines()]


def _seconds(text: str) -> int:
    """sacctmgr writes a time as in 1-02:03:04, with no days if there are none."""
    parts = map(int, reversed(re.findall(r"\d+", text)))
    return sum(part * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False))
