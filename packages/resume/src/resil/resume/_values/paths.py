"""A path names an object by the way that leads to it, as in `main.trainer.history.3`."""

from __future__ import annotations

import datetime
import pathlib
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from resil.resume._values.attributes import attributes_of, has_items, items_of, keys_of
from resil.resume._values.inert import is_inert
from resil.resume._values.kinds import kind_of
from resil.resume._values.plain import LONG, SCALARS, containers_in
from resil.resume._values.scopes import UNBOUND

MODULE, TRACKED = "module ", "tracked "  # The roots that are no variables begin with these.
LIBRARIES = "the libraries"
LEAST_ADDRESS = 1 << 24  # A larger int may be the id of an object, and so differ between starts.
_PLAIN_VALUES = (np.generic, pathlib.PurePath, torch.dtype, torch.device, range, datetime.date)


def is_plain_value(value: Any) -> bool:
    """Whether it is as good as a scalar, and needs no name."""
    kind = type(value)
    if kind is tuple:
        return len(value) <= LONG and SCALARS.issuperset(map(type, value))
    return issubclass(kind, _PLAIN_VALUES)


def name_of_item(key: Any, index: int) -> str:
    is_stable = type(key) in SCALARS and not (type(key) is int and key >= LEAST_ADDRESS)
    return str(key if is_stable else index)


def children_of(value: Any) -> dict[str, Any]:
    """Return what a live object holds, by the names that paths give them."""
    if kind_of(value) == "outside":
        return attributes_of(value)
    if kind_of(value) not in ("object", "tuple", "loader"):
        return {}
    items = items_of(value) if has_items(value) else []
    keys = keys_of(value) or range(len(items))
    named = {
        name_of_item(key, i): item for i, (key, item) in enumerate(zip(keys, items, strict=True))
    }
    return named | attributes_of(value)


def find(path: str, roots: Mapping[str, Any], children: Callable[[Any], Mapping[str, Any]]) -> Any:
    """Return UNBOUND if the path leads nowhere. Those of version 1 have no prefixes."""
    found = (_follow(prefix + path, roots, children) for prefix in ("", TRACKED, MODULE))
    return next((value for value in found if value is not UNBOUND), UNBOUND)


def _follow(
    path: str, start: Mapping[str, Any], children: Callable[[Any], Mapping[str, Any]]
) -> Any:
    """A name in a path may have dots of its own."""
    if path in start:
        return start[path]
    for cut in (index for index, letter in enumerate(path) if letter == "."):
        if path[:cut] in start:
            found = _follow(path[cut + 1 :], children(start[path[:cut]]), children)
            if found is not UNBOUND:
                return found
    return UNBOUND


def objects_from(roots: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each object outside plain data, nearest first and under its shortest path."""
    queue, seen = deque(roots.items()), {id(sys.modules["__main__"]): None}
    while queue:
        path, value = queue.popleft()
        if id(value) in seen or kind_of(value) not in ("object", "tuple", "loader"):
            continue
        seen[id(value)] = value
        yield path, value
        is_long = has_items(value) and len(items := items_of(value)) > LONG
        if not isinstance(value, set | frozenset) and not (
            is_long and containers_in(items) is not None
        ):
            found = children_of(value).items()
            queue.extend(
                (f"{path}.{n}", child)
                for n, child in found
                if type(child) not in SCALARS and not is_inert(child)
            )
