"""One block of memory that holds a copy of many tensors. It is allocated once, and reused."""

import mmap
import os
from collections.abc import Sequence

import torch

from resil.checkpoint._state.allocation import aligned


class Layout:
    """The offset of each tensor in an arena. Tied weights share one offset."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        places: dict[object, int] = {}
        self.size = 0
        self.offsets: list[int] = []
        self.originals: list[int] = []  # These index the tensors that alias no earlier one.
        self.kinds = [(tensor.dtype, tensor.shape) for tensor in tensors]
        for index, (tensor, kind) in enumerate(zip(tensors, self.kinds, strict=True)):
            identity = (tensor.data_ptr() or id(tensor), tensor.stride(), kind)
            if identity not in places:
                places[identity] = self.size
                self.originals.append(index)
                self.size += aligned(tensor.nbytes)
            self.offsets.append(places[identity])


class Arena:
    """A shared mapping of a file in memory, so that forking DataLoader processes copies nothing."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._memory: mmap.mmap | None = None
        self._views: list[torch.Tensor] = []
        self._views_are_for: object = None

    def shortfall(self, size: int) -> int:
        return max(0, size - os.fstat(self.fd).st_size)

    def reserve(self, size: int) -> None:
        """Map the memory and take its pages now, as page faults slow the first copy fivefold."""
        if self._memory is None or len(self._memory) < size:
            self.unmap()
            size = max(size, mmap.PAGESIZE)
            if self.shortfall(size):
                os.posix_fallocate(self.fd, 0, size)
            self._memory = mmap.mmap(self.fd, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)

    def copy_in(self, tensors: Sequence[torch.Tensor], layout: Layout) -> list[torch.Tensor]:
        """Copy the tensors and return the copies. Call it after `reserve`, with gradients off."""
        if self._views_are_for != (wanted := (layout.kinds, layout.offsets)):
            with torch.inference_mode(False):  # Inference tensors are read-only outside that mode.
                self._views = list(map(self.view, layout.offsets, tensors))
            self._views_are_for = wanted
        for index in layout.originals:
            self._views[index].copy_(tensors[index])
        return self._views

    def view(self, offset: int, like: torch.Tensor) -> torch.Tensor:
        """Make a tensor whose storage is only its own bytes, so that torch.save writes no more."""
        if not like.numel():
            return torch.empty(like.shape, dtype=like.dtype)
        flat = torch.frombuffer(self._memory, dtype=like.dtype, count=like.numel(), offset=offset)
        return flat.view(like.shape)

    def unmap(self) -> None:
        """Drop the mapping. Python unmaps it once no tensor refers to it any more."""
        self._memory, self._views, self._views_are_for = None, [], None

    def free(self) -> None:
        self.unmap()
        os.ftruncate(self.fd, 0)
