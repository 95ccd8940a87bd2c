"""Decide at which tops of an outer loop the script's state is recorded.

A snapshot needs that record for the pass that it is in. Where the passes are short and the state is
large, most go without, and a snapshot waits for the next pass.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager

_SHARE = 0.002  # Records may take this share of the time,
_ALLOWANCE_S = 0.1  # and so much more.
_LONGEST_WAIT_S = 10.0  # A notice is not kept waiting for a longer pass,
_LARGEST_SHARE = 0.02  # unless its record would take more than this share of it.


class TopBudget:
    def __init__(self) -> None:
        self._began_at = self._top_at = time.monotonic()
        self._spent_s = self._spent_at_top_s = self._cost_s = 0.0
        self._is_long = False

    @property
    def is_spent(self) -> bool:
        """Whether the next passes will go without a record."""
        allowed_s = _ALLOWANCE_S + _SHARE * (time.monotonic() - self._began_at)
        return self._spent_s > allowed_s and not self._is_long

    def allows_a_record(self) -> bool:
        """Call this at each top."""
        now = time.monotonic()
        pass_s, self._top_at = now - self._top_at, now
        self._cost_s = (self._spent_s - self._spent_at_top_s) or self._cost_s
        self._spent_at_top_s = self._spent_s
        self._is_long = pass_s > max(_LONGEST_WAIT_S, self._cost_s / _LARGEST_SHARE)
        return not self.is_spent

    @contextmanager
    def charged(self) -> Iterator[None]:
        began = time.thread_time()  # A busy machine makes it no dearer.
        yield
        self._spent_s += time.thread_time() - began
