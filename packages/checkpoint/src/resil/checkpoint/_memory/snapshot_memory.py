"""A rank's parts, in memory that the launcher keeps when the worker dies, under one budget.

The parts lie in lanes, such as "light" and "heavy". A fault can land between two ranks'
snapshots, so most lanes have two files, and the newer stays whole while the older is replaced.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping
from typing import Any

from resil.checkpoint._memory.part import NoRoomError, Part
from resil.checkpoint._state.tree import Json
from resil.core.ipc.headers import NOTES, read_header, write_header
from resil.core.ipc.link import launcher_link
from resil.core.system.files import anonymous_file
from resil.core.system.memory import tightest_memory
from resil.core.text import format_size

SAVE_LANE = "save"
_LANES_OF_ONE = (SAVE_LANE, "early")
_USABLE_SHARE = 0.8  # Training needs the rest of the free memory.


class SnapshotMemory:
    def __init__(self, files: Mapping[str, int], folder: str | None = None) -> None:
        """Open the files that earlier workers left. The launcher keeps new ones for `folder`."""
        self._folder = folder
        self._notes_fd = files[NOTES] if NOTES in files else self._new_file(NOTES)
        self._noting = threading.Lock()
        self.notes: dict[str, Any] = read_header(self._notes_fd)
        self.parts = {name: Part(fd) for name, fd in files.items() if name != NOTES}

    @classmethod
    def from_launcher(cls, folder: str, folder_id: str) -> tuple[SnapshotMemory, Json]:
        """Also return the launcher's orders. They are None if there is nobody to keep the files."""
        link = launcher_link()
        if not (reply := link and link.snapshot_memory(folder)):
            return cls({}), None
        memory = cls(dict(zip(reply["files"], reply["fds"], strict=True)), folder)
        attempt, notes = reply["orders"]["attempt"], memory.notes
        if notes.get("attempt") == attempt and notes["folder_id"] != folder_id:
            memory.keep_only(None)  # The script has deleted the folder itself, to begin anew.
            notes.clear()
        if notes.get("attempt") != attempt:
            memory.note(steps_saved=0, steps_copied=0)  # Each attempt's steps count from 0.
        memory.note(attempt=attempt, folder_id=folder_id)
        return memory, reply["orders"]

    @property
    def last_serial(self) -> int:
        serials = (part.header.serial for part in self.parts.values() if part.header)
        return max([int(self.notes.get("saved_serial", 0)), *serials])

    @property
    def newest_step(self) -> int:
        headers = [part.header for part in list(self.parts.values())]
        return max((header.step for header in headers if header), default=-1)

    def close(self) -> None:
        for part in self.parts.values():
            part.close()
        os.close(self._notes_fd)
        if self._folder and (link := launcher_link()):
            link.send("release", folder=self._folder)

    def note(self, **fields: object) -> None:
        if any(self.notes.get(name) != value for name, value in fields.items()):
            with self._noting:
                self.notes.update(fields)
                write_header(self._notes_fd, self.notes)

    def lane(self, name: str) -> list[Part]:
        """Return the lane's parts, beginning with the one to replace next."""
        files = _files_of(name)
        for file in files:
            if file not in self.parts:
                self.parts[file] = Part(self._new_file(file))
        parts = [self.parts[file] for file in files]
        return sorted(parts, key=lambda part: part.header.serial if part.header else -1)

    def spare_heavy(self) -> Part:
        """Return the heavy part to replace. A rescued one loses its light part within two steps."""
        names = {part.header.name for part in self.lane("light") if part.header}
        return min(self.lane("heavy"), key=lambda p: bool(p.header and p.header.name in names))

    def keep_only(self, name: tuple[str, int] | None) -> None:
        for part in list(self.parts.values()):
            if part.header and part.header.name != name:
                part.clear()

    def free_snapshots(self) -> None:
        for file, part in list(self.parts.items()):
            if file not in _files_of(SAVE_LANE):
                part.free()

    def require_room(self, sizes: Mapping[str, int], what: str) -> None:
        """Check that each lane can hold parts of its size, before allocating any of them. Past a
        cgroup's limit there would be no error, as the kernel kills the process."""
        files = ((self.parts.get(file), size) for n, size in sizes.items() for file in _files_of(n))
        if shortfall := sum(max(size - (part.allocated if part else 0), 0) for part, size in files):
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


def _files_of(lane: str) -> list[str]:
    return [f"{lane}-{index}" for index in range(1 if lane.endswith(_LANES_OF_ONE) else 2)]
