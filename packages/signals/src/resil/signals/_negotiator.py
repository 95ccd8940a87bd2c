"""Carry out the agreement in the background, so that a rank answers even inside a collective."""

import atexit
import logging
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from queue import SimpleQueue  # noqa: TID251 - it is never read with a timeout
from typing import Any, Literal

from resil.core.distributed import default_store
from resil.core.ipc.link import launcher_link
from resil.core.text import format_duration
from resil.signals._agreement import Agreement, AgreementError, Gate

_log = logging.getLogger("resil.signals")

Cue = Literal["notice", "woken", "leave", "lost"]

_WAKE_TIMEOUT = timedelta(days=20)  # c10d allows 24 days at most, so the wait is renewed.
_LINGER_S = 10.0
_STORE_ANSWER_S = 5.0
_MOST_STORES = 10


class Negotiator:
    """Runs two threads. One waits on the store for other ranks, and one on `cues` for this rank."""

    def __init__(self, gate: Gate, cues: "SimpleQueue[Cue]", timeout_s: float) -> None:
        import torch.distributed as dist

        self._gate = gate
        self._cues = cues
        self._timeout_s = timeout_s
        self._pid = os.getpid()
        self._connected = threading.Event()
        self._settled = threading.Event()
        self._outcome: int | AgreementError = AgreementError("the store did not answer")
        self._cue: Cue | None = None  # This has made the rank report its count,
        self._calls = 0  # and this is that count.
        self._stores_left = _MOST_STORES
        self._leaving = False
        self._timed_out = False
        self._linger = True

        rank, store = dist.get_rank(), default_store()
        # torchrun keeps one store across restarts, and a process may use several handlers.
        scope = f"resil/stop/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        name = f"{scope}/{store.add(f'{scope}/handlers/{rank}', 1)}"
        self._hosts_store = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        args = store, name, rank, dist.get_world_size()
        self._thread = threading.Thread(target=self._run, args=args, name="resil-stop", daemon=True)
        self._thread.start()
        # A thread that is still inside the store when Python exits aborts the process.
        atexit.register(self._finish)
        # An open connection shows at once that the store has died, but c10d keeps retrying a new
        # one until its own long timeout. So training goes on only when the thread has connected.
        self._connected.wait(_STORE_ANSWER_S)

    def stop_call(self) -> int:
        """Wait for the decision, and return the number of the call at which all ranks stop."""
        if not self._settled.wait(self._timeout_s):
            self._timed_out = True
            self._settled.wait(_STORE_ANSWER_S)
        if isinstance(self._outcome, AgreementError):
            raise AgreementError(
                f"the ranks could not agree on where to stop: {self._outcome} "
                f"(the limit is {format_duration(self._timeout_s)})"
            )
        return self._outcome

    def leave(self, *, linger: bool) -> None:
        self._leaving, self._linger = True, linger
        self._cues.put("leave")
        if linger and not self._settled.wait(self._timeout_s):
            waited = format_duration(self._timeout_s)
            _log.warning("waited %s to tell the store that this rank has left its handler", waited)

    def _finish(self) -> None:
        if os.getpid() == self._pid:
            if not self._leaving:
                self.leave(linger=False)
            self._thread.join(_LINGER_S + _STORE_ANSWER_S)

    def _run(self, store: Any, name: str, rank: int, world_size: int) -> None:
        """Agree on a stop. Holding `store` keeps it up even after rank 0 destroys its group."""
        try:
            while not self._agree(store, name, rank, world_size):
                _log.info("the store was lost, and another is being used")
        finally:
            self._connected.set()
            self._settled.set()

    def _agree(self, store: Any, name: str, rank: int, world_size: int) -> bool:
        """Return False if it must be done again, on the empty store that replaces a lost one."""
        listener = None
        try:
            # Each thread has its own connection, as the group's is blocked while the loop uses it.
            connection = store.clone()
            agreement = Agreement(connection, name, rank, world_size)
            args = store.clone(), agreement.wake_key
            listener = threading.Thread(target=self._listen, args=args, name="resil-wake")
            listener.daemon = True
            listener.start()
            self._connected.set()
            while not self._cue:
                if (cue := self._cues.get()) != "lost":
                    self._cue, self._calls = cue, self._gate.close()
                elif self._is_replaced(store):
                    return False
            if self._cue != "leave":
                agreement.wake_all()
            agreement.report(self._calls)
            connection.set(agreement.wake_key, "1")  # This ends the listener, whatever the cue was.
            listener.join(_STORE_ANSWER_S)
            self._await_decision(agreement)
            agreement.sign_off()
            self._settled.set()
            if self._hosts_store:
                self._keep_store_up(agreement)
        except RuntimeError as error:
            if not self._settled.is_set():
                if self._is_replaced(store):
                    return False
                reason = str(error).partition("\n")[0]
                self._outcome = AgreementError(f"the store is gone ({reason})")
            self._settled.set()
        finally:
            if listener:
                listener.join(_STORE_ANSWER_S)
        return True

    def _is_replaced(self, store: Any) -> bool:
        """`resil launch` keeps the port, and starts another store for whoever connects to it."""
        self._stores_left -= 1
        while hasattr(store, "underlying_store"):
            store = store.underlying_store
        if self._stores_left > 0 and not self._leaving and launcher_link():
            with suppress(OSError, AttributeError):
                socket.create_connection((store.host, store.port), _STORE_ANSWER_S).close()
                return True
        return False

    def _listen(self, store: Any, wake_key: str) -> None:
        import torch.distributed as dist

        # A lost store is no reason to stop. It becomes an error only if we have to agree.
        cue: Cue = "lost"
        with suppress(RuntimeError):
            while True:
                began = time.monotonic()
                try:
                    store.wait([wake_key], _WAKE_TIMEOUT)
                    break
                except dist.DistStoreError:
                    if time.monotonic() - began < _WAKE_TIMEOUT.total_seconds() / 2:
                        raise
            cue = "woken"
        self._cues.put(cue)

    def _await_decision(self, agreement: Agreement) -> None:
        """Poll for the decision until it is known, or until this rank leaves its handler."""
        for _ in _polls():
            if self._leaving:
                return
            if self._timed_out:
                agreement.abandon()
            try:
                if (call := agreement.decision()) is not None:
                    self._outcome = call
                    return
            except AgreementError as error:
                self._outcome = error
                return

    def _keep_store_up(self, agreement: Agreement) -> None:
        """With no launcher, the store dies with rank 0, and a slower rank may still need it."""
        deadline = time.monotonic() + _LINGER_S
        for _ in _polls():
            if agreement.all_signed_off() or not self._linger:
                return
            if time.monotonic() > deadline:
                _log.info("waited %g s for the other ranks to leave their handlers", _LINGER_S)
                return


def _polls() -> Iterator[None]:
    """Pace a polling loop. c10d's own waits cannot be interrupted, and warn when they run out."""
    pause_s = 0.0005
    while True:
        yield
        time.sleep(pause_s)
        pause_s = min(pause_s * 1.5, 0.02)
