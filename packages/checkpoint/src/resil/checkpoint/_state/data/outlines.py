"""Tell whether a value has changed, by all of its contents."""

from __future__ import annotations

import ctypes
import gc
import marshal
import mmap
from contextlib import suppress
from operator import itemgetter
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
import xxhash

from resil.checkpoint._state.checksums import checksum
from resil.checkpoint._state.data.reachable import SCALARS

_MARSHAL_VERSION = 2  # Later ones give other bytes if equal items are the same object.
_CONTAINERS, _DEEPEST = (list, tuple, dict), 32


def is_a_row(value: object) -> bool:
    """Whether it may have one item for each sample.

    What lies in a file or in shared memory does not count. It is input, or the workers' cache.
    """
    if isinstance(value, torch.Tensor):
        is_dense = value.ndim == 1 and value.is_cpu and value.layout == torch.strided
        return is_dense and not value.is_shared()  # type: ignore[no-untyped-call]
    if type(value) is np.ndarray and value.ndim == 1:
        owner: object = value
        while isinstance(owner, np.ndarray):
            owner = owner.base
        return not isinstance(owner, memoryview | mmap.mmap | ctypes.Array)
    return type(value) is list


def outline_of(value: Any, *, is_data: bool = False) -> object:
    """Return what differs once the value has changed. It holds only within this process.

    If it `is_data`, its items may be the samples themselves, so only a new item is a change.
    """
    if type(value) in SCALARS:
        return repr(value)
    if isinstance(value, torch.Tensor):
        return value.shape, checksum([value])
    if isinstance(value, np.ndarray):
        if not value.flags.writeable:
            return id(value)
        if value.dtype.hasobject:
            return outline_of(value.ravel().tolist(), is_data=is_data)
        return value.shape, xxhash.xxh3_64_intdigest(value.ravel().view(np.uint8).data)
    if not isinstance(value, _CONTAINERS):
        return id(value)
    items = (*value, *value.values()) if isinstance(value, dict) else tuple(value)
    if is_data and items and type(items[0]) not in SCALARS:
        with suppress(TypeError):
            return hash(items)
        return hash(tuple(map(id, items)))
    if (digest := digest_of_plain_data(items)) is not None:
        return digest
    if _has_a_cycle(items):
        return hash(tuple(map(id, items)))
    return tuple(outline_of(item, is_data=True) for item in items)


def digest_of_plain_data(items: Any) -> int | None:
    """Return None unless marshal can read them, which knows only Python's own types and arrays."""
    if not _has_a_cycle(items):
        with suppress(ValueError):
            return xxhash.xxh3_64_intdigest(marshal.dumps(items, _MARSHAL_VERSION))
    return None


def _has_a_cycle(items: object) -> bool:
    """A tree whose nodes know their parents has one. marshal would fill all memory with it."""
    level = [items]
    for _ in range(_DEEPEST):
        inside = filter(gc.is_tracked, gc.get_referents(*level))
        level = [*{id(one): one for one in inside if isinstance(one, _CONTAINERS)}.values()]
        if not level:
            return False
    return True


def fingerprint_of(row: Any) -> int:
    """Return what is the same in every process that has the same samples in the same order."""
    if isinstance(row, torch.Tensor):
        return checksum([row])
    if isinstance(row, np.ndarray) and row.dtype.kind in "biufc":
        return xxhash.xxh3_64_intdigest(row.ravel().view(np.uint8).data)
    return _fingerprint_of_items(row if isinstance(row, list) else row.tolist())


def _fingerprint_of_items(items: list[Any]) -> int:
    """The first two branches only spare the commonest lists a call of `_gist` for each item."""
    kinds = set(map(type, items))
    if kinds == {tuple} and len(lengths := set(map(len, items))) == 1:
        columns = (list(map(itemgetter(index), items)) for index in range(lengths.pop()))
        items = list(map(_fingerprint_of_items, columns))
    elif kinds == {str}:
        items = [item.rpartition("/")[2] for item in items]
    elif not kinds <= {bool, int, float}:
        # Where the items lead back to each other, only what each holds itself is compared.
        depth = 1 if _has_a_cycle(items) else _DEEPEST
        items = [_gist(item, depth) for item in items]
    return xxhash.xxh3_64_intdigest(marshal.dumps(items, _MARSHAL_VERSION))


def _gist(item: object, depth: int) -> object:
    """Only the last part of a path counts, as the data may lie elsewhere on another machine."""
    if type(item) is str or isinstance(item, PurePath):
        return str(item).rpartition("/")[2]
    if type(item) in SCALARS:
        return item
    if isinstance(item, _CONTAINERS) and depth:
        inside = item.values() if isinstance(item, dict) else item
        return [_gist(one, depth - 1) for one in inside]
    return item.item() if isinstance(item, np.integer) else None
