"""The state that a loader's samplers and data set keep to themselves: generators and counters."""

from __future__ import annotations

import logging
import reprlib
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from resil.checkpoint._state import generators
from resil.checkpoint._state.packing import pack, unpack
from resil.core import UsageError

_log = logging.getLogger("resil.checkpoint")

_DEEPEST, _MOST_OBJECTS, _LONGEST_LIST = 6, 2000, 64
_SCALARS = (bool, int, float, str, type(None))
_SEQUENCES = (list, tuple, dict, np.ndarray, torch.Tensor)
_ABRIDGED = reprlib.Repr()
_ABRIDGED.maxlist = _ABRIDGED.maxtuple = _ABRIDGED.maxdict = 16
_ABRIDGED.maxlevel, _ABRIDGED.maxother = 2, 1000


class Generators:
    """The global generators, and those that can be reached from some objects, by their paths."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        self._roots = roots
        self.own: dict[str, Any] = {}
        self.search()

    def search(self) -> None:
        queue, seen = deque((name, each, 0) for name, each in self._roots.items()), set[int]()
        self.own = {}
        while queue and len(seen) < _MOST_OBJECTS:
            path, value, depth = queue.popleft()
            if id(value) in seen or type(value) in _SCALARS:
                continue
            seen.add(id(value))
            if generators.is_generator(value):
                self.own[path] = value
            elif depth < _DEEPEST:
                queue.extend((f"{path}.{key}", each, depth + 1) for key, each in _inside(value))

    def own_states(self) -> dict[str, Any]:
        return {path: generators.state_of(each) for path, each in self.own.items()}

    def set_own_states(self, states: Mapping[str, Any]) -> None:
        for path in states.keys() & self.own.keys():
            generators.set_state(self.own[path], states[path])

    def states(self) -> dict[str, Any]:
        return {"global": generators.global_states(), "own": self.own_states()}

    def set_states(self, states: Mapping[str, Any]) -> None:
        generators.set_global_states(states["global"])
        self.set_own_states(states["own"])

    @contextmanager
    def preserved(self) -> Iterator[None]:
        before = self.states()
        try:
            yield
        finally:
            self.set_states(before)


class Members:
    """An attribute counts as state once it has changed, so the script's own settings still hold."""

    def __init__(self, loader: Any) -> None:
        roots = {"sampler": loader.sampler, "batch_sampler": loader.batch_sampler}
        others = {"generator": loader.generator, "collate_fn": loader.collate_fn}
        self.generators = Generators({**roots, **others, "dataset": loader.dataset})
        if isinstance(loader.dataset, IterableDataset):
            roots["dataset"] = loader.dataset
        self._owners = dict(_with_inner_ones(roots))
        self._first = self.outlines()

    def outlines(self) -> dict[tuple[str, str], str]:
        return {where: _ABRIDGED.repr(value) for where, value in self._attributes()}

    def changes(self, since: Mapping[tuple[str, str], str] | None = None) -> list[Any]:
        """A seed always counts, because a script that sets none gets another at each start."""
        found = []
        for where, value in self._attributes():
            is_seed = since is None and "seed" in where[1]
            if is_seed or (since or self._first).get(where) != _ABRIDGED.repr(value):
                with suppress(UsageError):  # The check of the next replay shows if it mattered.
                    found.append((*where, pack(value)))
        return found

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
                is_data = name in ("dataset", "data_source")
                if not is_data and (type(value) in _SCALARS or isinstance(value, _SEQUENCES)):
                    yield (path, name), value


def digest_of(value: object) -> int | None:
    """Return None for a batch or an index that is made of objects of the script's own."""
    try:
        return zlib.crc32(pack(value))
    except UsageError:
        return None


@cache
def warn_once(message: str) -> None:
    _log.warning("%s", message)


def _inside(value: object) -> list[tuple[object, object]]:
    if type(value) in (list, tuple, dict):
        items: Any = value
        if len(items) > _LONGEST_LIST:  # This is data.
            return []
        return list(items.items() if isinstance(items, dict) else enumerate(items))
    if issubclass(type(value), ModuleType | type | torch.Tensor):
        return []
    return list(getattr(value, "__dict__", {}).items())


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
