"""Compare, copy and refill the values that a stream or a sampler draws from."""

from __future__ import annotations

import copy
from collections import OrderedDict, deque
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, IterableDataset

from resil.checkpoint._state.data.outlines import outline_of
from resil.checkpoint._state.data.reachable import SCALARS
from resil.checkpoint._state.data.records import is_the_scripts

CONTAINERS = (list, deque, OrderedDict, dict, set, tuple)
ARRAYS = (np.ndarray, torch.Tensor)
_SHORT = 64  # A longer container's items are samples, which are watched and not copied.
_DEEPEST = 6


def is_a_value(value: object) -> bool:
    if type(value) is torch.Tensor:
        return value.is_cpu and value.layout == torch.strided and not value.requires_grad
    return type(value) in (*SCALARS, np.ndarray) or isinstance(value, (*CONTAINERS, np.generic))


def holds_values(value: Any) -> bool:
    """Whether it is an object of the script's own whose attributes nothing else saves."""
    kind: Any = type(value)
    is_map_style = issubclass(kind, Dataset) and not issubclass(kind, IterableDataset)
    is_saved_elsewhere = is_map_style or issubclass(kind, nn.Module | Optimizer | DataLoader)
    return is_the_scripts(kind) and hasattr(value, "__dict__") and not is_saved_elsewhere


def outline(value: Any, depth: int = 0) -> object:
    """Return what `are_alike` compares. A list in it has objects whose insides are not seen."""
    if isinstance(value, CONTAINERS):
        items = _items_of(value)
        if len(items) > _SHORT or depth == _DEEPEST:
            return items
        return tuple(outline(item, depth + 1) for item in items)
    if is_a_value(value):
        return repr(value) if isinstance(value, np.generic) else outline_of(value)
    return outline(vars(value), depth) if holds_values(value) else [value]


def are_alike(then: object, now: object) -> bool:
    try:
        return then == now  # This goes by identity first, at the speed of C.
    except (ValueError, RuntimeError):  # An array has taken another's place.
        return False


def glance_at(value: Any) -> object:
    """It is quick, and sees most changes."""
    if not isinstance(value, CONTAINERS):
        return repr(value) if type(value) in SCALARS else id(value)
    base = _base_of(value)
    if (length := base.__len__(value)) <= _SHORT:
        return id(value), *map(id, _items_of(value))
    return id(value), length, id(next(base.__iter__(value)))


def copy_of(value: Any, depth: int = 0) -> Any:
    """Copy as much as `outline` sees."""
    if isinstance(value, CONTAINERS):
        items = _items_of(value)
        if len(items) <= _SHORT and depth < _DEEPEST:
            items = [copy_of(item, depth + 1) for item in items]
        return _made_like(value, items)
    if isinstance(value, ARRAYS) and is_a_value(value):
        return value.clone() if isinstance(value, torch.Tensor) else value.copy()
    if holds_values(value):
        twin = copy.copy(value)
        vars(twin).update(copy_of(vars(value), depth))
        return twin
    return value


def shallow_copy_of(container: Any) -> Any:
    return _made_like(container, _items_of(container))


def fill(old: Any, value: Any) -> bool:
    """Give an object other contents in place, and return whether that could be done."""
    if isinstance(old, ARRAYS):
        fits = (type(old), old.shape) == (type(value), getattr(value, "shape", None))
        if fits:
            old[...] = value
        return fits
    if not (isinstance(old, CONTAINERS) and isinstance(old, _kind_of_copy(value))):
        return False
    if isinstance(old, tuple):
        pairs = zip(old, value, strict=False)
        is_filled = (fill(a, b) or are_alike(outline(a), outline(b)) for a, b in pairs)
        return len(old) == len(value) and all(is_filled)
    old.clear()
    if isinstance(old, dict):
        for key, item in value.items():  # A Counter's `update` would add.
            old[key] = item
    else:
        (old.update if isinstance(old, set) else old.extend)(value)
    return True


def _base_of(container: Any) -> Any:
    return next(kind for kind in CONTAINERS if isinstance(container, kind))


def _kind_of_copy(value: Any) -> Any:
    return dict if isinstance(value, dict) else type(value)


def _items_of(container: Any) -> list[Any]:
    """A dict's keys come before its values. A subclass's own methods might load something."""
    base = _base_of(container)
    if isinstance(container, dict):
        return [*base.keys(container), *base.values(container)]
    return [*base.__iter__(container)]


def _made_like(container: Any, items: list[Any]) -> Any:
    if isinstance(container, dict):
        return dict(zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True))
    if isinstance(container, deque):
        return deque(items, container.maxlen)
    if isinstance(container, tuple):
        is_named = hasattr(container, "_fields")
        return tuple.__new__(type(container), items) if is_named else tuple(items)
    return set(items) if isinstance(container, set) else items
