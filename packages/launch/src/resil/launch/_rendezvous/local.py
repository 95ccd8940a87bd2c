"""The coordinator of a job that has one node, or whose pods meet through the user's Master."""

import logging
from contextlib import ExitStack

from resil.core.stragglers import Pace, find_straggler
from resil.launch._output.run_folder import RunFolder
from resil.launch._policy.outcome import JobOver, NodeState, Outcome, Stop, conclude, stopped
from resil.launch._policy.recovery import FailureHistory
from resil.launch._policy.verdict import StopRequest, judge
from resil.launch._process.loop import Loop
from resil.launch._process.worker_store import Listener
from resil.launch._rendezvous.master import InMemoryMaster, Master
from resil.launch._rendezvous.node import LocalNode, StopRequests
from resil.launch._spec.options import LaunchOptions
from resil.launch._spec.status import ContainerStatus

_log = logging.getLogger("resil.launch")


class LocalCoordinator:
    """It has nobody to ask, so it makes each of the leader's decisions at once."""

    speaks_for_job = True

    def __init__(self, options: LaunchOptions, master: Master | None) -> None:
        self.master = master or InMemoryMaster()
        self.host, self.address, self.ending = "", options.master_addr, False
        self.meeting: str | None = None
        self.stop: Stop | None = None
        self._options = options
        self._history = FailureHistory()
        self._in_attempt = False
        self._named: set[str] = set()

    def listen(self) -> Listener:
        return Listener(self.address, self._options.master_port)

    def connect(
        self, folder: RunFolder, loop: Loop, notices: StopRequests, undo: ExitStack
    ) -> None:
        self._loop, self._notices = loop, notices

    def attach(self, node: LocalNode, undo: ExitStack) -> None:
        self._node = node

    def withdraw(self, outcome: Outcome) -> None:
        pass

    def prepare_attempt(self) -> None:
        if outcome := self._stopped() or self._node.check_health() or self._stopped():
            raise JobOver(outcome)
        self._in_attempt = True

    def has_ended(self) -> bool:
        return False

    def report(self, state: NodeState) -> None:
        if self._in_attempt:
            self.stop = Stop(reason=state, failed=state in ("failed", "victim"))

    def report_notice(self, request: StopRequest) -> None:
        pass

    def report_paces(self, paces: dict[str, Pace]) -> None:
        if (straggler := find_straggler(paces)) and straggler.name not in self._named:
            self._named.add(straggler.name)
            _log.warning("%s", straggler.describe())

    def raise_alarm(self) -> None:
        self._node.hangs.diagnose_alone()

    def conclude(self, statuses: list[ContainerStatus]) -> Outcome:
        outcome = conclude(judge(statuses, self._notices.request), self._history, self._options)
        self._history, self._in_attempt, self.stop = outcome.history, False, None
        return outcome

    def _stopped(self) -> Outcome | None:
        self._loop.run_once()  # A notice may be waiting to be read.
        request = self._notices.request
        return stopped(request.exit_status) if request else None
