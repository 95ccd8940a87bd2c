"""One file in memory, which holds one rank's part of a snapshot or of a save.

The file has a header, then the tensors, then a JSON text that describes them. The header is
cleared first and written last, so a part that has one is whole.
"""

from __future__ import annotations

import json
import math
import mmap
import os
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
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

# A light part has the rank's structure and small tensors, and a heavy one its weights. An early
# part is a light one from just before the gradients left. A save has all that the rank writes.
Kind = Literal["light", "heavy", "early", "save"]


class NoRoomError(ResilError):
    """The node has too little free memory for snapshots."""


class Header(NamedTuple):
    session: str  # Each Checkpointer that is opened has a new one, which all ranks share.
    serial: int  # This counts the calls of `snapshot` and `save`, and goes on after a restart.
    step: int
    rank: int
    world_size: int
    kind: Kind = "light"
    is_replicated: bool = False  # A heavy part that is the same on every rank serves any of them.
    is_complete: bool = True  # If False, a light part's structure lacks the heavy part's.
    size: int = 0  # The tensors end here,
    text_at: int = 0  # and the text is here.
    text_size: int = 0

    @property
    def name(self) -> tuple[str, int]:
        return self.session, self.serial


class Stored(NamedTuple):
    """A tensor in a part. Its type and whole shape are in the structure."""

    where: Where
    offset: int
    is_per_rank: bool
    shard: tuple[list[int], list[int]] | None  # This gives a DTensor's offsets and sizes.
    must_be: Literal["finite", "no NaN", "anything"]


class Layout:
    """The offset of each tensor in a part. Tied weights share one offset."""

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


class Part:
    """Its mapping is shared and reused, so that forking DataLoader processes copies nothing."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.header = Header(**fields) if (fields := read_header(fd)) else None
        self.being_read = threading.Lock()  # Whoever sends the part holds this.
        self._memory: mmap.mmap | None = None
        self._unpin: Callable[[], object] | None = None
        self._views: list[torch.Tensor] = []
        self._indices: dict[Where, int] = {}
        self.signs: dict[Where, Any] = {}  # These tell which frozen weights it holds.
        self._table = ""
        self._prepared_for: object = None

    @property
    def address(self) -> list[Any]:
        """Another worker of this node can open the part with this."""
        return [_node(), f"/proc/{os.getpid()}/fd/{self.fd}", os.fstat(self.fd).st_ino]

    @classmethod
    def at(cls, address: list[Any]) -> Part | None:
        """Return None if it is out of reach, as on another node or in another container."""
        node, path, inode = address
        with suppress(OSError):
            if node == _node() and os.stat(path).st_ino == inode:
                return cls(os.open(path, os.O_RDWR))
        return None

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

    def copy_in(self, layout: Layout, state: State) -> None:
        """Begin to store a part. It is whole once `describe` has been called."""
        with torch.no_grad():
            for target, source in self.copies_for(layout, state):
                target.copy_(source)

    def copies_for(
        self, layout: Layout, state: State, held: Collection[Where] = ()
    ) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Empty the part, and return the target and the source of each tensor that it lacks."""
        self.clear()
        self.reserve(layout.size)
        self.signs = {}
        if self._prepared_for != (wanted := (list(layout.tensors), layout.kinds, layout.offsets)):
            pairs = zip(layout.offsets, layout.kinds, strict=True)
            with torch.inference_mode(False):  # Inference tensors are read-only outside that mode.
                self._views = [self.tensor(offset, *kind) for offset, kind in pairs]
            self._table = table_text(state, layout.tensors, layout.offsets)
            self._indices = {where: index for index, where in enumerate(layout.tensors)}
            self._prepared_for, held = wanted, ()
        skipped = {self._indices[where] for where in held}
        return [(self._views[i], layout.sources[i]) for i in layout.originals if i not in skipped]

    def view_of(self, where: Where) -> torch.Tensor:
        return self._views[self._indices[where]]

    def describe(self, header: Header, size: int, texts: Mapping[str, str]) -> None:
        structure = ", ".join(f"{json.dumps(name)}: {text}" for name, text in texts.items())
        text = f'{{"structure": {{{structure}}}, {self._table}}}'
        self._finish(header._replace(size=size, text_at=size), text.encode())

    def write(self, header: Header, tensors: bytes, text: str) -> None:
        """Store a small part at once, with no mapping."""
        self.clear()
        size, data = HEADER_BYTES + len(tensors), text.encode()
        self._finish(Header(*header[:-3], size, size), data, tensors)

    def amend(self, header: Header, **text: Json) -> None:
        """Give a whole part another header and text. The old ones hold until the new are whole."""
        assert self.header
        end = self.header.text_at + self.header.text_size
        self._finish(header._replace(text_at=end), json.dumps(self.text() | text).encode())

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
        self.signs = {}
        read_into(self.span(HEADER_BYTES, header.size))
        read_into(memoryview(text := bytearray(header.text_size)))
        self._finish(header._replace(text_at=header.size), bytes(text))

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
        self._views, self.signs = [], {}

    def _text_bytes(self) -> bytes:
        assert self.header
        return os.pread(self.fd, self.header.text_size, self.header.text_at)

    def _finish(self, header: Header, text: bytes, before: bytes = b"") -> None:
        wanted = len(before) + len(text)
        if os.pwritev(self.fd, [before, text], header.text_at - len(before)) < wanted:
            raise NoRoomError("the memory for a snapshot ran out")
        header = header._replace(text_size=len(text))
        write_header(self.fd, header._asdict())
        self.header = header


def _node() -> list[str | None]:
    return [os.uname().nodename, os.environ.get("GROUP_RANK")]


def texts_of(structure: Mapping[str, Json]) -> dict[str, str]:
    return {name: json.dumps(each, check_circular=False) for name, each in structure.items()}


def table_text(state: State, tensors: Tensors, offsets: Sequence[int]) -> str:
    """Return the members of a part's text that change only when its tensors' shapes do."""
    rows = [_stored(state, *item, at) for item, at in zip(tensors.items(), offsets, strict=True)]
    per_rank = [name for name, entry in state.entries.items() if entry.per_rank]
    return json.dumps({"tensors": rows, "per_rank": per_rank})[1:-1]


def _stored(state: State, where: Where, tensor: torch.Tensor, offset: int) -> Stored:
    entry, shard = state.entry_at(where), None
    is_per_rank = entry.per_rank if isinstance(tensor, DTensor) else entry.is_per_rank(where)
    if isinstance(tensor, DTensor) and tensor.device_mesh.get_coordinate() is not None:
        (item,) = default_planner.create_default_local_save_plan({"": tensor}, False).items
        assert item.tensor_data
        shard = list(item.tensor_data.chunk.offsets), list(item.tensor_data.chunk.sizes)
    must_be: Any = "no NaN" if where in state.masks else "finite"
    must_be = must_be if state.must_be_finite(where, tensor) else "anything"
    return Stored(where, offset, is_per_rank, shard, must_be)
