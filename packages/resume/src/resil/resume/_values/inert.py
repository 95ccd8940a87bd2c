"""Nearly all of a project's classes and functions hold no state, and there may be 50,000 of them.

They get no nodes. One pass over them all, in C, shows if one has gained an attribute or a value.
"""

from __future__ import annotations

import types
from collections.abc import Iterator
from itertools import chain
from operator import is_
from typing import Any

from resil.resume._values.plain import SCALARS

_METHODS = (staticmethod, classmethod)
_OF_PYTHON = (types.GetSetDescriptorType, types.MemberDescriptorType)


def is_inert(value: Any) -> bool:
    if type(value) is types.FunctionType:
        return _is_inert_function(value)
    if not issubclass(type(value), type) or "<" in value.__qualname__:
        return False
    return all(
        type(member) in SCALARS
        or _is_inert_function(_function_in(member))
        or type(member) in _OF_PYTHON
        or (name.startswith(("__", "_abc")) and not callable(member))
        for name, member in vars(value).items()
    )


class InertDefinitions:
    def __init__(self) -> None:
        self._paths: dict[int, str] = {}
        self._functions: list[Any] = []
        self._classes: list[tuple[type, dict[str, Any]]] = []  # Each has its first attributes.
        self._views: list[Any] = []
        self._members: list[Any] = []

    def add(self, path: str, definition: Any) -> None:
        if id(definition) in self._paths:
            return
        self._paths[id(definition)] = path
        if type(definition) is types.FunctionType:
            self._functions.append(definition)
            return
        namespace = vars(definition)
        self._classes.append((definition, dict(namespace)))
        self._views.append(namespace.values())
        self._members += namespace.values()
        for name, member in namespace.items():
            if type(member) is types.FunctionType:
                self.add(f"{path}.{name}", member)

    def changed(self) -> Iterator[tuple[str, Any, dict[str, Any]]]:
        """Yield each that is inert no more, with its path and its first attributes."""
        for function in filter(vars, self._functions):
            yield self._paths[id(function)], function, {}
        members = list(chain.from_iterable(self._views))
        if len(members) != len(self._members) or not all(map(is_, members, self._members)):
            for kind, first in self._classes:
                now = vars(kind)
                if len(now) != len(first) or not all(map(is_, now.values(), first.values())):
                    yield self._paths[id(kind)], kind, first


def _function_in(member: Any) -> Any:
    if type(member) is property:
        return member.fget
    return member.__func__ if type(member) in _METHODS else member


def _is_inert_function(function: Any) -> bool:
    if type(function) is not types.FunctionType or vars(function) or "<" in function.__qualname__:
        return False
    if function.__closure__ and function.__code__.co_freevars != ("__class__",):
        return False
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    return all(type(value) in SCALARS or (type(value) is tuple and not value) for value in defaults)
