"""Find the random generators that a data set, a sampler or a `collate_fn` can draw from."""

from __future__ import annotations

import gc
import inspect
import logging
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from itertools import compress
from types import CodeType, EllipsisType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from resil.checkpoint._state import generators

SCALARS = (bool, int, float, str, type(None))
GONE: EllipsisType = ...  # As an attribute's value, it means that there is no such attribute.
Scalars = dict[str, dict[str, Any]]  # The keys are an object's path, and then an attribute's name.
KnownData = set[tuple[str, int]]  # The containers with these paths and lengths hold only data.

_CONTAINERS = (list, tuple, deque, dict)
_LEAVES = (str, bytes, int, float, type(None), torch.Tensor, np.ndarray, np.generic)
_DEAD_ENDS = (*_LEAVES, ModuleType, type, logging.Logger)
_QUICKER_IN_BULK = 64  # A longer container is first looked through as a whole.
_CALLED_BY_LOADERS = ("__getitem__", "__getitems__", "__iter__", "__call__", "forward")


class Generators:
    """The global generators, and those that can be reached from some objects, by their paths."""

    def __init__(self, roots: Mapping[str, object], known_data: KnownData | None = None) -> None:
        """A forked worker should be given `known_data`, as it copies each page that it looks at."""
        self._roots = roots
        self.known_data = set() if known_data is None else known_data
        self.own: dict[str, Any] = {}
        self._attributes: dict[str, dict[str, Any]] = {}  # These are of the objects on the way.
        self.search()

    def search(self) -> None:
        queue, seen = deque(self._roots.items()), dict[int, object]()
        seen_classes: set[type] = set()
        self.own, self._attributes = {}, {}
        while queue:
            path, value = queue.popleft()
            kind = type(value)
            if id(value) in seen or issubclass(kind, _DEAD_ENDS) or _is_machinery(kind):
                continue
            seen[id(value)] = value
            if generators.is_generator(value):
                self.own[path] = value
                continue
            inside = self._items_of(path, value) + _inside(value, kind not in seen_classes)
            seen_classes.add(kind)
            queue.extend((f"{path}.{key}", child) for key, child in inside)
            if isinstance(attributes := getattr(value, "__dict__", None), dict):
                self._attributes[path] = attributes

    def has_gained_a_generator(self) -> bool:
        """Whether an object that the last search met has a new one. This is quicker than that."""
        held = [value for found in self._attributes.values() for value in list(found.values())]
        kinds, known = generators.generator_classes(), set(map(id, self.own.values()))
        candidates = (value for value in held if issubclass(type(value), kinds))
        return any(
            id(value) not in known and generators.is_generator(value) for value in candidates
        )

    def scalars(self, kinds: tuple[type, ...]) -> Scalars:
        """Return the attributes of those types, in all objects that the last search met."""
        return {
            path: {name: value for name, value in list(found.items()) if type(value) in kinds}
            for path, found in self._attributes.items()
        }

    def lists(self) -> dict[tuple[str, str], list[Any]]:
        """Return the attributes that are lists, by their objects' paths and their names."""
        found = self.scalars((list,))
        return {(path, name): value for path in found for name, value in found[path].items()}

    def set_scalars(self, scalars: Scalars) -> None:
        for path in scalars.keys() & self._attributes.keys():
            for name, value in scalars[path].items():
                if value is GONE:
                    self._attributes[path].pop(name, None)
                else:
                    self._attributes[path][name] = value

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

    def _items_of(self, path: str, container: Any) -> list[tuple[object, object]]:
        base: Any = next((kind for kind in _CONTAINERS if issubclass(type(container), kind)), None)
        if base is None:
            return []
        # The base's methods are used, since a subclass's own might load something.
        if (length := base.__len__(container)) > _QUICKER_IN_BULK:
            if (path, length) in self.known_data:
                return []
            if _is_only_data(container):
                self.known_data.add((path, length))
                return []
        return list(dict.items(container) if base is dict else enumerate(base.__iter__(container)))


def storable_states(states: Mapping[str, Any]) -> dict[str, Any]:
    return {
        group: {name: generators.storable(state) for name, state in members.items()}
        for group, members in states.items()
    }


def _is_machinery(kind: type) -> bool:
    """A loader's iterator and resil's own objects lead to everything, and draw nothing."""
    if issubclass(kind, DataLoader):  # resil gives a loader a class of its own.
        return False
    is_iterator = kind.__name__.endswith("DataLoaderIter")
    return is_iterator or str(kind.__module__).startswith(("resil.", "threading"))


def _is_only_data(container: object) -> bool:
    """Whether no generator and no code is in there. This goes level by level, at the speed of C."""
    active = (*generators.generator_classes(), Dataset)
    level, seen = gc.get_referents(container), {id(container)}
    has_gone_down = False
    while level:
        kinds = {kind for kind in set(map(type, level)) if not issubclass(kind, _DEAD_ENDS)}
        for kind in kinds:
            if issubclass(kind, active) or any("__call__" in vars(base) for base in kind.__mro__):
                return False
        holders = list(compress(level, map(kinds.__contains__, map(type, level))))
        if kinds == {tuple} and max(map(len, holders)) <= _QUICKER_IN_BULK and not has_gone_down:
            # Short tuples are the commonest items, and it is quicker not to look for repeats.
            level, has_gone_down = gc.get_referents(*holders), True
            continue
        by_id = dict(zip(map(id, holders), holders, strict=True))
        new = by_id.keys() - seen
        seen |= new
        level = gc.get_referents(*map(by_id.__getitem__, new))
    return True


def _inside(value: object, with_its_class: bool) -> list[tuple[object, object]]:
    if type(value) in _CONTAINERS:
        return []
    if isinstance(value, partial):
        return [("func", value.func), ("args", value.args), ("keywords", value.keywords)]
    if isinstance(value, MethodType):
        return [("__self__", value.__self__), *_used_by(value.__func__, type(value.__self__))]
    if isinstance(value, FunctionType):
        return [*vars(value).items(), *_used_by(value, object)]
    found: list[tuple[object, object]] = [*getattr(value, "__dict__", {}).items(), *slots_of(value)]
    if with_its_class:
        for name in _CALLED_BY_LOADERS:
            found += _used_by(getattr(type(value), name, None), type(value))
    return found


def slots_of(value: object) -> Iterator[tuple[str, object]]:
    for members in (vars(base) for base in type(value).__mro__ if "__slots__" in vars(base)):
        for name, member in members.items():
            if isinstance(member, MemberDescriptorType):
                with suppress(AttributeError):  # The slot has no value yet.
                    yield name, member.__get__(value)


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
