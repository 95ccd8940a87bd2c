"""The variables that a stream or a sampler can reach, and which of them have just changed."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from itertools import compress
from operator import is_not
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from resil.checkpoint._state.data import copies
from resil.checkpoint._state.data.copies import ARRAYS, CONTAINERS


class Place(NamedTuple):
    holder: dict[str, Any]
    name: str
    is_direct: bool  # `SamplerState` has its value between passes.
    is_a_source: bool  # Otherwise it only leads to sources, or is a sampler's own.

    @property
    def value(self) -> Any:
        return self.holder[self.name]


def places_in(roots: Mapping[str, object]) -> Iterator[tuple[str, Place]]:
    queue, seen = deque(roots.items()), set[int]()
    while queue:
        path, owner = queue.popleft()
        if id(owner) in seen:
            continue
        seen.add(id(owner))
        for holder, name in _variables_of(owner, is_a_root=path in roots):
            value = holder[name]
            if is_an_owner := _is_an_owner(value):
                queue.append((f"{path}.{name}", value))
            is_direct = path in roots and holder is vars(owner)
            is_direct &= not isinstance(value, deque | set)
            is_a_source = not is_an_owner and (not is_direct or isinstance(owner, IterableDataset))
            yield f"{path}.{name}", Place(holder, name, is_direct, is_a_source)


class Glances:
    """This looks before and after every batch, so what has not moved is passed over in C."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        self._roots = roots
        self._glances: dict[str, object] = {}
        self.search()

    def search(self) -> set[str]:
        """Find the places anew, and return the paths of what looks changed."""
        places = dict(places_in(self._roots))
        self._paths = list(places)
        self._holders = [place.holder for place in places.values()]
        self._names = [place.name for place in places.values()]
        self._values = [place.value for place in places.values()]
        owners = [*self._roots.values(), *filter(_is_an_owner, self._values)]
        self._namespaces = list(map(vars, owners))
        self._sizes = list(map(len, self._namespaces))
        self._containers = {i for i, value in enumerate(self._values) if _is_mutable(value)}
        return self._differing(set(range(len(places))))

    def changes(self) -> set[str]:
        """Return the paths of what looks changed since the last call."""
        before, self._values = self._values, list(map(dict.get, self._holders, self._names))
        moved = set(compress(range(len(before)), map(is_not, before, self._values)))
        has_other_owners = any(
            _is_an_owner(before[i]) or _is_an_owner(self._values[i]) for i in moved
        )
        if has_other_owners or self._sizes != list(map(len, self._namespaces)):
            return self.search()
        self._containers.update(i for i in moved if _is_mutable(self._values[i]))
        return self._differing(moved | self._containers)

    def _differing(self, indices: set[int]) -> set[str]:
        now = {self._paths[i]: copies.glance_at(self._values[i]) for i in indices}
        changed = {path for path, glance in now.items() if self._glances.get(path) != glance}
        self._glances |= now
        return changed


def _is_an_owner(value: object) -> bool:
    return copies.holds_values(value) and not isinstance(value, CONTAINERS)


def _is_mutable(value: object) -> bool:
    return isinstance(value, CONTAINERS) and not isinstance(value, tuple)


def _variables_of(owner: Any, *, is_a_root: bool) -> Iterator[tuple[dict[str, Any], str]]:
    """Those of a stream or a sampler include the global objects that it names."""
    yield from ((vars(owner), name) for name in list(vars(owner)))
    iterate: Any = getattr(type(owner), "__iter__", None) if is_a_root else None
    for name in getattr(getattr(iterate, "__code__", None), "co_names", ()):
        value = iterate.__globals__.get(name)
        is_a_source = isinstance(value, (*CONTAINERS, *ARRAYS)) or copies.holds_values(value)
        if is_a_source and name not in vars(owner):
            yield iterate.__globals__, name
