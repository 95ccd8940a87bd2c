"""Let the ranks find out whether all have come to a save, without waiting long for one.

A script may save in a `finally` block while the other ranks are in a collective. A wait on gloo
cannot be cut short without breaking the connection, so a thread does the waiting.
"""

from __future__ import annotations

import threading
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import suppress

from resil.checkpoint._errors import CheckpointError
from resil.checkpoint._peers import Peers


class Meeting:
    """All ranks make one. Nothing else may use `peers` until it has ended."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._all_are_here = Future[bool]()  # A rank that stops waiting cancels it.
        self._thread = threading.Thread(target=self._run, name="resil-meeting", daemon=True)
        self._thread.start()

    def wait_for_all(self, limit_s: float) -> bool:
        """Return whether all ranks were here at one time. All get the same answer."""
        try:
            wait([self._all_are_here], limit_s)
        finally:
            has_left = self._all_are_here.cancel()
        return not has_left and self._all_are_here.result()

    def wait_for_its_end(self) -> None:
        """The last rank ends it by coming, and otherwise the timeout of the `peers` does."""
        self._thread.join()

    def _run(self) -> None:
        outcome, are_here = self._all_are_here, False
        try:
            with suppress(CheckpointError):  # The peers keep the failure, and the save raises it.
                self._peers.agree(lambda: None)
                # Once it is running it cannot be cancelled, so a rank that says yes here will stay.
                are_here = self._peers.agree(outcome.set_running_or_notify_cancel, all)
        finally:
            with suppress(InvalidStateError):  # It was cancelled.
                outcome.set_result(are_here)
