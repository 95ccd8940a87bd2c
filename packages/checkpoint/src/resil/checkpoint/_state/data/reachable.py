"""Find the random generators that a data set, a sampler or a `collate_fn` can draw from."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch.utils.data import Dataset

from resil.checkpoint._state import generators

_DEEPEST, _MOST_OBJECTS, _LONGEST_LIST = 6, 2000, 64
_SCALARS = (bool, int, float, str, type(None))
_CALLED_BY_LOADERS = ("__getitem__", "__getitems__", "__iter__", "__call__", "forward")


class Generators:
    """The global generators, and those that can be reached from some objects, by their paths."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        self._roots = roots
        self.own: dict[str, Any] = {}
        self.search()

    def search(self) -> None:
        queue, seen = deque((name, root, 0) for name, root in self._roots.items()), set[int]()
        self.own = {}
        while queue and len(seen) < _MOST_OBJECTS:
            path, value, depth = queue.popleft()
            if id(value) in seen or type(value) in _SCALARS:
                continue
            seen.add(id(value))
            if generators.is_generator(value):
                self.own[path] = value
            elif (below := depth + (type(value) not in (list, tuple))) <= _DEEPEST:
                queue.extend((f"{path}.{key}", child, below) for key, child in _inside(value))

    def own_states(self) -> dict[str, Any]:
        return {path: generators.state_of(generator) for path, generator in self.own.items()}

    def set_own_states(self, states: Mapping[str, Any]) -> None:
        for path in states.keys() & self.own.keys():
            generators.set_state(self.own[path], states[path])

    def states(self) -> dict[str, Any]:
        return storable_states(self.native_states())

    def native_states(self) -> dict[str, Any]:
        """These are quick enough to read before every batch, but need `storable_states` later."""
        own = {path: generators.native_state_of(generator) for path, generator in self.own.items()}
        return {"global": generators.native_global_states(), "own": own}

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


def storable_states(states: Mapping[str, Any]) -> dict[str, Any]:
    return {
        group: {name: generators.storable(state) for name, state in members.items()}
        for group, members in states.items()
    }


def _inside(value: object) -> list[tuple[object, object]]:
    if type(value) in (list, tuple, dict):
        items: Any = value
        pairs = items.items() if isinstance(items, dict) else enumerate(items)
        is_data = len(items) > _LONGEST_LIST and not isinstance(next(iter(pairs))[1], Dataset)
        return [] if is_data else list(items.items() if type(items) is dict else enumerate(items))
    if isinstance(value, partial):
        return [("func", value.func), ("args", value.args), ("keywords", value.keywords)]
    if isinstance(value, MethodType):
        return [("__self__", value.__self__), *_used_by(value.__func__, type(value.__self__))]
    if isinstance(value, FunctionType):
        return [*vars(value).items(), *_used_by(value, object)]
    if issubclass(type(value), ModuleType | type | torch.Tensor):
        return []
    methods = (getattr(type(value), name, None) for name in _CALLED_BY_LOADERS)
    used = (pair for method in methods for pair in _used_by(method, type(value)))
    return [*getattr(value, "__dict__", {}).items(), *used]


def _used_by(function: object, owner: type) -> Iterator[tuple[str, object]]:
    """Yield what a function names outside itself: in its class, its module or its closure."""
    if not isinstance(function, FunctionType) or f"{function.__module__}".startswith("torch."):
        return
    found: dict[str, object] = {}
    for name in _names_in(function.__code__):
        found[name] = inspect.getattr_static(owner, name, function.__globals__.get(name))
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            found[name] = cell.cell_contents
    for name, value in found.items():
        is_imported = isinstance(value, FunctionType) and value.__module__ != function.__module__
        if generators.is_generator(value) or (callable(value) and not is_imported):
            yield f"{function.__name__}.{name}", value


def _names_in(code: CodeType) -> list[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for nested in inner for name in _names_in(nested))]
