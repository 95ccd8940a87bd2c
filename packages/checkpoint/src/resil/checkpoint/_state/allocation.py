"""Allocate the tensors that a restore fills."""

import gc
import math
import mmap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import torch

_ALIGNMENT = 64
_WORTH_A_BLOCK_BYTES = 1 << 16
_BLOCK_BYTES = 1 << 28  # This is only address space. Pages are taken as they are touched.


class FreshMemory:
    """Allocates CPU tensors on huge pages, as faults on small pages would dominate a restore."""

    def __init__(self) -> None:
        self._block: mmap.mmap | None = None
        self._used = 0

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        count = math.prod(shape)
        size = aligned(count * dtype.itemsize)
        if size < _WORTH_A_BLOCK_BYTES:
            return torch.empty(shape, dtype=dtype, device="cpu")
        if self._block is None or self._used + size > len(self._block):
            self._block, self._used = mmap.mmap(-1, max(size, _BLOCK_BYTES), mmap.MAP_PRIVATE), 0
            with suppress(OSError):
                self._block.madvise(mmap.MADV_HUGEPAGE)
        flat = torch.frombuffer(self._block, dtype=dtype, count=count, offset=self._used)
        self._used += size
        return flat.view(*shape)


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


@contextmanager
def no_collections() -> Iterator[None]:
    """Describing many tensors makes many small objects, and each few thousand of those would have
    Python search its whole heap for cycles."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
