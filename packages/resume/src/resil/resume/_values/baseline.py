"""The script's objects as they were when a loop began. Only what differs from that is saved.

So data sets stay out of the state, and a setting that the user edits before a resume holds.
"""

from __future__ import annotations

import io
import marshal
import os
import pickle
import sys
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from operator import is_
from typing import Any

import numpy as np
import xxhash
from torch.nn import Module
from torch.nn.parameter import Parameter, is_lazy
from torch.utils.data import Dataset, Sampler

from resil.checkpoint.internal import checksum
from resil.resume._hints import HINTS
from resil.resume._source.modules import own_modules
from resil.resume._torch import version_of
from resil.resume._values import iterators, tables
from resil.resume._values.kinds import SCALARS, SEQUENCES, Kind, attributes_of, hooks_of, kind_of
from resil.resume._values.scopes import UNBOUND, Scope

LONG = 256  # A container of more items is taken for data, and only some of them are looked into.
_SAMPLED_ITEMS, _MOST_OBJECTS = 8, 50_000
_MOST_MARSHALLED_BYTES = 4_000_000
_PIECE_BYTES = 1 << 20


class Node:
    """One object, and what it held. Once a part has changed, that part is always saved."""

    def __init__(self, path: str, value: Any, kind: Kind, variable: str, owner: Any) -> None:
        self.path, self.value, self.kind = path, value, kind
        self.variable = variable  # The object was first reached from this one,
        self.owner = owner  # by way of this data set or sampler, if any.
        self.attributes = attributes_of(value) if kind in ("object", "loader") else {}
        self.items: Any = None
        if kind == "object" and isinstance(value, (dict, *SEQUENCES)):
            self.items = dict(dict.items(value)) if isinstance(value, dict) else list(value)
        self.changed_attributes: set[str] = set()
        self.changed_keys: set[Any] = set()
        self.has_changed = False  # This is about its items or its contents.
        self.is_unreadable = False
        self.depth = 0
        self._has_attributes = kind == "object" and type(value) not in (dict, *SEQUENCES)
        self.hooks = hooks_of(value) if issubclass(type(value), Module | Parameter) else None
        self._dict = vars(value) if type(value).__dictoffset__ and kind == "object" else None
        self._is_all_in_dict = (
            self._dict is not None and self.attributes.keys() <= self._dict.keys()
        )
        self._dict_values = list((self._dict or {}).values())
        self._first_sign: object = None

    def take_sign(self) -> None:
        self._first_sign = self._sign()

    def children(self) -> Iterator[tuple[str, Any]]:
        yield from ((f"{self.path}.{name}", value) for name, value in self.attributes.items())
        items = self.value if self.kind == "tuple" else self.items or ()
        if isinstance(self.value, set | frozenset):
            return
        values = items.values() if isinstance(items, dict) else items
        is_data = len(items) > LONG and not isinstance(next(iter(values)), Module)
        pairs = items.items() if isinstance(items, dict) else enumerate(items)
        for index, (key, item) in enumerate(islice(pairs, _SAMPLED_ITEMS if is_data else None)):
            if type(item) not in SCALARS:
                yield f"{self.path}.{key if type(key) in SCALARS else index}", item

    def review(self) -> None:
        if self._has_attributes and not (self._is_all_in_dict and self._has_the_same_dict()):
            now, then = attributes_of(self.value), self.attributes
            names = now.keys() | then.keys()
            changed = (n for n in names if not is_same(now.get(n, UNBOUND), then.get(n, UNBOUND)))
            self.changed_attributes.update(changed)
        if self.has_changed:
            return
        if self.items is not None and (self.items or type(self.value) is not dict or self.value):
            self.has_changed = not self._has_the_same_items()
        self.has_changed = self.has_changed or self._sign() != self._first_sign

    def _has_the_same_dict(self) -> bool:
        now = self._dict or {}
        return len(now) == len(self._dict_values) and all(map(is_, now.values(), self._dict_values))

    def _has_the_same_items(self) -> bool:
        now, then = self.value, self.items
        if isinstance(now, bytearray) or hasattr(now, "typecode"):
            return bool(list(now) == then)
        if (dict.__len__(now) if isinstance(now, dict) else len(now)) != len(then):
            return False
        if isinstance(now, dict):
            same_keys = all(map(is_, dict.keys(now), then))
            return same_keys and all(map(is_same, dict.values(now), then.values()))
        return all(map(is_, now, then))

    def _sign(self) -> object:
        value = self.value
        if self.kind == "tensor":
            if is_lazy(value):
                return None
            return version_of(value), value.shape, value.requires_grad, checksum([value])
        if self.kind == "table":
            return tables.sign_of(value)
        if self.kind == "array" and value.flags.writeable:
            return value.shape, _checksum_of_array(value)
        if self.kind == "opaque":
            return self._opaque_sign()
        if self.items is not None and len(self.items) > LONG:
            first = next(iter(self.items.values() if isinstance(value, dict) else self.items))
            with suppress(ValueError):  # This shows a change deep inside plain data.
                if len(marshal.dumps(first)) * len(self.items) < _MOST_MARSHALLED_BYTES:
                    return zlib.crc32(marshal.dumps(self.items, 2))
        return None

    def _opaque_sign(self) -> object:
        try:
            if isinstance(self.value, io.IOBase):
                return os.lseek(self.value.fileno(), 0, os.SEEK_CUR)
            return zlib.crc32(pickle.dumps(self.value))
        except Exception:
            self.is_unreadable = not getattr(self.value, "closed", False)
            return None


class Baseline:
    """A loop that builds a new model in each pass adds a layer for what that pass has built."""

    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self.by_id: dict[int, Node] = {}
        self.variables: dict[str, Any] = {}
        self.changed_variables: set[str] = set()
        self.edition = 0
        self._layers: dict[int, tuple[list[Node], list[str]]] = {}

    def add(self, depth: int, variables: Mapping[str, Any], others: Mapping[str, Any]) -> None:
        """`others` are starting points that are no variables."""
        self.drop_from(depth)
        nodes = list(walk([*variables.items(), *others.items()], self.by_id))
        for node in nodes:
            while node.path in self.nodes:
                node.path += "'"
            self.nodes[node.path] = self.by_id[id(node.value)] = node
            node.depth = depth
            node.take_sign()
            if node.kind == "iterator":
                iterators.note_first_pass(node.value)
        self._layers[depth] = nodes, list(variables)
        self.variables |= variables
        self.changed_variables -= variables.keys()
        self.edition += 1

    def predates_the_stack(self, value: object) -> bool:
        node = self.by_id.get(id(value))
        return bool(node and node.depth == 0)

    def drop_from(self, depth: int) -> None:
        for layer in [number for number in self._layers if number >= depth]:
            nodes, variables = self._layers.pop(layer)
            for node in nodes:
                del self.nodes[node.path], self.by_id[id(node.value)]
            for path in variables:
                self.variables.pop(path, None)
            self.edition += 1


def variables_in(scopes: Iterable[Scope]) -> dict[str, Any]:
    return {s.path_of(name): value for s in scopes for name, value in s.variables().items()}


def other_roots(scopes: Iterable[Scope]) -> dict[str, Any]:
    """Return what the script has asked to track, and its modules that are not running."""
    names = sorted(own_modules - {"__main__", *(scope.name for scope in scopes)})
    return {**HINTS.tracked, **{name: sys.modules[name] for name in names if name in sys.modules}}


def walk(roots: Iterable[tuple[str, Any]], known: Mapping[int, object]) -> Iterator[Node]:
    """Yield each object that is not known, nearest first and under its shortest path."""
    queue, seen = deque((path, root, path, None) for path, root in roots), set[int]()
    while queue and len(seen) < _MOST_OBJECTS:
        path, value, variable, owner = queue.popleft()
        if id(value) in seen or id(value) in known or (kind := kind_of(value)) == "scalar":
            continue
        if value is sys.modules["__main__"]:
            continue
        seen.add(id(value))
        owner = value if issubclass(type(value), Dataset | Sampler) else owner
        yield (node := Node(path, value, kind, variable, owner))
        queue.extend((*child, variable, owner) for child in node.children())


def is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and type(one) in SCALARS and one == other)


def _checksum_of_array(array: Any) -> int:
    """Of a map of a file only the two ends are read, as the whole may be larger than the memory."""
    rows = np.atleast_1d(array)
    step = max(len(rows) * _PIECE_BYTES // max(rows.nbytes, 1), 1)
    starts = range(0, len(rows), step)
    digest = xxhash.xxh3_64()
    for start in [*starts[:1], *starts[-1:]] if isinstance(array, np.memmap) else starts:
        digest.update(rows[start : start + step].tobytes())
    return digest.intdigest()
