"""A worker's progress, in memory that it shares with the launcher.

A message for each step would wake the launcher a thousand times a second. This costs the
worker a store, and the launcher looks only when it has a question.
"""

import mmap
import os

from resil.core._wire import anonymous_file

_SIZE = mmap.PAGESIZE
_STEPS = 0


class Pulse:
    def __init__(self, fd: int) -> None:
        self._memory = mmap.mmap(fd, _SIZE)
        # Each number is an aligned double, which a reader never sees half-written.
        self._numbers = memoryview(self._memory).cast("d")

    @classmethod
    def create(cls) -> tuple["Pulse", int]:
        """A new pulse, and the descriptor to hand to the worker."""
        fd = anonymous_file("resil-pulse")
        os.ftruncate(fd, _SIZE)
        return cls(fd), fd

    @property
    def steps(self) -> int:
        """Optimizer steps since the last reset."""
        return int(self._numbers[_STEPS])

    def count_step(self) -> None:
        self._numbers[_STEPS] += 1

    def reset(self) -> None:
        self._memory[:] = bytes(_SIZE)

    def close(self) -> None:
        self._numbers.release()
        self._memory.close()
