"""How a node agrees with the rest of its job. The agent does not know whether there is a rest."""

import logging
from contextlib import ExitStack
from typing import Protocol

from resil.core.stragglers import Pace
from resil.launch._output.run_folder import RunFolder
from resil.launch._policy.outcome import NodeState, Outcome, Stop
from resil.launch._policy.verdict import StopRequest
from resil.launch._process.loop import Loop
from resil.launch._process.worker_store import Listener
from resil.launch._rendezvous.local import LocalCoordinator
from resil.launch._rendezvous.master import Master
from resil.launch._rendezvous.node import LocalNode, StopRequests
from resil.launch._spec.options import LaunchOptions
from resil.launch._spec.status import ContainerStatus

_log = logging.getLogger("resil.launch")


class Coordinator(Protocol):
    """The methods are in the order of their use. Those that wait can raise JobOver."""

    master: Master  # Its `join` begins each attempt, and its `share` ends it.
    host: str  # This tells the node's files and failures from others'. It may be empty.
    address: str  # The job's other processes reach this node here.
    meeting: str | None  # All launchers of one job put the same value in their events.
    stop: Stop | None  # It is set once the running attempt has to end.
    ending: bool  # Another node's containers have ended.

    @property
    def speaks_for_job(self) -> bool:
        """It is true on one node of the job, for what must be done only once."""

    def listen(self) -> Listener:
        """Open the port of the worker store."""

    def connect(
        self, folder: RunFolder, loop: Loop, notices: StopRequests, undo: ExitStack
    ) -> None:
        """Find the job, and give `folder` the job's names."""

    def attach(self, node: LocalNode, undo: ExitStack) -> None:
        """The node can run containers from now on, until `undo` closes."""

    def withdraw(self, outcome: Outcome) -> None:
        """Leave the job, because this node has failed or was stopped before it could begin."""

    def prepare_attempt(self) -> None:
        """Call this before `join`. The health check has passed once both have returned."""

    def has_ended(self) -> bool:
        """Whether the job has ended while this node was between attempts."""

    def report(self, state: NodeState) -> None:
        """Say how this node's containers stand. That may set `stop`."""

    def report_notice(self, request: StopRequest) -> None: ...

    def report_paces(self, paces: dict[str, Pace]) -> None:
        """Have them compared with those of all other ranks. A slow rank is named once."""

    def raise_alarm(self) -> None:
        """Have every node look for a hang."""

    def conclude(self, statuses: list[ContainerStatus]) -> Outcome:
        """Say what the attempt means for the job. `statuses` is the result of `share`."""


def coordinator_for(options: LaunchOptions, master: Master | None) -> Coordinator:
    if options.rendezvous and master:
        fix = f"leave master= out to meet the other nodes at {options.rendezvous.endpoint}"
        _log.warning("master= is given, so resil does not use the rendezvous options; %s", fix)
    elif options.rendezvous:
        # A job on one node starts sooner without this import.
        from resil.launch._rendezvous.distributed import DistributedCoordinator

        return DistributedCoordinator(options)
    return LocalCoordinator(options, master)
