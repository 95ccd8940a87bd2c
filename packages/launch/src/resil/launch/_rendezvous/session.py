"""Run a participant in threads, so that a store that does not answer never blocks the launcher."""

import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from queue import Empty, Queue

from resil.core import ResilError
from resil.launch._rendezvous.messages import Decision, JobSpec, NodeReport
from resil.launch._rendezvous.participant import Participant, Roster
from resil.launch._rendezvous.store import Store, StoreError
from resil.launch._spec.options import LaunchOptions

_RETRY_S = 0.1
_HOSTS_HEAD_START_S = 3.0
_LEADER_POLL_S = 0.25  # This is enough, as the leader's own limits are seconds.
_GOODBYE_POLL_S = 0.02

Task = Callable[[Participant], object]


class StoreSession:
    """One thread owns the participant and runs the callbacks. Two more wait on the store for it,
    one for decisions and one for node reports."""

    def __init__(
        self,
        open_store: Callable[[], Store],
        options: LaunchOptions,
        on_decision: Callable[[Decision, Roster], None],
        on_change: Callable[[], None],
    ) -> None:
        assert options.rendezvous
        self._open_store = open_store
        self._options = options
        self._interval_s = options.rendezvous.keep_alive_interval_s
        self._pass_on = on_decision
        self._on_change = on_change
        self._tasks: Queue[Task] = Queue()
        self._closing = threading.Event()
        self._lingers = False
        self.error: ResilError | None = None  # This error has ended the session.
        self.trouble = "it does not answer"  # This is the latest passing error.
        self.lease: tuple[str, float] = ("", 0.0)  # It holds a node name and an end time.
        self.contact_at: float | None = None
        self.stragglers = 0

    def start(self, report: NodeReport, spec: JobSpec) -> None:
        assert self._options.rendezvous
        defers = self._options.rendezvous.backend == "c10d" and not report.hosts_store
        self._defers_until = None if defers else 0.0
        self._thread = _start_thread("resil-session", partial(self._run, report, spec))

    def send(self, report: NodeReport) -> None:
        self._tasks.put(lambda participant: participant.send(report))

    def close(self, *, linger: bool, timeout_s: float) -> None:
        """With `linger`, wait for the others to have read how the job ended."""
        self._lingers = linger
        self._closing.set()
        self._tasks.put(lambda _: None)
        if self.contact_at is not None:
            self._thread.join(timeout_s)
        self._lingers = False

    def _on_decision(self, decision: Decision, roster: Roster) -> None:
        self.contact_at = self.contact_at or time.monotonic()  # It may be read at once.
        self._pass_on(decision, roster)

    def _run(self, report: NodeReport, spec: JobSpec) -> None:
        try:
            while not self._closing.is_set():
                try:
                    with closing(self._open_store()) as store:
                        participant = Participant(
                            store, self._options, report, time.monotonic, self._on_decision
                        )
                        self._enter(participant, spec)
                        self._serve(participant, store)
                except StoreError as error:
                    self.trouble = str(error)
                    self._closing.wait(_RETRY_S)
        except Exception as error:
            self._fail(error)

    def _enter(self, participant: Participant, spec: JobSpec) -> None:
        try:
            participant.enter(spec, self._may_begin(participant))
        except StoreError:
            if not hasattr(participant, "decision"):
                raise
        self._publish_state(participant)

    def _may_begin(self, participant: Participant) -> bool:
        """Let c10d's host begin the job, since it cannot be refused. Wait only briefly for it."""
        if self._defers_until is None:
            participant.ping()
            self._defers_until = time.monotonic() + _HOSTS_HEAD_START_S
        return time.monotonic() >= self._defers_until

    def _serve(self, participant: Participant, store: Store) -> None:
        _start_thread(
            "resil-decisions", partial(self._read_decisions, store, participant.decision.number)
        )
        inbox, tick_at = None, 0.0
        while not self._closing.is_set():
            if participant.leader and participant.leader.node != inbox:
                inbox = participant.leader.node
                _start_thread("resil-reports", partial(self._collect, store, participant, inbox))
            pause_s = max(tick_at - time.monotonic(), 0)
            with suppress(Empty):
                task = self._tasks.get(timeout=min(pause_s, _LEADER_POLL_S) if inbox else pause_s)
                self._attempt(task, participant)
            if time.monotonic() >= tick_at:
                tick_at = time.monotonic() + self._interval_s
                self._attempt(Participant.tick, participant)
            if self._tasks.empty():
                self._attempt(Participant.lead, participant)
            self._publish_state(participant)
        with suppress(ResilError):
            participant.leave()
            while self._lingers and (others := participant.still_here()):
                self.stragglers = len(others)
                time.sleep(_GOODBYE_POLL_S)
            self.stragglers = 0

    def _attempt(self, task: Task, participant: Participant) -> None:
        try:
            task(participant)
        except StoreError as error:
            self.trouble = str(error)

    def _publish_state(self, participant: Participant) -> None:
        self.contact_at = participant.contact_at
        if (
            participant.lease_until
            and (lease := (participant.node, participant.lease_until)) != self.lease
        ):
            self.lease = lease
            self._on_change()

    def _read_decisions(self, store: Store, number: int) -> None:
        def read(connection: Store) -> bool:
            nonlocal number
            if (text := connection.read(number + 1)) is not None:
                number += 1
                self._tasks.put(lambda participant: participant.follow(text))
            return True

        self._keep_waiting(store, read)

    def _collect(self, store: Store, participant: Participant, inbox: str) -> None:
        def collect(connection: Store) -> bool:
            if texts := connection.collect(inbox):
                self._tasks.put(lambda participant: participant.on_inbox(inbox, texts))
            return participant.node == inbox

        self._keep_waiting(store, collect)

    def _keep_waiting(self, store: Store, wait: Callable[[Store], bool]) -> None:
        try:
            with closing(store.clone()) as connection:
                while not self._closing.is_set():
                    try:
                        if not wait(connection):
                            return
                    except StoreError:
                        self._closing.wait(_RETRY_S)
        except Exception as error:
            # The error queues behind the decisions already read, as the last may explain it.
            self._tasks.put(partial(_raise, error))

    def _fail(self, error: Exception) -> None:
        known = isinstance(error, ResilError)
        self.error = error if isinstance(error, ResilError) else ResilError(f"{error!r}")
        self._on_change()
        if not known and not self._closing.is_set():
            raise error


def _raise(error: Exception, _: Participant) -> None:
    raise error


def _start_thread(name: str, target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, name=name, daemon=True)
    thread.start()
    return thread
