"""The timers that are set, by process and by deadline."""

import heapq
import itertools
from contextlib import closing
from typing import NamedTuple

from resil.timers._pin import Pin
from resil.timers._request import FileTimerRequest

MOST_TIMERS = 100_000
MOST_PROCESSES = 512  # each takes a descriptor, of which 1,024 is a usual limit


class Timer(NamedTuple):
    deadline: float
    order: int
    request: FileTimerRequest


class TimerTable:
    def __init__(self) -> None:
        self._timers: dict[int, dict[str, Timer]] = {}
        self._pins: dict[int, Pin] = {}
        self._heap: list[Timer] = []  # also holds released timers, until they come to the top
        self._order = itertools.count()
        self._count = 0

    def set(self, request: FileTimerRequest, deadline: float) -> bool:
        """False if the table is full."""
        pid = request.worker_pid
        if pid in self._pins and not self._pins[pid].is_alive and _exists(pid):
            self.clear(pid)  # this is a new process with an old pid
        if not self._has_room_for(request):
            return False
        if pid not in self._pins:
            self._pins[pid], self._timers[pid] = Pin(pid), {}
        self._count += request.scope_id not in self._timers[pid]
        timer = self._timers[pid][request.scope_id] = Timer(deadline, next(self._order), request)
        heapq.heappush(self._heap, timer)
        if len(self._heap) > 2 * self._count + 1000:
            self._heap = [timer for timers in self._timers.values() for timer in timers.values()]
            heapq.heapify(self._heap)
        return True

    def release(self, pid: int, scope_id: str) -> Timer | None:
        timer = self._timers.get(pid, {}).pop(scope_id, None)
        self._count -= timer is not None
        if timer and not self._timers[pid]:
            self.clear(pid)
        return timer

    def clear(self, pid: int) -> list[Timer]:
        if pid not in self._pins:
            return []
        self._pins.pop(pid).close()
        timers = list(self._timers.pop(pid).values())
        self._count -= len(timers)
        return timers

    @property
    def pids(self) -> list[int]:
        return list(self._pins)

    def pin(self, pid: int) -> Pin:
        return self._pins[pid]

    def earliest(self) -> Timer | None:
        while self._heap:
            timer = self._heap[0]
            if self._timers.get(timer.request.worker_pid, {}).get(timer.request.scope_id) is timer:
                return timer
            heapq.heappop(self._heap)
        return None

    def expired(self, pid: int, now: float) -> list[Timer]:
        return sorted(timer for timer in self._timers[pid].values() if timer.deadline <= now)

    def _has_room_for(self, request: FileTimerRequest) -> bool:
        def fits() -> bool:
            timers = self._timers.get(request.worker_pid)
            if timers is None:
                return self._count < MOST_TIMERS and len(self._pins) < MOST_PROCESSES
            return self._count < MOST_TIMERS or request.scope_id in timers

        if not fits():
            for pid in [pid for pid, pin in self._pins.items() if not pin.is_alive]:
                self.clear(pid)
        return fits()


def _exists(pid: int) -> bool:
    with closing(Pin(pid)) as pin:
        return pin.is_alive
