"""The memory behind tensors and arrays: what has changed in it, and which of them share it."""

from __future__ import annotations

import ctypes
import mmap
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch.nn.parameter import is_lazy

from resil.checkpoint.internal import checksum, local_part
from resil.core.system.gpu import own_device
from resil.resume._torch import version_of

CHUNK_BYTES = 1 << 22
# Below this size `np.empty` may hand out used memory, so untouched parts differ between starts.
_CHUNKED_FROM = 1 << 25
_ALIGNMENT = 64  # Vector instructions may add in another order at another alignment.
_INLINE_BYTES = 1 << 16


class Sign(NamedTuple):
    """It differs once a tensor or an array has changed."""

    form: tuple[Any, ...]
    address: int
    digests: tuple[int, ...]  # A large one has one for each chunk.
    version: int = 0  # A GPU's checksum is a weak one, and this backs it up.


class Span(NamedTuple):
    device: str
    start: int
    end: int


def is_strided(value: Any) -> bool:
    """Whether its values lie in memory as they are, so that its address and strides describe it."""
    if isinstance(value, np.ndarray):
        return not value.dtype.hasobject
    is_dense = value.layout == torch.strided and not (is_lazy(value) or value.is_meta)
    has_own_ops = type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return is_dense and not (has_own_ops or value.is_conj() or value.is_neg())


def is_read_only_map(array: Any) -> bool:
    base = array
    while isinstance(base, np.ndarray):
        base = base.base
    return isinstance(base, mmap.mmap) and not array.flags.writeable


def form_of(value: Any) -> tuple[Any, ...]:
    if isinstance(value, np.ndarray):
        return str(value.dtype), value.shape
    shape = None if is_lazy(value) else tuple(value.shape)
    return str(value.dtype), shape, value.requires_grad, value.device.type


def address_of(value: Any) -> int:
    if isinstance(value, np.ndarray):
        return int(value.ctypes.data)
    return int(value.data_ptr()) if is_strided(value) else 0


def has_moved(value: Any, first: Sign) -> bool:
    """Whether a tensor has been given other memory, as by `tensor.data = other`."""
    dtype, shape, _, device = form_of(value)
    return (dtype, shape, device, address_of(value)) != (
        *first.form[:2],
        first.form[3],
        first.address,
    )


def sign_of(value: Any) -> Sign:
    form, address = form_of(value), address_of(value)
    if is_chunked(value):
        digests = (xxhash.xxh3_64_intdigest(chunk.numpy().data) for chunk in chunks_of(value))
        return Sign(form, address, tuple(digests))
    if isinstance(value, np.ndarray):
        return Sign(form, address, (0 if is_read_only_map(value) else array_digest(value),))
    return Sign(form, address, (checksum([value]),), 0 if value.is_cpu else version_of(value))


def is_small_and_same(tensor: torch.Tensor, first: Sign) -> bool:
    """Return what comparing the signs would, with few calls. It is False if that would be slow."""
    if not first.address or tensor.requires_grad or first.form[2:] != (False, "cpu"):
        return False
    is_in_place = (tensor.data_ptr(), tensor.shape) == (first.address, first.form[1])
    if not (is_in_place and tensor.nbytes <= _INLINE_BYTES and tensor.is_contiguous()):
        return False
    # `checksum` begins with its labels.
    digest = xxhash.xxh3_64_intdigest(b"None" + ctypes.string_at(first.address, tensor.nbytes))
    return (digest,) == first.digests and str(tensor.dtype) == first.form[0]


def array_digest(array: Any) -> int:
    digest = xxhash.xxh3_64()
    rows = np.atleast_1d(np.asarray(array))
    step = max(len(rows) * CHUNK_BYTES // max(rows.nbytes, 1), 1)
    for start in range(0, len(rows), step):
        digest.update(np.ascontiguousarray(rows[start : start + step]).view(np.uint8).data)
    return digest.intdigest()


def is_chunked(value: Any) -> bool:
    """Of a large one, such as a replay buffer, only the chunks that have changed are saved."""
    if not is_strided(value) or value.nbytes < _CHUNKED_FROM:
        return False
    span = span_of(value)
    is_map = isinstance(value, np.ndarray) and is_read_only_map(value)
    return span.device == "cpu" and span.end - span.start == value.nbytes and not is_map


def chunks_of(value: Any) -> tuple[torch.Tensor, ...]:
    chunks: tuple[torch.Tensor, ...] = _bytes_in(span_of(value), value).split(CHUNK_BYTES)  # type: ignore[no-untyped-call]
    return chunks


def span_of(value: Any) -> Span:
    """Return the addresses from its first byte to its last."""
    start = end = address_of(value)
    if isinstance(value, np.ndarray):
        device, size, strides = "cpu", value.itemsize, value.strides
    else:
        device, size = "cpu" if value.is_cpu else str(value.device), value.element_size()
        strides = tuple(stride * size for stride in value.stride())
    if 0 in value.shape:
        return Span(device, 0, 0)
    for length, stride in zip(value.shape, strides, strict=True):
        start += min((length - 1) * stride, 0)
        end += max((length - 1) * stride, 0)
    return Span(device, start, end + size)


class MemoryMap:
    """Save new tensors and arrays as views, so that those which share memory still do."""

    def __init__(self) -> None:
        self._values: list[Any] = []
        self._starts: list[int] = []

    def may_lie_in(self, address: int, size: int) -> bool:
        """Call this only from within `describe`. It spares that most of the known tensors."""
        return bisect_left(self._starts, address) < bisect_left(self._starts, address + size)

    def add(self, value: Any) -> int:
        self._values.append(value)
        return len(self._values) - 1

    def describe(self, known: Iterable[tuple[str, Any]]) -> dict[str, Any]:
        """A place is a region's number or the path of a `known` value, and an offset in that."""
        spans = list(map(span_of, self._values))
        self._starts = sorted(span.start for span in spans)
        owners = _outermost(known) if spans else []
        starts = [span[:2] for span, _, _ in owners]
        places: list[Any] = [None] * len(spans)
        regions: list[tuple[Span, Any]] = []
        for index in sorted(range(len(spans)), key=spans.__getitem__):
            span, value = spans[index], self._values[index]
            address = address_of(value) if span.end else 0
            at = bisect_right(starts, span[:2]) - 1
            if at >= 0 and owners[at][0].device == span.device and span.end <= owners[at][0].end:
                places[index] = owners[at][1], address - owners[at][2]
                continue
            last = regions[-1][0] if regions else None
            if last and last.device == span.device and span.start < last.end:
                regions[-1] = last._replace(end=max(last.end, span.end)), regions[-1][1]
            else:
                regions.append((span, value))
            places[index] = len(regions) - 1, address - regions[-1][0].start
        return {"places": places, "regions": [_described(*region) for region in regions]}


class RestoredMemory:
    def __init__(self, saved: dict[str, Any], known: Callable[[str], Any]) -> None:
        self._places, self._regions, self._known = saved["places"], saved["regions"], known
        self._made: dict[int, torch.Tensor] = {}
        self._users = [0] * len(self._regions)
        for source, _ in self._places:
            if isinstance(source, int):
                self._users[source] += 1

    def is_shared(self, number: int) -> bool:
        source, _ = self._places[number]
        return isinstance(source, str) or self._users[source] > 1

    def tensor(self, number: int, dtype: torch.dtype, shape: Any, stride: Any) -> torch.Tensor:
        memory, offset = self._memory_at(number)
        offset += int(memory.storage_offset())
        empty = torch.empty(0, dtype=dtype, device=memory.device)
        return empty.set_(memory.untyped_storage(), offset // dtype.itemsize, shape, stride)

    def array(self, number: int, dtype: Any, shape: Any, strides: Any) -> Any:
        memory, offset = self._memory_at(number)
        return np.ndarray(shape, dtype, memory.numpy(), offset, strides)

    def _memory_at(self, number: int) -> tuple[torch.Tensor, int]:
        source, offset = self._places[number]
        if isinstance(source, str):
            owner = self._known(source)
            span = span_of(owner)
            return _bytes_in(span, owner), offset + address_of(owner) - span.start
        device, gap, data = self._regions[source]
        if source not in self._made:
            size = gap + len(data)
            self._made[source] = torch.empty(size, dtype=torch.uint8, device=own_device(device))
            if len(data):
                is_inline = isinstance(data, bytes)
                stored = torch.frombuffer(bytearray(data), dtype=torch.uint8) if is_inline else data
                self._made[source][gap:] = stored
        return self._made[source], gap + offset


def local_values(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor that a checkpoint can hold, with this rank's values."""
    local = local_part(tensor.detach())
    return local.as_subclass(torch.Tensor) if is_strided(local) else local.resolve_conj()


def _outermost(known: Iterable[tuple[str, Any]]) -> list[tuple[Span, str, int]]:
    """Return the spans that have no gaps and lie in no other, each with its path and address."""

    def whole() -> Iterator[tuple[Span, str, int]]:
        for path, value in known:
            if is_strided(value) and (span := span_of(value)).end - span.start == value.nbytes > 0:
                yield span, path, address_of(value)

    found: list[tuple[Span, str, int]] = []
    for entry in sorted(whole(), key=lambda entry: (*entry[0][:2], -entry[0].end)):
        span = entry[0]
        if not (found and found[-1][0].device == span.device and span.end <= found[-1][0].end):
            found.append(entry)
    return found


def _described(span: Span, owner: Any) -> list[Any]:
    size = span.end - span.start
    is_inline = size == 0 or (span.device == "cpu" and size <= _INLINE_BYTES)
    data = ctypes.string_at(span.start, size) if is_inline else _bytes_in(span, owner)
    return [span.device.partition(":")[0], span.start % _ALIGNMENT, data]


def _bytes_in(span: Span, owner: Any) -> torch.Tensor:
    """Return a view of the span, which keeps its `owner` alive."""
    if isinstance(owner, torch.Tensor):
        storage = owner.untyped_storage()
        first = span.start - storage.data_ptr()
        if span.end <= storage.data_ptr() + storage.nbytes():
            whole = torch.empty(0, dtype=torch.uint8, device=owner.device).set_(storage)
            return whole[first : first + span.end - span.start]
    buffer: Any = (ctypes.c_char * (span.end - span.start)).from_address(span.start)
    buffer.owner = owner
    return torch.frombuffer(buffer, dtype=torch.uint8)
