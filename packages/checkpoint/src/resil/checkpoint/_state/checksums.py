"""Checksums of whole tensors, at the speed of the memory that holds them."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Sequence

import torch
import xxhash
from torch.nn.parameter import is_lazy

from resil.checkpoint._state.tree import bytes_of, local_part
from resil.core.system.gpu import mark_stream, send_to_host

_PIECE_BYTES = 1 << 24
_WORD_BYTES = 8
# A row has a prime number of words, as the sizes of tensors and the moves in them are seldom that.
_ROW_BYTES = 127 * _WORD_BYTES


def checksum(tensors: Iterable[torch.Tensor], labels: object = None) -> int:
    """Return one number for the labels and all of this rank's values. It waits for a GPU, once."""
    finish, is_on_its_way = _begin_checksum(tensors, labels)
    if is_on_its_way:
        mark_stream().synchronize()
    return finish()


def checksum_later(tensors: Iterable[torch.Tensor]) -> Callable[[], int]:
    """It is of the values as they are now. Call the result once a later `mark_stream` is done."""
    return _begin_checksum(tensors, None)[0]


def _begin_checksum(
    tensors: Iterable[torch.Tensor], labels: object
) -> tuple[Callable[[], int], bool]:
    digest, on_gpu = xxhash.xxh3_64(repr(labels).encode()), []
    for whole in tensors:
        if is_lazy(whole) or whole.is_meta:
            continue
        tensor = whole if type(whole) is torch.Tensor else local_part(whole.detach())
        if tensor.is_cuda and has_plain_bits(tensor):
            on_gpu.append(tensor)
        elif tensor.is_cpu and has_plain_bits(tensor):
            for piece in [tensor] if tensor.is_contiguous() else _pieces(tensor.detach()):
                dense = piece.contiguous()
                digest.update((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()))
        else:
            for piece in _pieces(tensor):
                digest.update(bytes_of(piece))
    if not on_gpu:
        return digest.intdigest, False
    sums = send_to_host(bit_sums(on_gpu))
    return lambda: xxhash.xxh3_64_intdigest(sums.numpy().data, digest.intdigest()), True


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


def bit_sums(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    """Return bytes that stand for all the values, on the first tensor's device.

    Each tensor's bytes are laid out in rows of 64-bit words, and the columns are summed. Integers
    give the same sums on every device, in whatever order it adds them. What fills no row is kept.
    """
    parts = []
    for tensor in tensors:
        data = tensor.detach().contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)
        rows = (len(data) // _ROW_BYTES - 1) | 1  # In an even number, flipped signs could cancel.
        if rows > 0:
            is_aligned = not data.storage_offset() % _WORD_BYTES
            data = data if is_aligned else data.clone()
            whole, data = data[: rows * _ROW_BYTES], data[rows * _ROW_BYTES :]
            parts.append(whole.view(torch.int64).view(rows, -1).sum(0).view(torch.uint8))
            if not (is_aligned and tensor.is_contiguous()):
                data = data.clone()  # A view would keep the whole copy alive.
        parts.append(data)
    device = parts[0].device
    return torch.cat([part if part.device == device else part.to(device) for part in parts])
