"""Watch what the workers use of the machine, for the events and as evidence after a failure."""

import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import UNSET, UnsetType

from resil.core.records import events
from resil.core.stragglers import Pace
from resil.core.system import proc
from resil.core.system.memory import Memory, oom_kill_count, tightest_memory
from resil.core.text import format_duration, format_size
from resil.launch._monitoring.gpus import GpuError, GpuWatch
from resil.launch._process.loop import Loop
from resil.launch._process.slot import Slot

_SAMPLE_S = 1.0
# Events thin out as a launcher ages, so that a month of them is a few megabytes.
_SHORTEST_GAP_S, _LONGEST_GAP_S, _GAP_SHARE_OF_AGE = 10.0, 600.0, 1 / 200
_NEARLY_FULL = 0.9
_NOTABLE_GROWTH = 1.5


def event_gap_s(age_s: float) -> float:
    return min(max(age_s * _GAP_SHARE_OF_AGE, _SHORTEST_GAP_S), _LONGEST_GAP_S)


@dataclass
class _Use:
    """What one worker uses, together with its loader workers."""

    first_bytes: int
    first_at: float
    has_stepped: bool = False
    bytes: int = 0
    at: float = 0.0
    cpu_s: float = 0.0
    recorded_cpu_s: float = 0.0


class Watcher:
    """Samples the workers' use of CPUs, memory and GPUs. A controller has one as `watcher`.

    Attributes:
        interval: The seconds between two samples.
        gpu_util: The latest sample of each GPU, with the fields that a `usage` event has.
    """

    def __init__(self) -> None:
        self.interval = _SAMPLE_S
        self._gpus = GpuWatch()
        self._is_stopped = False

    @property
    def gpu_util(self) -> list[dict[str, Any]]:
        return [gpu._asdict() for gpu in self._gpus.latest]

    def stop(self) -> None:
        """Take no more samples until the next attempt."""
        self._is_stopped = True


class UsageMonitor(Watcher):
    """This does the sampling. `Watcher` is the part of it that a user's controller may rely on."""

    def __init__(
        self,
        loop: Loop,
        write_event: Callable[[events.Event], None],
        report_paces: Callable[[dict[str, Pace]], None],
    ) -> None:
        super().__init__()
        self._loop = loop
        self._write = write_event
        self._report_paces = report_paces
        self._slots: Sequence[Slot] = ()
        self._born_at = time.monotonic()
        loop.after(_SAMPLE_S, self._tick)

    def close(self) -> None:
        self._gpus.close()

    def begin(self, slots: Sequence[Slot]) -> None:
        self._slots, self._is_stopped = slots, False
        self._uses: dict[str, _Use] = {}
        self._memory: Memory | None = None
        self._oom_kills = oom_kill_count()
        self._steps, self._recorded_at = 0, time.monotonic()
        self._snapshots = 0
        self._has_recorded = False
        self._gpu_errors: list[GpuError] = []

    def end(self) -> None:
        """Add what was seen to the statuses of the attempt that has ended."""
        if not self._slots:
            return
        self._record_steps(is_last=True)
        self._record_snapshots()  # The counters outlive a worker, even one that was killed.
        if any(slot.status.went_wrong_at is not None for slot in self._slots):
            self._gpus.catch_up()
        self._record_gpu_errors()
        before, now = self._oom_kills, oom_kill_count()
        for status in (slot.status for slot in self._slots):
            status.oom_kills = None if before is None or now is None else now - before
            # The node may have other jobs, whose GPUs are no concern of ours.
            errors = [
                error for error in self._gpu_errors if status.gpu and error.uuid == status.gpu
            ]
            status.gpu_fault = next((error.text for error in errors if error.is_fatal), None)
            if status.went_wrong_at is None:
                continue
            out_of_memory = bool(status.raised and "memory" in str(status.raised).lower())
            if out_of_memory or (status.returncode == -signal.SIGKILL and not status.signals_sent):
                status.evidence += self._memory_story(status.name, bool(status.oom_kills))
            status.evidence += [
                error.text for error in errors[:5] if error.text != status.gpu_fault
            ]
            status.evidence += self._how_full(status.gpu) if out_of_memory else []
        self._slots = ()

    def _tick(self) -> None:
        self._loop.after(self.interval, self._tick)
        running = [slot for slot in self._slots if slot.status.running]
        if self._is_stopped or not running:
            return
        now = time.monotonic()
        self._gpus.start()
        self._record_gpu_errors()
        self._memory = tightest_memory()
        for slot in running:
            family = proc.family(slot.status.pid)
            if resident := sum(member.resident_bytes for member in family):
                use = self._uses.setdefault(slot.status.name, _Use(resident, now))
                if slot.counters.steps and not use.has_stepped:  # Start-up is not growth.
                    use.first_bytes, use.first_at, use.has_stepped = resident, now, True
                use.bytes = resident
                use.at = now
                use.cpu_s = sum(member.cpu_s for member in family)
        gap_s = event_gap_s(now - self._born_at)
        if now - self._recorded_at >= (gap_s if self._has_recorded else _SAMPLE_S):
            self._record_steps()
            self._record_snapshots()
            self._record_usage(now, self._memory)

    def _record_steps(self, is_last: bool | UnsetType = UNSET) -> None:
        steps = max(slot.counters.steps for slot in self._slots)
        if steps != self._steps:
            self._steps = steps
            self._write(events.Steps(steps, is_last))

    def _record_snapshots(self) -> None:
        # The ranks take each snapshot together, so their waits overlap and must not be added up.
        totals = [slot.counters.snapshots for slot in self._slots]
        count = max(count for count, _ in totals)
        if count != self._snapshots:
            self._snapshots = count
            blocked_s = max(blocked_s for _, blocked_s in totals)
            self._write(events.Snapshots(count, round(blocked_s, 6)))

    def _record_usage(self, now: float, memory: Memory) -> None:
        workers = {}
        paces = {s.status.name: pace for s in self._slots if (pace := s.counters.pace)}
        if paces:
            self._report_paces(paces)
        for name, use in self._uses.items():
            cores = max(use.cpu_s - use.recorded_cpu_s, 0) / (now - self._recorded_at)
            workers[name] = events.WorkerUsage(use.bytes, round(cores, 2))
            if name in paces:
                workers[name].pace = Pace(*(round(seconds, 6) for seconds in paces[name]))
            use.recorded_cpu_s = use.cpu_s
        self._recorded_at, self._has_recorded = now, True
        self._write(events.Usage(workers, memory.limit, self.gpu_util or UNSET))

    def _record_gpu_errors(self) -> None:
        for error in self._gpus.take_errors():
            self._gpu_errors.append(error)
            self._write(events.GpuError(error.text))

    def _memory_story(self, name: str, was_killed_for_it: bool) -> list[str]:
        use, memory = self._uses.get(name), self._memory
        if not use or not memory:
            return []
        grew = use.bytes > use.first_bytes * _NOTABLE_GROWTH
        size = format_size(use.bytes)
        if grew:
            took = format_duration(use.at - use.first_at)
            size = f"{format_size(use.first_bytes)}, and {size} {took} later"
        limit = format_size(memory.limit)
        if was_killed_for_it or memory.available < memory.limit * (1 - _NEARLY_FULL):
            how = "grew to" if grew else "was at"
            return [f"Host memory {how} the limit of {limit}: this rank had {size}."]
        return [f"This rank had {size}; the limit is {limit}."] if grew else []

    def _how_full(self, uuid: str | None) -> list[str]:
        return [
            f"GPU {gpu.index} held {format_size(gpu.memory)} of {format_size(gpu.memory_limit)}."
            for gpu in self._gpus.latest
            if uuid and self._gpus.uuids.get(gpu.index) == uuid
            if gpu.memory and gpu.memory_limit and gpu.memory > gpu.memory_limit * _NEARLY_FULL
        ]
