"""What one object held when a loop began, and how it differs from that now."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch

from resil.checkpoint.internal import digest_of, generators
from resil.resume._values import hidden, memory, opaque, paths, plain
from resil.resume._values.attributes import (
    attributes_of,
    has_items,
    is_object_array,
    items_of,
    keys_of,
)
from resil.resume._values.iterators import sources_of
from resil.resume._values.kinds import Kind, class_of, kind_of
from resil.resume._values.plain import LONG, SCALARS
from resil.resume._values.scopes import UNBOUND

_WITH_ATTRIBUTES = ("object", "loader", "tensor", "array", "random", "tuple", "outside")
_NONE: Any = frozenset()


class Difference(NamedTuple):
    attributes: set[str]
    keys: set[Any]  # These are set if it is a dict that is compared key by key.
    contents: bool  # This is about its items, or about what is in its memory.


NO_DIFFERENCE = Difference(_NONE, _NONE, False)


class Node:
    """It does not keep its object alive.

    Python has no weak reference to a list or a dict, so such a node goes by id. If the object is
    freed and another gets its id, that one is saved as a change of the first, which is right too.
    """

    __slots__ = (
        *("_reference", "attributes", "changed_attributes", "changed_chunks", "changed_keys"),
        *("depth", "has_changed", "id", "inner_ids", "item_ids", "items", "keys", "kind", "owner"),
        *("path", "sign", "summary", "type"),
    )

    def __init__(self, path: str, value: Any, kind: Kind, depth: int) -> None:
        self.path, self.kind, self.depth = path, kind, depth
        self.id, self.type = id(value), class_of(value)
        self.owner: Node | None = None  # It was first reached by way of this data set or sampler.
        self._reference = _reference_to(value, kind)
        # Each of these holds a Node in the place of an object.
        self.attributes: dict[str, Any] = {}
        self.keys: list[Any] = []
        self.items: list[Any] | None = None
        self.sign: Any = None
        self.summary: Any = None  # The check of the set-up keeps this.
        # Plain data has no nodes inside, but only the ids of its items and of its containers.
        self.item_ids: Any = None
        self.inner_ids: Any = None
        # Once a part has changed, that part is always saved.
        self.changed_attributes: set[str] = _NONE
        self.changed_keys: set[Any] = _NONE
        self.changed_chunks: set[int] = _NONE
        self.has_changed = False

    @property
    def is_plain_data(self) -> bool:
        return self.inner_ids is not None

    def value(self) -> Any:
        """Return its object if that is alive, and is not one of those that go by id."""
        return self._reference() if self._reference else None

    def stands_for(self, value: Any) -> bool:
        if id(value) != self.id:
            return False
        if self._reference:  # A lazy parameter gets another class, and stays the same tensor.
            return self._reference() is value and (
                self.kind == "tensor" or class_of(value) is self.type
            )
        return type(value) is self.type

    def holds(self, value: Any) -> bool:
        """Whether a restore can turn this node's object into the value."""
        if self.kind == "remade" or not self.stands_for(value):
            return False
        return self.kind != "tuple" or self._has_the_same_items(value, None)

    def fill_in(self, value: Any, note: Callable[[str, Any], Any]) -> None:
        """`note` takes a path and an object, and returns what stands for that."""
        if self.kind in ("remade", "iterator"):
            self.items = [note(f"{self.path}.{i}", s) for i, s in enumerate(sources_of(value))]
        elif self.kind in _WITH_ATTRIBUTES:
            found = attributes_of(value).items()
            self.attributes = {name: note(f"{self.path}.{name}", held) for name, held in found}
            if has_items(value) and self.kind != "outside":
                self._fill_in_items(value, note)
            elif self.kind in ("tensor", "array"):
                self.sign = memory.sign_of(value)
        elif self.kind in ("table", "opaque"):
            self.sign = opaque.sign_of(value)
        if hidden.of_class(self.type):
            self.sign = hidden.sign_of(value)
        elif self.kind == "random":
            self.sign = digest_of(generators.state_of(value))

    def children(self) -> dict[str, Any]:
        items = self.items or []
        pairs = enumerate(zip(self.keys or range(len(items)), items, strict=True))
        return {paths.name_of_item(key, i): item for i, (key, item) in pairs} | self.attributes

    def compare(self, value: Any, reach: Callable[[Any], object], is_weight: bool) -> Difference:
        """Call `reach` with each object that it still holds.

        Of a weight only the form counts, since the Checkpointer has the values.
        """
        if self._is_plainly_the_same(value, reach):
            return NO_DIFFERENCE
        names: set[str] = _NONE
        if self.kind in _WITH_ATTRIBUTES and ((now := attributes_of(value)) or self.attributes):
            names = _differing(now, self.attributes, reach)
            names -= {"grad"} if is_weight else _NONE
        if self.kind == "iterator":  # Its place is always saved.
            for source in sources_of(value):
                if kind_of(source) not in ("iterator", "remade"):  # Those move along with it.
                    reach(source)
            return Difference(names, _NONE, False)
        if self.is_keyed(value):
            keys = keys_of(value)
            then = dict(zip(self.keys, self.items or (), strict=True))
            differing = _differing(dict(zip(keys, items_of(value), strict=True)), then, reach)
            return Difference(names, differing, bool(differing) or keys != self.keys)
        if self.kind in ("tensor", "array") and not is_object_array(value):
            return Difference(names, _NONE, self._has_other_memory(value, is_weight))
        if hidden.of_class(self.type) and not self.has_changed:
            return Difference(names, _NONE, hidden.sign_of(value) not in (None, self.sign))
        if self.has_changed or self.kind in ("outside", "constant"):
            return Difference(names, _NONE, False)
        if self.items is not None or self.is_plain_data:
            return Difference(names, _NONE, not self._has_the_same_items(value, reach))
        is_signed = self.kind in ("table", "opaque")
        return Difference(names, _NONE, is_signed and opaque.sign_of(value) != self.sign)

    def note(self, difference: Difference) -> None:
        if difference.attributes:
            self.changed_attributes = self.changed_attributes | difference.attributes
        if difference.keys:
            self.changed_keys = self.changed_keys | difference.keys
        self.has_changed |= difference.contents

    def is_keyed(self, value: Any) -> bool:
        """A short dict may hold settings beside its counters, so it is compared key by key."""
        if self.items is None or len(self.items) > LONG or not issubclass(self.type, dict):
            return False
        keys = keys_of(value) if dict.__len__(value) <= LONG else [None.__class__]
        return SCALARS.issuperset(map(type, keys)) and SCALARS.issuperset(map(type, self.keys))

    def order_of(self, value: Any) -> Any:
        """Return where each item was at first, if it is plain data that was only shuffled."""
        if self.item_ids is None or type(value) is not list or len(value) != len(self.item_ids):
            return None
        ids = np.fromiter(map(id, value), np.int64, len(value))
        order = np.empty_like(ids)
        order[np.argsort(ids)] = np.argsort(self.item_ids)
        if not np.array_equal(self.item_ids[order], ids):
            return None
        unshuffled = list(map(value.__getitem__, np.argsort(order).tolist()))
        return order if plain.digest_of([[], unshuffled]) == self.sign else None

    def _is_plainly_the_same(self, value: Any, reach: Callable[[Any], object]) -> bool:
        """This is the short way for a data set's samples, of which there may be millions."""
        if self.type is dict and self.items is not None:
            if len(value) != len(self.keys) or not all(map(is_, value, self.keys)):
                return False
            return all(
                item is held or (type(held) is Node and reach(item) is held)
                for item, held in zip(value.values(), self.items, strict=True)
            )
        if self.type is torch.Tensor and self.kind == "tensor" and not self.has_changed:
            return not (self.attributes or vars(value)) and memory.is_small_and_same(
                value, self.sign
            )
        return False

    def _fill_in_items(self, value: Any, note: Callable[[str, Any], Any]) -> None:
        keys, items = keys_of(value), items_of(value)
        if len(items) > LONG and (sign := plain.digest_of([keys, items])) is not None:
            found = map(plain.containers_in, plain.pieces(items))
            inner = (number for ids in found for number in ids or ())
            self.sign, self.inner_ids = sign, np.fromiter(inner, np.int64)
            if type(value) is list and type(items[0]) not in (int, float):
                self.item_ids = np.fromiter(map(id, items), np.int64, len(items))
            return
        names = map(paths.name_of_item, keys or range(len(items)), range(len(items)))
        pairs = zip(names, items, strict=True)
        self.items = [note(f"{self.path}.{name}", item) for name, item in pairs]
        self.keys = [note(f"{self.path}.key {index}", key) for index, key in enumerate(keys)]

    def _has_the_same_items(self, value: Any, reach: Callable[[Any], object] | None) -> bool:
        keys, items = keys_of(value), items_of(value)
        if self.is_plain_data:
            return bool(plain.digest_of([keys, items]) == self.sign)
        now, then = keys + items, self.keys + (self.items or [])
        if len(now) != len(then) or not all(map(is_same, now, then)):
            return False
        for item, held in zip(now, then, strict=True) if reach else ():
            if reach and type(held) is Node:
                reach(item)
        return True

    def _has_other_memory(self, value: Any, is_weight: bool) -> bool:
        if is_weight:
            return bool(memory.form_of(value) != self.sign.form)
        if self.has_changed and not self.changed_chunks:
            return False  # All of it is saved in any case.
        sign, first = memory.sign_of(value), self.sign
        if len(first.digests) > 1 and sign[:2] == first[:2]:
            pairs = enumerate(zip(sign.digests, first.digests, strict=True))
            self.changed_chunks = self.changed_chunks | {i for i, (a, b) in pairs if a != b}
        else:
            self.changed_chunks = _NONE
        return bool(sign != first)


def is_same(value: Any, held: Any) -> bool:
    """Whether the value is what a Node has noted as `held`."""
    if type(held) is Node:
        return held.holds(value)
    return value is held or (type(value) is type(held) and type(held) in SCALARS and value == held)


def _differing(
    now: dict[Any, Any], then: dict[Any, Any], reach: Callable[[Any], object]
) -> set[Any]:
    names = then.keys() - now.keys()
    for name, value in now.items():
        held = then.get(name, UNBOUND)
        if value is held:
            continue
        if not is_same(value, held):
            names.add(name)
        elif type(held) is Node:
            reach(value)
    return names


def _reference_to(value: Any, kind: Kind) -> Callable[[], Any] | None:
    # torch refuses to convert a tensor of a subclass that has a weak reference.
    is_special = kind == "tensor" and type(value) not in (torch.Tensor, torch.nn.Parameter)
    if type(value).__weakrefoffset__ and not is_special:
        return weakref.ref(value)
    return None if kind in ("object", "tuple", "remade") else lambda: value
