"""The job's other nodes, as this one sees them. The class here is for a job that has none."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from resil.launch._output.run_folder import RunFolder
from resil.launch._policy.outcome import JobOver, Outcome, conclude, given_up
from resil.launch._policy.recovery import Tally
from resil.launch._policy.verdict import StopRequest
from resil.launch._process.worker_store import Listener
from resil.launch._spec.options import LaunchOptions
from resil.launch._spec.status import ContainerStatus

if TYPE_CHECKING:
    from resil.launch._agent.agent import Node

# How this node's containers stand. A victim has failed only because another rank did.
Progress = Literal["running", "victim", "failed", "done", "stopped"]


@dataclass(frozen=True, kw_only=True)
class Stop:
    """An order to end the attempt on every node."""

    reason: str
    failed: bool = False  # so no rank can count on the others
    request: StopRequest | None = None
    regrouping: bool = False


class Company:
    exists = False
    meeting: str | None = None  # the same in the events of all nodes that have met
    stop: Stop | None = None
    ending = False  # another node's containers have ended

    def __init__(self, options: LaunchOptions) -> None:
        self._options = options
        self._tally = Tally()

    def listen(self) -> Listener:
        """For the workers' store."""
        return Listener(self._options.master_addr, self._options.master_port)

    def address(self) -> str:
        """At which the job's other processes reach this node."""
        return self._options.master_addr

    def connect(self, folder: RunFolder, notices: Sequence[int]) -> None:
        """Find the job, and give `folder` its names. Raises JobOver if `notices` gets one."""

    def attach(self, node: "Node", warm_up: Callable[[], None]) -> None:
        self._node = node

    def detach(self) -> None:
        """The node is about to close."""

    def check_health_with(self, check: Callable[[], str | None]) -> None:
        """Call before each attempt. `check` returns what is wrong."""
        if trouble := check():
            raise JobOver(given_up(trouble))

    @property
    def has_ended(self) -> bool:
        """Whether the job is over, while this node is between attempts."""
        return False

    def tell(self, progress: Progress) -> None:
        pass

    def sound_alarm(self) -> None:
        """Have every node look for a hang."""

    def conclude(self, statuses: Sequence[ContainerStatus]) -> Outcome:
        """Call after the master's `share`, with its result."""
        outcome = conclude(statuses, self._node.signals.request, self._tally, self._options)
        self._tally = outcome.tally
        return outcome

    def withdraw(self, outcome: Outcome) -> None:
        """This node will not take part after all."""

    def close(self) -> None:
        pass
