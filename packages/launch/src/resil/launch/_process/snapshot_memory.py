"""Memory that the launcher holds for a container, so that its snapshots outlive it.

The files have no name and reach a worker only over its own link, so no other job can open them.
"""

import os

from resil.core.files import anonymous_file

_MOST_PURPOSES = 2  # A script that trains one model after another should not keep them all.


class SnapshotMemory:
    def __init__(self) -> None:
        self._files: dict[str, list[int]] = {}

    def files_for(self, purpose: str, count: int) -> list[int]:
        """Return the same files as last time, or new and empty ones."""
        files = self._files.pop(purpose, None)
        self._files[purpose] = files or [anonymous_file("resil-snapshot") for _ in range(count)]
        self.free(keep=_MOST_PURPOSES)
        return self._files[purpose]

    def free(self, keep: int = 0) -> None:
        """Let go of all but the files of the `keep` latest purposes."""
        while len(self._files) > keep:
            for fd in self._files.pop(next(iter(self._files))):
                os.close(fd)
