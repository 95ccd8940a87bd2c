"""The public interface through which the pods of a job meet. Every coordinator offers one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from resil.launch._spec.job import Job, PodInfo
from resil.launch._spec.status import ContainerStatus


class Master(ABC):
    """The place where pods meet. Pass one to a `Controller` to connect nodes in your own way."""

    @abstractmethod
    def join(self, job_id: str, pod: PodInfo) -> Job:
        """Enter the next attempt, and return the job once its pods are known."""

    @abstractmethod
    def share(self, job: Job, ours: Sequence[ContainerStatus]) -> list[ContainerStatus]:
        """Say how our containers ended, and return that for the containers of every pod."""


class InMemoryMaster(Master):
    """The default master, for a job that has one pod."""

    def __init__(self) -> None:
        self._attempts = 0

    def join(self, job_id: str, pod: PodInfo) -> Job:
        self._attempts += 1
        return Job(id=job_id, attempt=self._attempts - 1, pods=(pod,), pod_rank=0)

    def share(self, job: Job, ours: Sequence[ContainerStatus]) -> list[ContainerStatus]:
        return list(ours)
