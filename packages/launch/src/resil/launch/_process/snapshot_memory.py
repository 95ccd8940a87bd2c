"""Memory that the launcher holds for a container, so that its snapshots outlive it.

The files have no name, and reach a worker only over its own link: no other job can open them.
"""

import os

from resil.core.files import anonymous_file

_MOST_LOANS = 2  # a script that trains one model after another should not keep them all


class Loans:
    def __init__(self) -> None:
        self._files: dict[str, list[int]] = {}

    def lend(self, purpose: str, count: int) -> list[int]:
        """The same files as last time, or new and empty ones."""
        files = self._files.pop(purpose, None)
        self._files[purpose] = files or [anonymous_file("resil-snapshot") for _ in range(count)]
        while len(self._files) > _MOST_LOANS:
            self._drop(next(iter(self._files)))
        return self._files[purpose]

    def close(self) -> None:
        for purpose in list(self._files):
            self._drop(purpose)

    def _drop(self, purpose: str) -> None:
        for fd in self._files.pop(purpose):
            os.close(fd)
