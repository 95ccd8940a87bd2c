"""A rank's two snapshots, in memory that the launcher keeps when the worker dies.

A fault can land between two ranks' snapshots, so the older stays whole while the newer is
written. The index says which are whole. It is written in one call, within one page, so a
SIGKILL leaves the old text or the new.
"""

import json
import os
from collections.abc import Sequence
from typing import Any

import torch

from resil.checkpoint._memory.arena import Arena, Layout
from resil.checkpoint._state.state import Capture, Restoration
from resil.checkpoint._state.tree import Json, key_of, local_part
from resil.core.memory import tightest_memory
from resil.core.text import format_size

FILES = 3  # One file holds the index, and the other two hold a snapshot each.

_INDEX_BYTES = 1024
_USABLE_SHARE = 0.8  # Training and the next save need the rest of the free memory.


class NoRoomError(Exception):
    """The node has too little free memory for snapshots."""


class SnapshotMemory:
    def __init__(self, fds: Sequence[int], owner: str) -> None:
        """Open the launcher's files, and ignore any snapshots that another `owner` left in them."""
        self._index_fd = fds[0]
        self._arenas = [Arena(fd) for fd in fds[1:]]
        stored = json.loads(os.pread(self._index_fd, _INDEX_BYTES, 0) or b"{}")
        blank = {"owner": owner, "copies": [None, None]}
        self.index: dict[str, Any] = stored if stored.get("owner") == owner else blank
        self._older = 0

    def close(self) -> None:
        for arena in self._arenas:
            arena.unmap()
            os.close(arena.fd)
        os.close(self._index_fd)

    @property
    def steps(self) -> dict[str, int]:
        """The step of each whole snapshot, by the snapshot's name."""
        return {copy["name"]: copy["step"] for copy in self.index["copies"] if copy}

    def note(self, **fields: object) -> None:
        self.index.update(fields)
        os.pwrite(self._index_fd, json.dumps(self.index).encode().ljust(_INDEX_BYTES), 0)

    def keep_only(self, name: str | None) -> None:
        copies = [copy if copy and copy["name"] == name else None for copy in self.index["copies"]]
        self._older = copies.index(None)
        self.note(copies=copies)

    def free(self) -> None:
        self.keep_only(None)
        for arena in self._arenas:
            arena.free()

    def require_room(self, size: int) -> None:
        """Check before allocating, as past a cgroup's limit the kernel kills the process."""
        if shortfall := sum(arena.shortfall(size) for arena in self._arenas):
            ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            needed, free = shortfall * ranks_here, tightest_memory().available
            if needed > free * _USABLE_SHARE:
                raise NoRoomError(
                    f"this node's snapshots need {format_size(needed)} of memory, "
                    f"and {format_size(free)} is free"
                )

    def reserve(self, size: int) -> None:
        older, newer = self._arenas[self._older], self._arenas[1 - self._older]
        older.reserve(size)
        if not self.index["copies"][1 - self._older]:  # A snapshot in use keeps its present size.
            newer.reserve(size)

    def put(
        self, name: str, step: int, capture: Capture, tensors: list[torch.Tensor], layout: Layout
    ) -> None:
        arena, copies = self._arenas[self._older], self.index["copies"]
        copies[self._older] = None
        self.note()
        arena.copy_in(tensors, layout)
        offsets = dict(zip(map(key_of, capture.tensors), layout.offsets, strict=True))
        text = json.dumps([capture.structure, offsets]).encode()
        if os.pwrite(arena.fd, text, layout.size) < len(text):
            raise NoRoomError("the memory for a snapshot ran out")
        copies[self._older] = {"name": name, "step": step, "size": layout.size, "text": len(text)}
        self.note()
        self._older = 1 - self._older

    def describe(self, name: str) -> tuple[dict[str, Json], dict[str, int]]:
        """Return a snapshot's structure, and the offset of each of its tensors."""
        arena, copy = self._find(name)
        structure, offsets = json.loads(os.pread(arena.fd, copy["text"], copy["size"]))
        return structure, offsets

    def fill(self, name: str, offsets: dict[str, int], restoration: Restoration) -> None:
        arena, copy = self._find(name)
        arena.reserve(copy["size"])
        with torch.no_grad():
            for where, target in restoration.targets.items():
                part = local_part(target)
                part.copy_(arena.view(offsets[key_of(where)], part))

    def _find(self, name: str) -> tuple[Arena, dict[str, Any]]:
        pairs = zip(self._arenas, self.index["copies"], strict=True)
        return next((arena, copy) for arena, copy in pairs if copy and copy["name"] == name)
