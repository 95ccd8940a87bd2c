"""One block of memory that holds a copy of many tensors. It is allocated once, and reused."""

import mmap
import os
from collections.abc import Sequence

import torch

from resil.checkpoint._state.allocation import aligned


class Layout:
    """Where each tensor goes. Tied weights share one place."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        places: dict[object, int] = {}
        self.size = 0
        self.offsets: list[int] = []
        self.originals: list[int] = []  # the indices of those that are no alias of an earlier one
        self.kinds = [(tensor.dtype, tensor.shape) for tensor in tensors]
        for index, (tensor, kind) in enumerate(zip(tensors, self.kinds, strict=True)):
            identity = (tensor.data_ptr() or id(tensor), tensor.stride(), kind)
            if identity not in places:
                places[identity] = self.size
                self.originals.append(index)
                self.size += aligned(tensor.nbytes)
            self.offsets.append(places[identity])


class Arena:
    """It is a shared mapping of a file in memory, so forking a loader's workers copies nothing."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._memory: mmap.mmap | None = None
        self._views: list[torch.Tensor] = []
        self._views_are_for: object = None

    def shortfall(self, size: int) -> int:
        return max(0, size - os.fstat(self.fd).st_size)

    def reserve(self, size: int) -> None:
        """Takes the pages now: a fault on each would make the first copy five times as slow."""
        if self._memory is None or len(self._memory) < size:
            self.unmap()
            size = max(size, mmap.PAGESIZE)
            if self.shortfall(size):
                os.posix_fallocate(self.fd, 0, size)
            self._memory = mmap.mmap(self.fd, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)

    def copy_in(self, tensors: Sequence[torch.Tensor], layout: Layout) -> list[torch.Tensor]:
        """Returns the copies. Call `reserve` first, and this with gradients off."""
        if self._views_are_for != (wanted := (layout.kinds, layout.offsets)):
            with torch.inference_mode(False):  # or they could be written only in that mode
                self._views = list(map(self.view, layout.offsets, tensors))
            self._views_are_for = wanted
        for index in layout.originals:
            self._views[index].copy_(tensors[index])
        return self._views

    def view(self, offset: int, like: torch.Tensor) -> torch.Tensor:
        """Each has a storage of just its own bytes, so torch.save writes no more than those."""
        if not like.numel():
            return torch.empty(like.shape, dtype=like.dtype)
        flat = torch.frombuffer(self._memory, dtype=like.dtype, count=like.numel(), offset=offset)
        return flat.view(like.shape)

    def unmap(self) -> None:
        """The mapping goes with the last tensor that refers to it."""
        self._memory, self._views, self._views_are_for = None, [], None

    def free(self) -> None:
        self.unmap()
        os.ftruncate(self.fd, 0)
