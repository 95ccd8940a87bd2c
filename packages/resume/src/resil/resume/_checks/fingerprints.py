"""Check a restore: the script's objects must look as they did when their state was taken.

This reads the live objects in its own way, and uses none of the encoder's code, so that whatever
the encoder forgets shows as a difference. The two share only the list of what is no state.
"""

from __future__ import annotations

import ctypes
import functools
import io
import marshal
import pickle
import random
import types
import warnings
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import IterableDataset, Sampler

from resil.checkpoint.internal import checksum
from resil.resume._values import hidden, links, memory, plain, tables
from resil.resume._values.baseline import live_variables_in
from resil.resume._values.definitions import definition_named, module_of, qualified
from resil.resume._values.kinds import class_of, kind_of
from resil.resume._values.libraries import LIBRARIES
from resil.resume._values.nodes import Node
from resil.resume._values.plain import LONG, SCALARS
from resil.resume._values.scopes import Scope
from resil.resume._values.walk import Walk

_NOTHING = b"N"
_IN_C = (list, tuple, deque, bytearray)


class Fingerprinter:
    def __init__(
        self, walk: Walk, paths: Mapping[Node, str], added: set[tuple[int, str]] | None = None
    ) -> None:
        """`paths` has other names for some nodes. The attributes that are `added` do not count."""
        self._baseline, self._elsewhere = walk.baseline, walk.elsewhere
        self._reached = walk.baseline.pinned or walk.reached
        self._paths, self._added = paths, added or set()
        self._numbers: dict[int, int] = {}  # They show which places hold one and the same object.
        self._seen: list[Any] = []

    def of_all(
        self,
        changes: Mapping[str, Any],
        scopes: Sequence[Scope],
        find: Callable[[str], tuple[Node, Any] | None],
    ) -> dict[str, int]:
        """Return one for each place that has changed. `find` gives the object at a path."""
        live, found = live_variables_in(scopes), {}
        for path in changes["variables"]:
            if path in live:
                found[path] = self._print_of(live[path])
        for path, saved in changes["objects"].items():
            if not (place := find(path)):
                continue
            node, value = place
            fields = self._fields_of(value) if "attributes" in saved else {}
            for name in (*saved.get("attributes", ()), *saved.get("gone", ())):
                found[f"{path}.{name}"] = self._print_of(fields.get(name))
            if "keys" in saved:
                keys = [key for key in _keys_of(value) if key in node.changed_keys]
                found[f"the items of {path}"] = self._print_of(
                    [(k, dict.get(value, k)) for k in keys]
                )
            elif saved.keys() & {"items", "order", "contents", "chunks", "bytes"}:
                found[f"the contents of {path}"] = _digest(self._contents(value))
            elif "hidden" in saved:
                found[f"the contents of {path}"] = repr(hidden.sign_of(value)).encode()
        return {path: xxhash.xxh3_64_intdigest(digest) for path, digest in found.items()}

    def _print_of(self, value: Any) -> bytes:
        kind = type(value)
        if kind in SCALARS:
            node = self._baseline.by_id.get(value) if kind is int else None
            return self._name_of(node) if node else marshal.dumps(value, 2)
        category = kind_of(value)
        if category == "outside" or id(value) in self._elsewhere.states:
            return _NOTHING
        if category in ("iterator", "remade"):
            return b"iterator"  # Only taking its items would show where it is, as the replay does.
        if category == "constant" or issubclass(kind, type | types.ModuleType):
            return _text_of(value)
        if kind is types.FunctionType and definition_named(*qualified(value)) is value:
            return _text_of(value)
        # A list that is made here may get the id of one that the script has freed.
        if (node := self._baseline.node_of(value)) and self._reached.get(node) is value:
            return self._name_of(node) if category != "tuple" else _digest(self._contents(value))
        if category == "loader" or issubclass(kind, Sampler | IterableDataset):
            return class_of(value).__name__.encode()  # A loader's position has a check of its own.
        if category != "tuple" and kind is not weakref.ref:  # Python shares weak references.
            if id(value) in self._numbers:
                return b"the same as %d" % self._numbers[id(value)]
            self._numbers[id(value)] = len(self._seen)
            self._seen.append(value)
        fields = {} if category in ("stateful", "table") else self._fields_of(value)
        prints = ((name, self._print_of(fields[name])) for name in sorted(fields))
        named = (name.encode() + held for name, held in prints if held != _NOTHING)
        return _digest([kind.__name__.encode(), *named, *self._contents(value)])

    def _name_of(self, node: Node) -> bytes:
        return self._paths.get(node, node.path).encode(errors="backslashreplace")

    def _fields_of(self, value: Any) -> dict[str, Any]:
        kind: Any = class_of(value)
        if kind in (dict, list, tuple, set):
            return {}
        found: dict[Any, Any] = LIBRARIES.read() if value is LIBRARIES else {}
        with suppress(AttributeError, TypeError):  # It has no `__dict__`.
            found |= vars(value) if kind.__dictoffset__ or module_of(kind) == "_thread" else {}
        for name in _names_in_c(value):
            with suppress(AttributeError):
                found[name] = object.__getattribute__(value, name)
        if kind is types.FunctionType:
            cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            found |= {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}
        if (
            issubclass(kind, torch.Tensor)
            and value.is_leaf
            and id(value) not in self._elsewhere.weights
        ):
            found["grad"] = value.grad
        return {
            name: held
            for name, held in found.items()
            if type(name) is str
            and not links.is_machinery(kind, name)
            and (id(value), name) not in self._added
            and not (name.endswith(("_hooks", "_set")) and not held)
        }

    def _contents(self, value: Any) -> Iterator[bytes]:
        kind, category = type(value), kind_of(value)
        if issubclass(kind, torch.Tensor):
            labels = (
                value.dtype,
                value.shape,
                value.requires_grad and value.is_leaf,
                value.device.type,
            )
            yield b"%d" % checksum([value], labels)
        elif issubclass(kind, np.ndarray):
            yield repr((value.dtype, value.shape)).encode()
            is_numbers = not value.dtype.hasobject
            yield (
                b"%d" % memory.array_digest(value) if is_numbers else self._print_of(value.tolist())
            )
        elif issubclass(kind, dict):
            keys = _keys_of(value)
            yield from self._items(keys)
            yield from self._items(list(map(functools.partial(dict.get, value), keys)))
        elif issubclass(kind, set | frozenset):
            yield from sorted(map(self._print_of, value))
        elif issubclass(kind, _IN_C):
            base: Any = next(base for base in _IN_C if issubclass(kind, base))
            yield from self._items(list(base.__iter__(value)))
        elif category == "random":
            yield self._print_of(_state_of_generator(value))
        elif category == "stateful":
            yield self._print_of(value.state_dict())
        elif category == "table":
            for column in (value.index, *tables.columns_of(value)):
                yield f"{column.name} {column.dtype}".encode(errors="backslashreplace")
                yield self._print_of(np.asarray(column))
        elif kind is weakref.ref:
            yield self._print_of(value())
        elif (
            category == "opaque"
            or issubclass(kind, int | float | str | bytes)
            or hasattr(kind, "typecode")
        ):
            yield self._print_of(_state_in_c(value))

    def _items(self, items: list[Any]) -> Iterator[bytes]:
        for piece in plain.pieces(items):
            is_quick = len(items) > LONG and not (
                type(piece[0]) is int and piece[0] in self._baseline.by_id
            )
            digest = _digest_of_plain_data(piece) if is_quick else None
            yield from map(self._print_of, piece) if digest is None else [digest]


def _digest(parts: Any) -> bytes:
    return xxhash.xxh3_64_digest(b"\0".join(parts))


class _NeedsCareError(Exception):
    pass


class _QuickPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        raise _NeedsCareError


def _digest_of_plain_data(items: Sequence[Any]) -> bytes | None:
    """Return None if they have objects, cycles or sets, whose order may differ."""
    file = io.BytesIO()
    pickler = _QuickPickler(file, protocol=3)  # This protocol has a call for each set.
    pickler.fast = True
    try:
        pickler.dump(items)
    except (_NeedsCareError, ValueError, RecursionError):
        return None
    return xxhash.xxh3_64_digest(file.getbuffer())


def _keys_of(mapping: Any) -> list[Any]:
    base: Any = OrderedDict if isinstance(mapping, OrderedDict) else dict
    return list(base.__iter__(mapping))


def _names_in_c(value: Any) -> list[str]:
    if isinstance(value, types.FunctionType):
        return ["__defaults__", "__kwdefaults__"]
    if isinstance(value, types.MethodType | types.BuiltinFunctionType):
        return ["__self__", "__name__"]
    if isinstance(value, functools.partial):
        return ["func", "args", "keywords"]
    if isinstance(value, deque):
        return ["maxlen"]
    slots = [] if isinstance(value, type | types.ModuleType) else _slot_names(value.__class__)
    return [*slots, "default_factory"] if isinstance(value, dict) else slots


@functools.cache
def _slot_names(kind: Any) -> list[str]:
    """pickle's own function for this would leave its result in the script's class."""
    members = (
        pair
        for base in kind.__mro__[:-1]
        if "__slots__" in vars(base)
        for pair in vars(base).items()
    )
    return [name for name, member in members if type(member) is types.MemberDescriptorType]


def _state_of_generator(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return random.Random.getstate(generator)
    if isinstance(generator, np.random.RandomState):
        return np.random.RandomState.get_state(generator, legacy=False)
    return generator.bit_generator.state


def _state_in_c(value: Any) -> Any:
    with suppress(Exception), warnings.catch_warnings():  # What cannot be read has been named.
        warnings.simplefilter("ignore")
        if isinstance(value, ctypes.Array | ctypes.Structure) or hasattr(value, "_type_"):
            return bytes(value)
        if isinstance(value, io.IOBase) and not isinstance(value, io.StringIO | io.BytesIO):
            return value.tell()
        return value.__reduce_ex__(4)[1:3]
    return None


def _text_of(constant: Any) -> bytes:
    kind = type(constant)
    if issubclass(kind, np.generic):
        return kind.__name__.encode() + bytes(constant.tobytes())
    if tables.is_constant_class(kind):  # Its text may be cut short, or have its address.
        return f"{kind.__name__} {getattr(constant, 'shape', None)}".encode()
    name = (
        getattr(constant, "__name__", None)
        if callable(constant) or kind is types.ModuleType
        else None
    )
    text = name or repr(constant)
    return (kind.__name__ if " at 0x" in text else text).encode(errors="backslashreplace")
