"""Run a delegate in threads, so that a store that does not answer never blocks the launcher."""

import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from queue import Empty, SimpleQueue

from resil.core import ResilError
from resil.launch._rendezvous.messages import Card, Charter, Order
from resil.launch._rendezvous.participant import Delegate, Roster
from resil.launch._rendezvous.store import Board, StoreError
from resil.launch._spec.options import LaunchOptions

_RETRY_S = 0.1
_HOSTS_HEAD_START_S = 3.0
_CHAIR_POLL_S = 0.25  # the chair's own limits are seconds
_GOODBYE_POLL_S = 0.02

Task = Callable[[Delegate], object]


class Session:
    """One thread owns the delegate. Two more wait on the store for it: for orders, and for cards.

    The callbacks run in the first of them.
    """

    def __init__(
        self,
        open_board: Callable[[], Board],
        options: LaunchOptions,
        on_order: Callable[[Order, Roster], None],
        on_change: Callable[[], None],
    ) -> None:
        assert options.rendezvous
        self._open_board = open_board
        self._options = options
        self._interval_s = options.rendezvous.keep_alive_interval_s
        self._pass_on = on_order
        self._on_change = on_change
        self._tasks: SimpleQueue[Task] = SimpleQueue()
        self._closing = threading.Event()
        self._lingers = False
        self.error: ResilError | None = None  # that ended the session
        self.trouble = "it does not answer"  # the latest that did not
        self.lease: tuple[str, float] = ("", 0.0)  # whose, and until when
        self.contact_at: float | None = None
        self.stragglers = 0

    def start(self, card: Card, charter: Charter) -> None:
        assert self._options.rendezvous
        defers = self._options.rendezvous.backend == "c10d" and not card.hosts_store
        self._defers_until = None if defers else 0.0
        self._thread = _start_thread("resil-rounds", partial(self._run, card, charter))

    def say(self, card: Card) -> None:
        self._tasks.put(lambda delegate: delegate.say(card))

    def close(self, *, linger: bool, timeout_s: float) -> None:
        """With `linger`, wait for the others to have read how the job ended."""
        self._lingers = linger
        self._closing.set()
        self._tasks.put(lambda _: None)
        if self.contact_at is not None:
            self._thread.join(timeout_s)
        self._lingers = False

    def _on_order(self, order: Order, roster: Roster) -> None:
        self.contact_at = self.contact_at or time.monotonic()  # the launcher may ask at once
        self._pass_on(order, roster)

    def _run(self, card: Card, charter: Charter) -> None:
        try:
            while not self._closing.is_set():
                try:
                    with closing(self._open_board()) as board:
                        delegate = Delegate(
                            board, self._options, card, time.monotonic, self._on_order
                        )
                        self._enter(delegate, charter)
                        self._serve(delegate, board)
                except StoreError as error:
                    self.trouble = str(error)
                    self._closing.wait(_RETRY_S)
        except Exception as error:
            self._fail(error)

    def _enter(self, delegate: Delegate, charter: Charter) -> None:
        try:
            delegate.enter(charter, self._may_begin(delegate))
        except StoreError:
            if not hasattr(delegate, "order"):
                raise
        self._publish_state(delegate)

    def _may_begin(self, delegate: Delegate) -> bool:
        """c10d's host sets the job's shape, as it cannot be refused. But it may run another job."""
        if self._defers_until is None:
            delegate.ping()
            self._defers_until = time.monotonic() + _HOSTS_HEAD_START_S
        return time.monotonic() >= self._defers_until

    def _serve(self, delegate: Delegate, board: Board) -> None:
        _start_thread("resil-orders", partial(self._read_orders, board, delegate.order.number))
        inbox, tick_at = None, 0.0
        while not self._closing.is_set():
            if delegate.chair and delegate.chair.node != inbox:
                inbox = delegate.chair.node
                _start_thread("resil-cards", partial(self._collect, board, delegate, inbox))
            pause_s = max(tick_at - time.monotonic(), 0)
            with suppress(Empty):
                task = self._tasks.get(timeout=min(pause_s, _CHAIR_POLL_S) if inbox else pause_s)
                self._attempt(task, delegate)
            if time.monotonic() >= tick_at:
                tick_at = time.monotonic() + self._interval_s
                self._attempt(Delegate.tick, delegate)
            if self._tasks.empty():
                self._attempt(Delegate.preside, delegate)
            self._publish_state(delegate)
        with suppress(ResilError):
            delegate.leave()
            while self._lingers and (others := delegate.still_here()):
                self.stragglers = len(others)
                time.sleep(_GOODBYE_POLL_S)
            self.stragglers = 0

    def _attempt(self, task: Task, delegate: Delegate) -> None:
        try:
            task(delegate)
        except StoreError as error:
            self.trouble = str(error)

    def _publish_state(self, delegate: Delegate) -> None:
        self.contact_at = delegate.contact_at
        if delegate.lease_until and (lease := (delegate.node, delegate.lease_until)) != self.lease:
            self.lease = lease
            self._on_change()

    def _read_orders(self, board: Board, number: int) -> None:
        def read(connection: Board) -> bool:
            nonlocal number
            if (text := connection.read(number + 1)) is not None:
                number += 1
                self._tasks.put(lambda delegate: delegate.follow(text))
            return True

        self._keep_waiting(board, read)

    def _collect(self, board: Board, delegate: Delegate, inbox: str) -> None:
        def collect(connection: Board) -> bool:
            if texts := connection.collect(inbox):
                self._tasks.put(lambda delegate: delegate.hear(inbox, texts))
            return delegate.node == inbox

        self._keep_waiting(board, collect)

    def _keep_waiting(self, board: Board, wait: Callable[[Board], bool]) -> None:
        try:
            with closing(board.clone()) as connection:
                while not self._closing.is_set():
                    try:
                        if not wait(connection):
                            return
                    except StoreError:
                        self._closing.wait(_RETRY_S)
        except Exception as error:
            # Behind the orders that were read before: the last of them may explain it.
            self._tasks.put(partial(_raise, error))

    def _fail(self, error: Exception) -> None:
        known = isinstance(error, ResilError)
        self.error = error if isinstance(error, ResilError) else ResilError(f"{error!r}")
        self._on_change()
        if not known and not self._closing.is_set():
            raise error


def _raise(error: Exception, _: Delegate) -> None:
    raise error


def _start_thread(name: str, target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, name=name, daemon=True)
    thread.start()
    return thread
