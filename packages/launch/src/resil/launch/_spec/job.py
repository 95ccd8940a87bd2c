"""A job is a set of pods, one for each node. A pod is a set of containers, one for each process.

These describe one attempt, and hold nothing that is running.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from resil.launch._spec.entrypoint import Entrypoint


@dataclass(frozen=True, kw_only=True)
class Container:
    name: str
    entrypoint: Entrypoint
    env: Mapping[str, str]  # on top of the launcher's own
    log: Path | None
    cpus: Collection[int] = ()  # empty for all of the launcher's
    service: bool = False  # it is stopped once all the other containers of the job are done


@dataclass(kw_only=True)
class Pod:
    name: str
    containers: list[Container] = field(default_factory=list)
    init_containers: list[Container] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class PodInfo:
    """What a pod tells the others when they meet."""

    name: str
    workers: int
    store_address: str
    store_port: int
    ports: tuple[int, ...] = ()  # for its containers


@dataclass(frozen=True, kw_only=True)
class Job:
    id: str
    attempt: int  # 0 for the first
    pods: tuple[PodInfo, ...]  # in rank order
    pod_rank: int  # ours
    provisional: bool = False  # the pods have not met yet; this is for checks and for a spare

    @property
    def world_size(self) -> int:
        return sum(pod.workers for pod in self.pods)

    @property
    def first_rank(self) -> int:
        """The global rank of our pod's first worker."""
        return sum(pod.workers for pod in self.pods[: self.pod_rank])
