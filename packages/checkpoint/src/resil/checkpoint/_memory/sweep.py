"""Copy, check and hash the large tensors on the CPU with one read of their memory.

Memory is slower than any of the three, so each piece gets all of them while it is in the cache.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import torch

from resil.checkpoint._state.checksums import has_plain_bits
from resil.checkpoint._state.state import Tensors
from resil.checkpoint._state.tree import Where, local_part
from resil.core.hooks.finite import can_be_nonfinite

Copy = tuple[Where, torch.Tensor, torch.Tensor]  # After the place come the target and the source.

_PIECE_BYTES = 1 << 21


class Sweep:
    """Use it with gradients turned off."""

    def __init__(self, copies: Iterable[Copy]) -> None:
        self.other_copies: list[Copy] = []  # These are left to the caller.
        self._waiting: dict[Where, tuple[torch.Tensor, torch.Tensor]] = {}
        self._finite: set[object] = set()
        for where, target, source in copies:
            if _memory_of(source):
                self._waiting[where] = target, source
            else:
                self.other_copies.append((where, target, source))

    def passing(self, tensors: Tensors) -> Iterator[torch.Tensor]:
        """Yield all their bytes in order, for a checksum, and copy those that are to be copied."""
        for where, tensor in tensors.items():
            yield from self._pieces(where) if where in self._waiting else [tensor]

    def copy_the_rest(self) -> None:
        for where in list(self._waiting):
            for _ in self._pieces(where):
                pass

    def in_doubt(self, tensors: Tensors) -> Tensors:
        """Return those that it has not found to be finite."""
        return {w: t for w, t in tensors.items() if _memory_of(local_part(t)) not in self._finite}

    def _pieces(self, where: Where) -> Iterator[torch.Tensor]:
        target, source = self._waiting.pop(where)
        length, total = _PIECE_BYTES // source.element_size(), 0.0
        targets, sources = (torch.split(tensor.view(-1), length) for tensor in (target, source))
        for into, piece in zip(targets, sources, strict=True):
            yield piece
            into.copy_(piece)
            if can_be_nonfinite(piece):
                total += piece.sum().item()
        if math.isfinite(total):
            self._finite.add(_memory_of(source))


def _memory_of(tensor: torch.Tensor) -> object:
    """Return what tied tensors have in common, or None if it is not one for a sweep."""
    is_large = tensor.is_cpu and has_plain_bits(tensor) and tensor.nbytes >= _PIECE_BYTES
    if not (is_large and tensor.is_contiguous()):
        return None
    return tensor.data_ptr(), tensor.nbytes, tensor.dtype
