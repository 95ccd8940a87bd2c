"""The state that a loader's samplers and data set keep to themselves: counters and weights."""

from __future__ import annotations

import logging
import math
import reprlib
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from resil.checkpoint._state.data.reachable import Generators
from resil.checkpoint._state.packing import pack, unpack
from resil.checkpoint._state.tree import bytes_of
from resil.core import UsageError

_log = logging.getLogger("resil.checkpoint")

_MOST_COMPARED = 1 << 15  # Of a longer array or list, only some values are compared.
_FINGERPRINTED = 64
_ARRAYS = (np.ndarray, torch.Tensor)
_SCALARS = (bool, int, float, str, type(None))
_SEQUENCES = (list, tuple, dict, np.ndarray, torch.Tensor)
_ABRIDGED = reprlib.Repr()
_ABRIDGED.maxlist = _ABRIDGED.maxtuple = _ABRIDGED.maxdict = 16
_ABRIDGED.maxlevel, _ABRIDGED.maxother = 2, 1000

_ROOTS = ("sampler", "batch_sampler", "sampler.sampler", "batch_sampler.sampler")

Outlines = Mapping[tuple[str, str], object]


class SamplerState:
    """An attribute counts as state once it has changed, so the script's own settings still hold."""

    def __init__(self, loader: Any) -> None:
        roots = {"sampler": loader.sampler, "batch_sampler": loader.batch_sampler}
        others = {"generator": loader.generator, "collate_fn": loader.collate_fn}
        self.generators = Generators({**roots, **others, "dataset": loader.dataset})
        self._owners = dict(_with_inner_ones({**roots, "dataset": loader.dataset}))
        self._is_stream = isinstance(loader.dataset, IterableDataset)
        self._first = self.outlines()

    def outlines(self, kinds: tuple[type, ...] = (object,)) -> Outlines:
        found = self._attributes()
        return {where: _outline(value) for where, value in found if isinstance(value, kinds)}

    def array_outlines(self) -> Outlines:
        """A loop may change a sampler's weights in the middle of a pass."""
        return {
            where: outline
            for where, outline in self.outlines(_ARRAYS).items()
            if where[0] in _ROOTS
        }

    def changes(self, since: Outlines | None = None, *, only_those: bool = False) -> list[Any]:
        """A seed always counts, because a script that sets none gets another at each start."""
        found, earlier = [], self._first if since is None else since
        for where, value in self._attributes():
            if only_those and where not in earlier:
                continue
            is_seed = since is None and "seed" in where[1] and not self._is_map_style(where[0])
            if is_seed or earlier.get(where) != _outline(value):
                with suppress(UsageError):  # The check of the next replay shows if it mattered.
                    found.append((*where, pack(value)))
        return found

    def changed_in_the_data_set(self, since: Outlines) -> str | None:
        changed = (where for where, now in self.outlines().items() if since.get(where) != now)
        return next((".".join(where) for where in changed if where[0].startswith("dataset")), None)

    def fingerprints(self, *, thoroughly: bool) -> dict[str, int | None]:
        """Describe what is not saved, or not for certain, so that a resume can compare it."""
        found: dict[str, int | None] = {}
        for path, owner in self._owners.items():
            if path in _ROOTS and hasattr(owner, "state_dict"):
                with suppress(Exception):  # Some can be asked only in the middle of a pass.
                    found[f"{path}.state_dict()"] = digest_of(owner.state_dict())
            for name, value in vars(owner).items():
                if not _is_a_row(value) or name in ("dataset", "data_source"):
                    continue
                label = f"{path}.{name}, of {len(value):,} items,"
                if self._is_map_style(path):
                    some = value[:: len(value) // _FINGERPRINTED + 1]
                    found[label] = digest_of(_gist(some if type(some) is list else some.tolist()))
                elif thoroughly and path in _ROOTS and len(value) > _MOST_COMPARED:
                    found[label] = digest_of(value)
        return found

    def compare(self, saved: Mapping[str, int | None], *, thoroughly: bool) -> None:
        for label, now in self.fingerprints(thoroughly=thoroughly).items():
            if saved.get(label, now) != now:
                warn_once(
                    f"the loader's {label} differs from that of the saved run, so other batches "
                    "may follow; seed what makes it, or put it in the Checkpointer's state"
                )

    def set_attributes(self, changes: list[Any]) -> None:
        for path, name, packed in changes:
            if path in self._owners:
                _assign(vars(self._owners[path]), name, unpack(packed))

    def moment(self, *, with_attributes: bool = True) -> dict[str, Any]:
        return {**self.generators.states(), "attributes": self.changes() if with_attributes else []}

    def go_back_to(self, moment: Mapping[str, Any]) -> None:
        self.set_attributes(moment["attributes"])
        self.generators.set_states(moment)

    def _attributes(self) -> Iterator[tuple[tuple[str, str], Any]]:
        for path, owner in self._owners.items():
            for name, value in vars(owner).items():
                is_data = name in ("dataset", "data_source") or self._is_map_style(path)
                if type(value) in _SCALARS or (not is_data and isinstance(value, _SEQUENCES)):
                    yield (path, name), value

    def _is_map_style(self, path: str) -> bool:
        return path.startswith("dataset") and not self._is_stream


def digest_of(value: object) -> int | None:
    """Return None for a batch or an index that is made of objects of the script's own."""
    try:
        return zlib.crc32(pack(value))
    except UsageError:
        return None


@cache
def warn_once(message: str) -> None:
    _log.warning("%s", message)


def _outline(value: Any) -> object:
    """Return what is quick to get, and differs once the value has changed."""
    if type(value) in _SCALARS:
        return repr(value)
    if isinstance(value, _ARRAYS) and value.ndim:
        some = value[:: len(value) * math.prod(value.shape[1:]) // _MOST_COMPARED + 1]
        if isinstance(some, np.ndarray):
            return value.shape, zlib.crc32(some.tobytes())
        if some.is_cpu and some.layout == torch.strided and not some.is_inference():
            return value.shape, zlib.crc32(bytes_of(some)), len(some) < len(value) and some._version  # noqa: SLF001 - torch has no public count of changes
    if isinstance(value, list | tuple) and len(value) <= _MOST_COMPARED:
        with suppress(TypeError):
            return hash(tuple(value))
    return _ABRIDGED.repr(value)


def _is_a_row(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.ndim == 1 and value.is_cpu and value.layout == torch.strided
    return type(value) is list or (isinstance(value, np.ndarray) and value.ndim == 1)


def _gist(item: object) -> object:
    """Only the end of a string counts, as a path may begin otherwise on another machine."""
    if isinstance(item, str | PurePath):
        return str(item)[-12:]
    if isinstance(item, list | tuple | dict):
        values = item.values() if isinstance(item, dict) else item
        return list(map(_gist, islice(values, _FINGERPRINTED)))
    return item if type(item) in _SCALARS else None


def _with_inner_ones(roots: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    queue, seen = deque(roots.items()), set[int]()
    while queue:
        path, owner = queue.popleft()
        if id(owner) not in seen and hasattr(owner, "__dict__"):
            seen.add(id(owner))
            yield path, owner
            inner = ("dataset",) if path.startswith("dataset") else ("sampler", "batch_sampler")
            queue.extend((f"{path}.{name}", vars(owner).get(name)) for name in inner)


def _assign(attributes: dict[str, Any], name: str, value: Any) -> None:
    """Assign in place where possible, as a worker or another object may share the old value."""
    old = attributes.get(name)
    if isinstance(old, list) and isinstance(value, list):
        old[:] = value
    elif isinstance(old, torch.Tensor) and getattr(value, "shape", None) == old.shape:
        old.copy_(value)
    else:
        attributes[name] = value
