"""The timers that are set, by process and by deadline."""

import heapq
import itertools
from contextlib import closing
from typing import NamedTuple

from resil.timers._pin import ProcessHandle
from resil.timers._request import FileTimerRequest

MOST_TIMERS = 100_000
MOST_PROCESSES = 512  # Each process takes a descriptor, and a usual limit on those is 1,024.


class Timer(NamedTuple):
    deadline: float
    order: int
    request: FileTimerRequest


class TimerTable:
    def __init__(self) -> None:
        self._timers: dict[int, dict[str, Timer]] = {}
        self.processes: dict[int, ProcessHandle] = {}
        self._heap: list[Timer] = []  # A released timer stays in here until it comes to the top.
        self._order = itertools.count()
        self._count = 0

    def set(self, request: FileTimerRequest, deadline: float) -> bool:
        """Set or move a timer. Returns False if the table is full."""
        pid = request.worker_pid
        if pid in self.processes and not self.processes[pid].is_alive:
            with closing(ProcessHandle(pid)) as successor:
                if successor.is_alive:  # The request comes from a new process with an old pid.
                    self.clear(pid)
        if not self._has_room_for(request):
            return False
        if pid not in self.processes:
            self.processes[pid], self._timers[pid] = ProcessHandle(pid), {}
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
        if pid not in self.processes:
            return []
        self.processes.pop(pid).close()
        timers = list(self._timers.pop(pid).values())
        self._count -= len(timers)
        return timers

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
                return self._count < MOST_TIMERS and len(self.processes) < MOST_PROCESSES
            return self._count < MOST_TIMERS or request.scope_id in timers

        if not fits():
            for pid in [pid for pid, process in self.processes.items() if not process.is_alive]:
                self.clear(pid)
        return fits()
