"""One file in memory, which holds one rank's part of a snapshot or of a save.

The file has a header, then the tensors, then a JSON text that describes them. The header is
cleared first and written last, so a buffer that has one is whole.
"""

from __future__ import annotations

import json
import math
import mmap
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import torch
from torch.distributed.checkpoint import default_planner
from torch.distributed.tensor import DTensor

from resil.checkpoint._state.allocation import aligned
from resil.checkpoint._state.state import State, Tensors
from resil.checkpoint._state.tree import Json, Where, local_part
from resil.core import ResilError
from resil.core.ipc.headers import HEADER_BYTES, read_header, write_header

# A snapshot has each rank's "own" state, and what all ranks have is in "shared" buffers. A "save"
# has all that the rank writes to disk.
Kind = Literal["own", "shared", "save"]


class NoRoomError(ResilError):
    """The node has too little free memory for snapshots."""


class Header(NamedTuple):
    session: str  # Each folder that is opened gets a new one, which all ranks share.
    serial: int  # This counts the snapshots and saves, and goes on after a restart.
    step: int
    rank: int
    world_size: int
    kind: Kind = "own"
    share: int = 0  # The rank has copied this share of the replicated state,
    share_count: int = 0  # which its node has divided into so many.
    is_copy: bool = False  # It is kept for a rank on another node.
    replicas: int = 0  # If the ranks could not compare a save's replicas, this is their checksum.
    size: int = 0  # The tensors end here, and the text begins.
    text_size: int = 0

    @property
    def name(self) -> tuple[str, int]:
        return self.session, self.serial


class Stored(NamedTuple):
    """A tensor in a buffer. Its type and whole shape are in the structure."""

    where: Where
    offset: int
    is_per_rank: bool
    shard: tuple[list[int], list[int]] | None  # This gives a DTensor's offsets and sizes.
    must_be: Literal["finite", "no NaN", "anything"]


class Layout:
    """The offset of each tensor in a buffer. Tied weights share one offset."""

    def __init__(self, tensors: Tensors) -> None:
        places: dict[object, int] = {}
        self.tensors = tensors
        with torch.no_grad():
            self.sources = list(map(local_part, tensors.values()))
        self.size = HEADER_BYTES
        self.offsets: list[int] = []
        self.originals: list[int] = []  # These index the tensors that alias no earlier one.
        self.kinds = [(tensor.dtype, tensor.shape) for tensor in self.sources]
        for index, (tensor, kind) in enumerate(zip(self.sources, self.kinds, strict=True)):
            identity = (tensor.data_ptr() or id(tensor), tensor.stride(), kind)
            if identity not in places:
                places[identity] = self.size
                self.originals.append(index)
                self.size += aligned(tensor.nbytes)
            self.offsets.append(places[identity])


class SnapshotBuffer:
    """Its mapping is shared and reused, so that forking DataLoader processes copies nothing."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.header = Header(**fields) if (fields := read_header(fd)) else None
        self.being_read = threading.Lock()  # Whoever sends the buffer holds this.
        self._memory: mmap.mmap | None = None
        self._unpin: Callable[[], object] | None = None
        self._views: list[torch.Tensor] = []
        self._table = ""
        self._prepared_for: object = None

    @property
    def address(self) -> tuple[str, int]:
        """Another worker of this node can open the buffer with this."""
        return f"/proc/{os.getpid()}/fd/{self.fd}", os.fstat(self.fd).st_ino

    @classmethod
    def at(cls, address: Sequence[Any]) -> SnapshotBuffer | None:
        """Return None if it is out of reach, as in another container."""
        path, inode = address
        with suppress(OSError):
            if os.stat(path).st_ino == inode:
                return cls(os.open(path, os.O_RDWR))
        return None

    @staticmethod
    def text_of(structure: Json) -> str:
        return json.dumps(structure, check_circular=False)

    def is_part_of(self, snapshot: tuple[str, int] | None) -> bool:
        return bool(self.header and self.header.name == snapshot)

    @property
    def allocated(self) -> int:
        return os.fstat(self.fd).st_size

    def reserve(self, size: int) -> mmap.mmap:
        """Map the memory and take its pages now, as page faults slow the first copy fivefold."""
        if self._memory is None or len(self._memory) < size:
            self._unmap()
            if size > self.allocated:
                os.posix_fallocate(self.fd, 0, size)
            self._memory = mmap.mmap(self.fd, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        return self._memory

    def pin(self, pin: Callable[[int, int], Callable[[], object] | None]) -> bool:
        """`pin` takes an address and a size, and returns a function that undoes it, or None."""
        if self._memory and not self._unpin:
            address = torch.frombuffer(self._memory, dtype=torch.uint8).data_ptr()
            self._unpin = pin(address, len(self._memory))
        return bool(self._unpin)

    def copies_for(
        self, layout: Layout, state: State
    ) -> list[tuple[Where, torch.Tensor, torch.Tensor]]:
        """Empty the buffer, and return each tensor's place in the state, target and source.

        The buffer is whole once those have been copied, and `describe` has been called.
        """
        self.clear()
        self.reserve(layout.size)
        wheres = list(layout.tensors)
        wanted = wheres, layout.kinds, layout.offsets, state, len(state.differing)
        if self._prepared_for != wanted:
            pairs = zip(layout.offsets, layout.kinds, strict=True)
            with torch.inference_mode(False):  # Inference tensors are read-only outside that mode.
                self._views = [self.tensor(offset, *kind) for offset, kind in pairs]
            self._table = _table_text(state, layout.tensors, layout.offsets)
            self._prepared_for = wanted
        return [(wheres[i], self._views[i], layout.sources[i]) for i in layout.originals]

    def describe(self, header: Header, layout: Layout, structure_text: str) -> None:
        text = f'{{"structure": {structure_text}, {self._table}}}'
        self._finish(header._replace(size=layout.size), text.encode())

    def text(self) -> dict[str, Json]:
        return dict(json.loads(self._text_bytes()))

    def stored(self) -> list[Stored]:
        return [Stored(tuple(where), *rest) for where, *rest in self.text()["tensors"]]

    def tensor(self, offset: int, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
        """Make a tensor whose storage is only its own bytes, so that torch.save writes no more."""
        if not (count := math.prod(shape)):
            return torch.empty(shape, dtype=dtype, device="cpu")
        memory = self.reserve(self.header.size if self.header else offset)
        return torch.frombuffer(memory, dtype=dtype, count=count, offset=offset).view(tuple(shape))

    def span(self, start: int, end: int) -> memoryview:
        return memoryview(self.reserve(end))[start:end]

    def send(self, write: Callable[[memoryview], None]) -> None:
        """Pass on what follows the header, for `receive`."""
        assert self.header
        write(self.span(HEADER_BYTES, self.header.size))
        write(memoryview(bytearray(self._text_bytes())))

    def receive(self, header: Header, read_into: Callable[[memoryview], None]) -> None:
        self.clear()
        read_into(self.span(HEADER_BYTES, header.size))
        text = bytearray(header.text_size)
        read_into(memoryview(text))
        self._finish(header, bytes(text))

    def clear(self) -> None:
        with self.being_read:
            if self.header:
                self.header = None
                write_header(self.fd, {})

    def free(self) -> None:
        self.clear()
        self._unmap()
        os.ftruncate(self.fd, 0)

    def close(self) -> None:
        self._unmap()
        os.close(self.fd)

    def _unmap(self) -> None:
        """Drop the mapping. Python unmaps it once no tensor refers to it any more."""
        if self._unpin:
            self._unpin()
        self._memory = self._unpin = self._prepared_for = None
        self._views = []

    def _text_bytes(self) -> bytes:
        assert self.header
        return os.pread(self.fd, self.header.text_size, self.header.size)

    def _finish(self, header: Header, text: bytes) -> None:
        if os.pwrite(self.fd, text, header.size) < len(text):
            raise NoRoomError("the memory for a snapshot ran out")
        header = header._replace(text_size=len(text))
        write_header(self.fd, header._asdict())
        self.header = header


def _table_text(state: State, tensors: Tensors, offsets: Sequence[int]) -> str:
    """Return the members of a buffer's text that change only when its tensors' shapes do."""
    rows = [_stored(state, *item, at) for item, at in zip(tensors.items(), offsets, strict=True)]
    per_rank = [name for name, entry in state.entries.items() if entry.per_rank]
    return json.dumps({"tensors": rows, "per_rank": per_rank})[1:-1]


def _stored(state: State, where: Where, tensor: torch.Tensor, offset: int) -> Stored:
    shard = None
    is_per_rank = state.is_per_rank(where, tensor)
    if isinstance(tensor, DTensor) and tensor.device_mesh.get_coordinate() is not None:
        (item,) = default_planner.create_default_local_save_plan({"": tensor}, False).items
        assert item.tensor_data
        shard = list(item.tensor_data.chunk.offsets), list(item.tensor_data.chunk.sizes)
    must_be: Any = "no NaN" if where in state.masks else "finite"
    must_be = must_be if state.must_be_finite(where, tensor) else "anything"
    return Stored(where, offset, is_per_rank, shard, must_be)
