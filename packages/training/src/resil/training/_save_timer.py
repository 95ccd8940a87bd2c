"""Save on a timer, at the same step on every rank."""

import time
from collections.abc import Callable
from typing import Any

from resil.core.storage.stores import Location, Url

_FIRST_UPLOAD_S = 60.0  # This shows early whether a save fits into a notice.
_RETRY_S = 30.0


class SaveTimer:
    """Says when a save is due by rank 0's clock. That takes a collective, so most steps skip it."""

    def __init__(
        self, interval_s: float, broadcast: Callable[[Any], Any], folder: Location
    ) -> None:
        self._interval_s = interval_s
        self._broadcast = broadcast
        self.restart()
        if isinstance(folder, Url):
            self._wait_s = min(interval_s, _FIRST_UPLOAD_S)

    def restart(self) -> None:
        self._began, self._calls, self._next_look = time.monotonic(), 0, 1
        self._wait_s = self._interval_s

    def retry_soon(self) -> None:
        """Call this after `restart`, if the save has failed."""
        self._wait_s = min(self._interval_s, _RETRY_S)

    def is_due(self) -> bool:
        self._calls += 1
        if self._calls < self._next_look:
            return False
        share: float = self._broadcast((time.monotonic() - self._began) / self._wait_s)
        # Steps can turn slower, so the number of calls at most doubles before the next look.
        self._next_look = int(self._calls / max(share, 0.5))
        return share >= 1
