"""Memory that the launcher holds for a container, so that its snapshots outlive it.

The files have no name and reach a worker only over its own link, so no other job can open them.
"""

from __future__ import annotations

import os

from resil.core.ipc.headers import LEDGER, SnapshotLedger, read_header, write_header

# These limit the closed Checkpointers. One with nothing unsaved holds only its descriptors.
_MOST_UNSAVED, _MOST_CLOSED = 2, 4


class SnapshotMemory:
    def __init__(self) -> None:
        self.files: dict[str, dict[str, int]] = {}  # They go by checkpoint folder, and by name.
        self._closed: list[str] = []

    def open(self, folder: str) -> dict[str, int]:
        if folder not in self.files:  # A script that trains one model after another is at work.
            unsaved = [closed for closed in self._closed if self.has_unsaved(closed)]
            for old in {*unsaved[:-_MOST_UNSAVED], *self._closed[:-_MOST_CLOSED]}:
                self._free(old)
        self._closed = [
            closed for closed in self._closed if closed != folder and closed in self.files
        ]
        return self.files.setdefault(folder, {})

    def keep(self, folder: str, name: str, fd: int) -> None:
        if (earlier := self.open(folder).get(name)) is not None:
            os.close(earlier)
        self.files[folder][name] = fd

    def release(self, folder: str) -> None:
        if folder in self.files:
            self._closed.append(folder)

    def ledger(self, folder: str) -> SnapshotLedger | None:
        fd = self.files.get(folder, {}).get(LEDGER)
        return None if fd is None else SnapshotLedger.read(fd)

    def has_unsaved(self, folder: str) -> bool:
        steps = (read_header(fd).get("step", -1) for fd in self.files.get(folder, {}).values())
        return (self.ledger(folder) or SnapshotLedger()).has_unsaved(steps)

    def drop_unfinished_turns(self) -> None:
        """Drop a snapshot that only some of the Checkpointers in one loop had taken at the end.

        Each holder looks only at its own buffers. Then a snapshot is whole for all or for none.
        """
        while ahead := self._buffers_ahead():  # One may have counted on what has been dropped.
            for fd in ahead:
                write_header(fd, {})

    def _buffers_ahead(self) -> list[int]:
        return [
            fd
            for folder, files in self.files.items()
            if (ledger := self.ledger(folder)) and ledger.needed_steps
            for fd in files.values()
            if (header := read_header(fd)).get("step", -1) == ledger.joint_step
            and not all(
                self._has_kept(other, step, header["rank"])
                for other, step in ledger.needed_steps.items()
            )
        ]

    def _has_kept(self, folder: str, step: int, rank: int) -> bool:
        """Whether the folder has come as far as that step, for that rank."""
        ledger = self.ledger(folder)
        if not ledger or ledger.saved_step >= step:
            return True
        return any(
            header.get("rank") == rank
            and header["kind"] != "shared"  # A rank's own buffer is written after its share.
            and header["step"] >= step
            for header in map(read_header, self.files[folder].values())
        )

    def free(self) -> None:
        self._closed.clear()
        for folder in list(self.files):
            self._free(folder)

    def _free(self, folder: str) -> None:
        for fd in self.files.pop(folder).values():
            os.close(fd)
