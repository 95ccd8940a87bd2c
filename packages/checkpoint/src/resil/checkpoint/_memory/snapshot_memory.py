"""A rank's buffers, in memory that the launcher keeps when the worker dies, under one budget.

The buffers lie in slots. A fault can land in the middle of a snapshot, so a slot for snapshots has
two buffers, and the newer stays whole while the older is replaced.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict

from resil.checkpoint._memory.buffer import NoRoomError, SnapshotBuffer
from resil.core.ipc.headers import LEDGER, RestoreDirectives, SnapshotLedger, write_header
from resil.core.ipc.link import launcher_link
from resil.core.system.files import anonymous_file
from resil.core.system.memory import tightest_memory
from resil.core.text import format_size

OWN_SLOT, SHARED_SLOT, SAVE_SLOT = "own", "shared", "save"
_USABLE_SHARE = 0.8  # Training needs the rest of the free memory.


class SnapshotMemory:
    def __init__(self, files: Mapping[str, int], folder: str | None = None) -> None:
        """Open the files that earlier workers left. The launcher keeps new ones for `folder`."""
        self._folder = folder
        self._ledger_fd = files[LEDGER] if LEDGER in files else self._new_file(LEDGER)
        self._recording = threading.Lock()
        self.ledger = SnapshotLedger.read(self._ledger_fd)
        self.buffers = {name: SnapshotBuffer(fd) for name, fd in files.items() if name != LEDGER}

    @classmethod
    def from_launcher(
        cls, folder: str, folder_id: str
    ) -> tuple[SnapshotMemory, RestoreDirectives | None]:
        """There are no directives if there is no launcher to keep the files."""
        link = launcher_link()
        if not (reply := link and link.snapshot_memory(folder)):
            return cls({}), None
        memory = cls(dict(zip(reply["files"], reply["fds"], strict=True)), folder)
        directives = RestoreDirectives(**reply["directives"])
        if memory.ledger.attempt == directives.attempt and memory.ledger.folder_id != folder_id:
            memory.keep_only(None)  # The script has deleted the folder itself, to begin anew.
            memory.ledger = SnapshotLedger()
        with memory.recording() as ledger:
            if ledger.attempt != directives.attempt:
                ledger.steps_saved = ledger.steps_copied = 0
            ledger.attempt, ledger.folder_id = directives.attempt, folder_id
        return memory, directives

    @property
    def last_serial(self) -> int:
        serials = (buffer.header.serial for buffer in self.buffers.values() if buffer.header)
        return max([0, self.ledger.saved_serial, *serials])

    @property
    def steps(self) -> list[int]:
        headers = [buffer.header for buffer in list(self.buffers.values())]
        return [header.step for header in headers if header]

    @contextmanager
    def recording(self) -> Iterator[SnapshotLedger]:
        """Change the ledger in this block. The changes are stored together, at its end."""
        with self._recording:
            yield self.ledger
            write_header(self._ledger_fd, asdict(self.ledger))

    def close(self) -> None:
        for buffer in self.buffers.values():
            buffer.close()
        os.close(self._ledger_fd)
        if self._folder and (link := launcher_link()):
            link.send("release", folder=self._folder)

    def slot(self, name: str) -> list[SnapshotBuffer]:
        """Return the slot's buffers, the oldest first."""
        files = _files_of(name)
        for file in files:
            if file not in self.buffers:
                self.buffers[file] = SnapshotBuffer(self._new_file(file))
        buffers = [self.buffers[file] for file in files]
        return sorted(buffers, key=lambda buffer: buffer.header.serial if buffer.header else -1)

    def keep_only(self, name: tuple[str, int] | None) -> None:
        for buffer in list(self.buffers.values()):
            if not buffer.is_part_of(name):
                buffer.clear()

    def free_snapshots(self) -> None:
        for file, buffer in list(self.buffers.items()):
            if file not in _files_of(SAVE_SLOT):
                buffer.free()

    def require_room(self, sizes: Mapping[str, int], what: str) -> None:
        """Check that each slot can hold buffers of its size, before allocating any of them. Past a
        cgroup's limit there would be no error, as the kernel kills the process."""
        shortfall = 0
        for slot, size in sizes.items():
            for buffer in map(self.buffers.get, _files_of(slot)):
                shortfall += max(size - (buffer.allocated if buffer else 0), 0)
        if shortfall:
            ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            needed, free = shortfall * ranks_here, tightest_memory().available
            if needed > free * _USABLE_SHARE:
                raise NoRoomError(
                    f"{what} on this node need {format_size(needed)} of memory, "
                    f"and {format_size(free)} is free"
                )

    def _new_file(self, name: str) -> int:
        fd = anonymous_file("resil-snapshot")
        if self._folder and (link := launcher_link()):
            link.send("keep", [fd], folder=self._folder, file=name)
        return fd


def _files_of(slot: str) -> list[str]:
    return [f"{slot}-{index}" for index in range(1 if slot == SAVE_SLOT else 2)]
