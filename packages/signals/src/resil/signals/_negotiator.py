"""Carry out the agreement in the background, so that a rank answers even inside a collective."""

import atexit
import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from queue import SimpleQueue
from typing import Any, Literal

from resil.core.text import format_duration
from resil.signals._agreement import AgreementError, Ballot, Gate

_log = logging.getLogger("resil.signals")

Cue = Literal["notice", "woken", "leave"]

_BELL_TIMEOUT = timedelta(days=20)  # then the wait is renewed; c10d's limit is 24 days
_LINGER_S = 10.0
_STORE_ANSWER_S = 5.0


class Negotiator:
    """Two sleeping threads: one on the store, for other ranks, and one on `cues`, for ours."""

    def __init__(self, gate: Gate, cues: "SimpleQueue[Cue]", timeout_s: float) -> None:
        import torch.distributed as dist

        self._gate = gate
        self._cues = cues
        self._timeout_s = timeout_s
        self._pid = os.getpid()
        self._settled = threading.Event()
        self._outcome: int | AgreementError = AgreementError("the store did not answer")
        self._leaving = False
        self._impatient = False
        self._linger = True

        world: Any = dist.group.WORLD
        rank, store = dist.get_rank(), world.get_group_store()
        # torchrun keeps one store across restarts, and a process may use several handlers.
        scope = f"resil/stop/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        name = f"{scope}/{store.add(f'{scope}/handlers/{rank}', 1)}"
        self._hosts_store = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        self._thread = threading.Thread(
            target=self._run,
            args=(store, name, rank, dist.get_world_size()),
            name="resil-stop",
            daemon=True,
        )
        self._thread.start()
        # A thread that is still inside the store when Python exits aborts the process.
        atexit.register(self._finish)

    def stop_call(self) -> int:
        """Wait for the decision."""
        if not self._settled.wait(self._timeout_s):
            self._impatient = True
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
            _log.warning(
                "waited %s to tell the store that we left", format_duration(self._timeout_s)
            )

    def _finish(self) -> None:
        if os.getpid() == self._pid:
            if not self._leaving:
                self.leave(linger=False)
            self._thread.join(_LINGER_S + _STORE_ANSWER_S)

    def _run(self, store: Any, name: str, rank: int, world_size: int) -> None:
        """Holding `store` keeps its server up, in a rank 0 that has destroyed its group."""
        listener = None
        try:
            # A connection each: the group's own is blocked while the loop waits on it.
            talk = store.clone()
            ballot = Ballot(talk, name, rank, world_size)
            listener = threading.Thread(
                target=self._listen,
                args=(store.clone(), ballot.bell),
                name="resil-bell",
                daemon=True,
            )
            listener.start()
            cue = self._cues.get()
            calls = self._gate.pledge()
            if cue == "notice":
                ballot.wake_all()
            ballot.pledge(calls)
            talk.set(ballot.bell, "1")  # ends the listener, whatever the cue was
            listener.join(_STORE_ANSWER_S)
            self._await_decision(ballot)
            ballot.sign_off()
            self._settled.set()
            if self._hosts_store:
                self._keep_store_up(ballot)
        except RuntimeError as error:
            if not self._settled.is_set():
                reason = str(error).partition("\n")[0]
                self._outcome = AgreementError(f"the store is gone ({reason})")
            if listener:
                listener.join(_STORE_ANSWER_S)
        finally:
            self._settled.set()

    def _listen(self, store: Any, bell: str) -> None:
        import torch.distributed as dist

        # A lost store is no reason to stop. It becomes an error only if we have to agree.
        with suppress(RuntimeError):
            while True:
                began = time.monotonic()
                try:
                    store.wait([bell], _BELL_TIMEOUT)
                    break
                except dist.DistStoreError:
                    if time.monotonic() - began < _BELL_TIMEOUT.total_seconds() / 2:
                        raise
            self._cues.put("woken")

    def _await_decision(self, ballot: Ballot) -> None:
        """Until the loop leaves, or has waited for its timeout in `stop_call`."""
        for _ in _polls():
            if self._leaving:
                return
            if self._impatient:
                ballot.abandon()
            try:
                if (call := ballot.decision()) is not None:
                    self._outcome = call
                    return
            except AgreementError as error:
                self._outcome = error
                return

    def _keep_store_up(self, ballot: Ballot) -> None:
        """With no launcher, the store dies with rank 0, and a slower rank may still need it."""
        deadline = time.monotonic() + _LINGER_S
        for _ in _polls():
            if ballot.all_signed_off() or not self._linger:
                return
            if time.monotonic() > deadline:
                _log.info("waited %g s for the other ranks to leave their handlers", _LINGER_S)
                return


def _polls() -> Iterator[None]:
    """c10d's blocking waits cannot be interrupted, and log a warning each time they run out."""
    pause_s = 0.0005
    while True:
        yield
        time.sleep(pause_s)
        pause_s = min(pause_s * 1.5, 0.02)
