"""Deliver items one by one in a thread, so that a slow receiver holds nothing up."""

import logging
import queue
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

_log = logging.getLogger("resil.launch")

Item = TypeVar("Item")

_MOST_WAITING = 1000
_CLOSE_S = 10.0


class Outbox(Generic[Item]):
    def __init__(self, flag: str, deliver: Callable[[Item], str | None]) -> None:
        """`deliver` returns what went wrong, if anything did. Each such text is said once."""
        self._flag, self._deliver = flag, deliver
        self._items = queue.Queue[Item | None]()
        self._logged: set[str] = set()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="resil-outbox", daemon=True)
        self._thread.start()

    def put(self, item: Item) -> None:
        if self._items.qsize() < _MOST_WAITING:
            self._items.put(item)
        else:
            self._complain(f"{_MOST_WAITING} are waiting, so further ones are dropped")

    def close(self) -> None:
        self._items.put(None)
        self._thread.join(_CLOSE_S)
        if self._thread.is_alive():
            self._complain(f"waited {_CLOSE_S:g} s for the last ones to be taken")
        self._is_closed = True

    def _run(self) -> None:
        while (item := self._items.get()) is not None and not self._is_closed:
            if trouble := self._deliver(item):
                self._complain(trouble)

    def _complain(self, trouble: str) -> None:
        if trouble not in self._logged and not self._is_closed:
            self._logged.add(trouble)
            _log.warning("%s: %s", self._flag, trouble)
