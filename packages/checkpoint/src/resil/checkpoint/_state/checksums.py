"""Checksums of whole tensors, at the speed of the memory that holds them."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Sequence

import torch
import xxhash
from torch.nn.parameter import is_lazy

from resil.checkpoint._state.tree import bytes_of, local_part

_PIECE_BYTES = 1 << 24
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SAMPLE_GAP, _MODULUS = 509, 2**31 - 1  # Both are primes, as sizes and scales are powers of two.


def checksum(tensors: Iterable[torch.Tensor], labels: object = None) -> int:
    """Return one number for the labels and all of this rank's values. It waits for a GPU, once."""
    digest, sums_on_gpu = xxhash.xxh3_64(repr(labels).encode()), []
    for whole in tensors:
        if is_lazy(whole) or whole.is_meta:
            continue
        tensor = whole if type(whole) is torch.Tensor else local_part(whole.detach())
        if tensor.is_cuda and has_plain_bits(tensor):
            sums_on_gpu.append(bit_sums(tensor))
        elif tensor.is_cpu and has_plain_bits(tensor):
            for piece in [tensor] if tensor.is_contiguous() else _pieces(tensor.detach()):
                dense = piece.contiguous()
                digest.update((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()))
        else:
            for piece in _pieces(tensor):
                digest.update(bytes_of(piece))
    if sums_on_gpu:
        device = sums_on_gpu[0].device
        digest.update(bytes_of(torch.stack([sums.to(device) for sums in sums_on_gpu])))
    return digest.intdigest()


def _pieces(tensor: torch.Tensor) -> Sequence[torch.Tensor]:
    """Each is copied to be read, so a large tensor is cut up."""
    if tensor.layout != torch.strided:
        entries = tensor.to_sparse().coalesce()
        return entries.indices(), entries.values()
    if tensor.is_quantized:
        return [tensor.int_repr()]
    return tensor.chunk(tensor.nbytes // _PIECE_BYTES + 1) if tensor.ndim else [tensor]


def has_plain_bits(tensor: torch.Tensor) -> bool:
    """Whether the bytes in its memory are its values, one number each."""
    is_dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_dense and not (tensor.is_complex() or tensor.is_quantized or tensor.is_neg())


def bit_sums(tensor: torch.Tensor) -> torch.Tensor:
    """Integers give the same sums on every device, in whatever order it adds them.

    The sum of all wraps around, as a wider type would need a copy. That can hide a scaling, and it
    does not see the order, so a sample has a sum of its own.
    """
    bits = tensor.detach().view(_INTEGERS[tensor.element_size()])
    sample = bits.flatten()[::_SAMPLE_GAP].long() % _MODULUS
    return torch.stack([bits.sum(dtype=bits.dtype).long(), sample.sum()])
