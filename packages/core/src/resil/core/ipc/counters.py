"""A worker's progress, in memory that it shares with the launcher.

A message for each step would wake the launcher a thousand times a second, whereas a counter costs
the worker one write to memory. There are no times in it, because only the launcher knows which time
was spent suspended or in a debugger.
"""

import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from resil.core.stragglers import Pace
from resil.core.system.files import anonymous_file

_SIZE = mmap.PAGESIZE
_STEPS, _BEATS, _BATCHES, _EXITING, _SECTIONS_ENTERED, _SECTION, _SECTION_LIMIT = range(7)
_SNAPSHOT_STEP = 7  # It holds the step plus one, so that 0 can mean that there is none.
_NAME = slice(64, 192)
_PACE = range(24, 27)
_SNAPSHOTS, _SNAPSHOT_SECONDS = 27, 28

DEBUGGER_SECTION = "<debugger>"


class Section(NamedTuple):
    number: int  # This tells two entries into the same section apart.
    name: str
    limit_s: float


class Reading(NamedTuple):
    beats: int = 0
    sections_entered: int = 0
    section: Section | None = None
    exiting: bool = False
    batches: int = 0


class Counters:
    def __init__(self, fd: int) -> None:
        self._use(mmap.mmap(fd, _SIZE))
        self._open_sections: list[Section] = []

    def _use(self, memory: mmap.mmap) -> None:
        self._memory = memory
        # Each number is an aligned double, which a reader never sees half-written.
        self._numbers = memoryview(memory).cast("d")

    @contextmanager
    def withheld(self) -> Iterator[None]:
        """Count in private, and show the launcher the result at the end."""
        shared = self._memory
        self._use(mmap.mmap(-1, _SIZE))
        yield
        shared[:] = self._memory[:]
        self._use(shared)

    @classmethod
    def create(cls) -> tuple["Counters", int]:
        """New counters, and the descriptor to hand to the worker."""
        fd = anonymous_file("resil-counters")
        os.ftruncate(fd, _SIZE)
        return cls(fd), fd

    @property
    def steps(self) -> int:
        """Optimizer steps since the last reset."""
        return int(self._numbers[_STEPS])

    @property
    def snapshot_step(self) -> int | None:
        """The step that the script last passed to `snapshot`, or restored from a snapshot."""
        return int(stored) - 1 if (stored := self._numbers[_SNAPSHOT_STEP]) else None

    def record_snapshot_step(self, step: int) -> None:
        self._numbers[_SNAPSHOT_STEP] = step + 1

    @property
    def snapshots(self) -> tuple[int, float]:
        """How many have been taken since the last reset, and how long training waited."""
        return int(self._numbers[_SNAPSHOTS]), self._numbers[_SNAPSHOT_SECONDS]

    def count_snapshot(self, seconds: float) -> None:
        self._numbers[_SNAPSHOTS] += 1
        self._numbers[_SNAPSHOT_SECONDS] += seconds

    @property
    def pace(self) -> Pace | None:
        pace = Pace(*(self._numbers[index] for index in _PACE))
        return pace if pace.step else None

    def record_pace(self, pace: Pace) -> None:
        for index, seconds in zip(_PACE, pace, strict=True):
            self._numbers[index] = seconds

    def count_step(self) -> float:
        """Return the new count."""
        numbers = self._numbers
        numbers[_BEATS] += 1
        numbers[_STEPS] = steps = numbers[_STEPS] + 1
        return steps

    def beat(self) -> None:
        self._numbers[_BEATS] += 1

    def count_batch(self) -> None:
        """Unlike a heartbeat, a batch does not end start-up, as no step may have been made yet."""
        self._numbers[_BATCHES] += 1

    def mark_exiting(self) -> None:
        self._numbers[_EXITING] = 1

    @contextmanager
    def in_section(self, name: str, limit_s: float) -> Iterator[None]:
        self._numbers[_SECTIONS_ENTERED] += 1
        section = Section(int(self._numbers[_SECTIONS_ENTERED]), name, limit_s)
        self._open_sections.append(section)
        self._show_innermost_section()
        try:
            yield
        finally:
            self._open_sections.remove(section)  # Threads can leave theirs in any order.
            self._show_innermost_section()

    def read(self) -> Reading:
        numbers = self._numbers
        number, limit_s = int(numbers[_SECTION]), numbers[_SECTION_LIMIT]
        name = self._memory[_NAME].rstrip(b"\0").decode(errors="ignore")
        section = Section(number, name, limit_s) if 0 < number == numbers[_SECTION] else None
        beats, entered, batches = (int(numbers[i]) for i in (_BEATS, _SECTIONS_ENTERED, _BATCHES))
        return Reading(beats, entered, section, bool(numbers[_EXITING]), batches)

    def reset(self) -> None:
        self._memory[:] = bytes(_SIZE)

    def close(self) -> None:
        self._numbers.release()
        self._memory.close()

    def _show_innermost_section(self) -> None:
        # Cleared first, so that a reader never pairs one section's number with another's limit.
        self._numbers[_SECTION] = 0
        if self._open_sections:
            section = self._open_sections[-1]
            size = _NAME.stop - _NAME.start
            self._memory[_NAME] = section.name.encode(errors="replace")[:size].ljust(size, b"\0")
            self._numbers[_SECTION_LIMIT] = section.limit_s
            self._numbers[_SECTION] = section.number
