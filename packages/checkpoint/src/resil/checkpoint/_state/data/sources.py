"""What a stream or a sampler draws from and the loop changes, as a replay buffer or priorities.

A pass can be drawn again only from the values that these had at its start. Afterwards they must be
as they were at the save. What only the loader itself changes, that very drawing changes again.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, IterableDataset

from resil.checkpoint._errors import UnsavableError
from resil.checkpoint._state.data.outlines import outline_of
from resil.checkpoint._state.data.reachable import SCALARS
from resil.checkpoint._state.data.records import flattened, is_the_scripts, rebuilt
from resil.checkpoint._state.packing import as_bytes, as_tensor, pack, unpack
from resil.core.ipc.remarks import log_once

_CONTAINERS = (list, deque, dict, set)
_ARRAYS = (np.ndarray, torch.Tensor)
_SHORT = 64  # A longer container's items are samples, which are replaced and not changed.


class _Place(NamedTuple):
    holder: dict[str, Any]
    name: str
    is_direct: bool  # `SamplerState` has its value between passes.


class Sources:
    def __init__(self, roots: Mapping[str, object], loader_name: str) -> None:
        self._roots = {path: root for path, root in roots.items() if _may_hold_values(root)}
        self._loader_name = loader_name
        self._first = self._at_start = self._outlines()
        self._start: dict[str, Any] = {}  # It has copies from the start of the pass.
        self._restored_start: dict[str, bytes] = {}
        self._before_rewind: dict[str, Any] = {}
        self._glance: dict[str, object] = {}
        self._glanced_after = 0
        self._by_the_loader: set[str] = set()
        self._by_the_loop: set[str] = set()

    def begin_pass(self) -> None:
        self._at_start, self._start = self._outlines(), {}
        for path, value in self._values().items():
            # An array that has never changed is data, and a resume finds it as it is now.
            is_as_built = _are_alike(self._first.get(path), self._at_start[path])
            if not (is_as_built and isinstance(value, _ARRAYS)):
                self._start[path] = _copy_of(value)
        self._glanced_after = 0
        self._changes()

    def watches(self, batches_done: int) -> bool:
        """Who changes what is seen at ever rarer pairs of batches."""
        return bool(self._roots) and (batches_done >> 1).bit_count() <= 1

    def before_batch(self, batches_done: int) -> None:
        changed = self._changes()
        if not batches_done:  # Only `iter` has run since the pass began.
            self._by_the_loader |= changed
        elif batches_done == self._glanced_after:
            self._by_the_loop |= changed

    def after_batch(self, batches_done: int) -> None:
        self._by_the_loader |= self._changes()
        self._glanced_after = batches_done

    def state(self, *, is_in_mid_pass: bool) -> torch.Tensor | None:
        now, saved = self._outlines(), {}
        # An object that has opened a file since, in the place of a None, must open it again.
        readers = {path.rpartition(".")[0] for path in self._first.keys() - now.keys()}
        for path, place in self._places():
            in_this_pass = is_in_mid_pass and not _are_alike(self._at_start.get(path), now[path])
            is_as_built = _are_alike(self._first.get(path), now[path])
            value = place.holder[place.name]
            if not in_this_pass and (place.is_direct or is_as_built):
                continue
            if path not in self._by_the_loader:
                saved[path] = self._entry(path, value, with_its_start=in_this_pass)
            elif path in self._by_the_loop:
                self._name(path, "the loader changes it too")
            elif not (place.is_direct or path.rpartition(".")[0] in readers):
                # Drawing the pass again moves it on. Anything more than numbers is a cache.
                value = self._start.get(path, ...) if in_this_pass else value
                if _is_numbers(value):
                    saved[path] = self._entry(path, value, with_its_start=False)
        return as_tensor(pack(saved)) if any(saved.values()) else None

    def _entry(self, path: str, value: Any, *, with_its_start: bool) -> dict[str, bytes | None]:
        try:
            entry: dict[str, bytes | None] = {"now": _packed(value)}
            if with_its_start:
                entry["start"] = _packed(self._start[path]) if path in self._start else None
        except (UnsavableError, RecursionError) as error:
            self._name(path, str(error))
            return {}
        return entry

    def load(self, state: torch.Tensor | None) -> None:
        saved, self._restored_start = {} if state is None else unpack(as_bytes(state)), {}
        for path, place in list(self._places()):
            if not (entry := saved.get(path)):
                continue
            try:
                present = _packed(place.holder[place.name])
            except UnsavableError:
                present = None
            if "start" in entry and (start := entry["start"] or present):
                self._restored_start[path] = start
            if present != entry["now"]:  # Otherwise its items stay the script's own objects.
                _assign(place, rebuilt(unpack(entry["now"])))

    def rewind(self) -> None:
        """Give them the values from the start of the restored pass, until `put_back`."""
        for path, place in list(self._places()):
            if path in self._restored_start:
                value = place.holder[place.name]
                self._before_rewind.setdefault(path, _copy_of(value, is_shallow=True))
                _assign(place, rebuilt(unpack(self._restored_start[path])))

    def put_back(self) -> None:
        for path, place in list(self._places()):
            if path in self._before_rewind:
                _assign(place, self._before_rewind[path])
        self._before_rewind, self._restored_start = {}, {}

    def _name(self, path: str, reason: str) -> None:
        log_once(
            f"{self._loader_name} can reach {path}, which the loop changes and its position cannot "
            f"keep, as {reason}. If its batches depend on that, a resume may go on with others"
        )

    def _places(self) -> Iterator[tuple[str, _Place]]:
        queue, seen = deque(self._roots.items()), set[int]()
        while queue:
            path, owner = queue.popleft()
            if id(owner) in seen:
                continue
            seen.add(id(owner))
            for holder, name in _variables_of(owner, is_a_root=path in self._roots):
                value = holder[name]
                if _is_a_value(value):
                    is_direct = path in self._roots and holder is vars(owner)
                    is_direct &= not isinstance(value, deque | set)
                    if not is_direct or isinstance(owner, IterableDataset):
                        yield f"{path}.{name}", _Place(holder, name, is_direct)
                elif _may_hold_values(value):
                    queue.append((f"{path}.{name}", value))

    def _values(self) -> dict[str, Any]:
        return {path: place.holder[place.name] for path, place in self._places()}

    def _outlines(self) -> dict[str, Any]:
        return {path: _outline_of(value) for path, value in self._values().items()}

    def _changes(self) -> set[str]:
        """Return the paths of what looks changed since the last call."""
        before, self._glance = self._glance, {p: _glance_at(v) for p, v in self._values().items()}
        return {path for path, glance in self._glance.items() if before.get(path) != glance}


def _variables_of(owner: Any, *, is_a_root: bool) -> Iterator[tuple[dict[str, Any], str]]:
    """Those of a stream or a sampler include the global containers that it names."""
    yield from ((vars(owner), name) for name in list(vars(owner)))
    iterate: Any = getattr(type(owner), "__iter__", None) if is_a_root else None
    for name in getattr(getattr(iterate, "__code__", None), "co_names", ()):
        if type(iterate.__globals__.get(name)) not in SCALARS and name not in vars(owner):
            yield iterate.__globals__, name


def _is_a_value(value: object) -> bool:
    if type(value) is torch.Tensor:
        return value.is_cpu and value.layout == torch.strided and not value.requires_grad
    return type(value) in (*SCALARS, np.ndarray) or isinstance(value, (*_CONTAINERS, np.generic))


def _is_numbers(value: object) -> bool:
    items = _items_of(value) if isinstance(value, _CONTAINERS) else [value]
    return set(map(type, items)) <= set(SCALARS)


def _may_hold_values(value: Any) -> bool:
    is_saved_elsewhere = isinstance(value, nn.Module | Optimizer | DataLoader) or (
        isinstance(value, Dataset) and not isinstance(value, IterableDataset)
    )
    kind: Any = type(value)
    return is_the_scripts(kind) and hasattr(value, "__dict__") and not is_saved_elsewhere


def _items_of(container: Any) -> list[Any]:
    """A subclass's own methods might load something."""
    base: Any = next(kind for kind in _CONTAINERS if isinstance(container, kind))
    return (
        [*dict.keys(container), *dict.values(container)]
        if base is dict
        else [*base.__iter__(container)]
    )


def _outline_of(value: Any) -> object:
    """That of a long container keeps its items alive, so that their ids stay theirs."""
    if not isinstance(value, _CONTAINERS):
        return repr(value) if isinstance(value, np.generic) else outline_of(value)
    items = _items_of(value)
    return items if len(items) > _SHORT else (*map(_outline_of_an_item, items),)


def _outline_of_an_item(item: Any) -> object:
    return _outline_of(item) if _is_a_value(item) else [item]


def _are_alike(then: Any, now: Any) -> bool:
    if type(then) is not type(now) or not isinstance(then, list | tuple):
        return bool(type(then) is type(now) and then == now)
    compare = is_ if type(then) is list else _are_alike
    return len(then) == len(now) and all(map(compare, then, now))


def _glance_at(value: Any) -> object:
    """It is quick, and sees most changes."""
    if not isinstance(value, _CONTAINERS):
        return repr(value) if type(value) in SCALARS else id(value)
    base: Any = next(kind for kind in _CONTAINERS if isinstance(value, kind))
    if (length := base.__len__(value)) <= _SHORT:
        return id(value), *map(id, _items_of(value))
    return id(value), length, id(next(base.__iter__(value)))


def _copy_of(value: Any, *, is_shallow: bool = False) -> Any:
    if isinstance(value, _ARRAYS):
        return value.clone() if isinstance(value, torch.Tensor) else value.copy()
    if not isinstance(value, _CONTAINERS):
        return value
    items = _items_of(value)
    if len(items) <= _SHORT and not is_shallow:
        items = [_copy_of(item) if _is_a_value(item) else item for item in items]
    if isinstance(value, dict):
        return dict(zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True))
    if isinstance(value, deque):
        return deque(items, value.maxlen)
    return set(items) if isinstance(value, set) else items


def _packed(value: Any) -> bytes:
    """The outermost container may be of a subclass, as it is filled in place."""
    is_a_container = isinstance(value, _CONTAINERS)
    return pack(flattened(_copy_of(value, is_shallow=True) if is_a_container else value))


def _assign(place: _Place, value: Any) -> None:
    """Assign in place where possible, as the script may hold the old value too."""
    old = place.holder[place.name]
    is_alike = type(old) is type(value) and getattr(old, "shape", 0) == getattr(value, "shape", 0)
    if isinstance(old, _ARRAYS) and is_alike:
        old[...] = value
    elif isinstance(value, _CONTAINERS) and isinstance(old, type(value)):
        old.clear()
        (old.update if isinstance(old, dict | set) else old.extend)(value)
    else:
        place.holder[place.name] = value
