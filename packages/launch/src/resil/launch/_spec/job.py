"""Jobs, pods and containers. They describe one attempt, and hold nothing that is running."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from resil.launch._spec.entrypoint import Entrypoint


@dataclass(frozen=True, kw_only=True)
class Container:
    """One process of a pod, as `Controller.add_container` describes it."""

    name: str
    entrypoint: Entrypoint
    env: Mapping[str, str]  # These are added to the launcher's own variables.
    log: Path | None
    cpus: Collection[int] = ()  # If it is empty, the process may use all CPUs.
    service: bool = False  # A service is stopped once the job's other containers are done.


@dataclass(kw_only=True)
class Pod:
    """The containers that one node runs in one attempt."""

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
    ports: tuple[int, ...] = ()  # Its containers listen on these.


@dataclass(frozen=True, kw_only=True)
class Job:
    """The pods that take part in one attempt."""

    id: str
    attempt: int  # The first attempt is number 0.
    pods: tuple[PodInfo, ...]  # They are in rank order.
    pod_rank: int  # This is the index of our own pod.
    provisional: bool = False  # The pods have not met yet, so this job is only a guess.

    @property
    def world_size(self) -> int:
        return sum(pod.workers for pod in self.pods)

    @property
    def first_rank(self) -> int:
        """The global rank of our own pod's first worker."""
        return sum(pod.workers for pod in self.pods[: self.pod_rank])


@dataclass(frozen=True)
class RunClaim:
    """The run that a node has taken up under --auto-resume. All nodes must have the same token."""

    token: str
    command: str
    folder: str
