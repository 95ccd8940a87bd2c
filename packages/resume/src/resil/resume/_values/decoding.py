"""Make values from what `encoding` wrote. An object that the script has built anew is reused."""

from __future__ import annotations

import array
import functools
import types
import weakref
from collections import deque
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np
from torch.optim import Optimizer

from resil.checkpoint.internal import generators
from resil.core.system.gpu import own_device
from resil.resume._report import MisfitError
from resil.resume._values import (
    constants,
    definitions,
    iterators,
    kinds,
    links,
    making,
    opaque,
    tables,
    tensors,
)
from resil.resume._values.attributes import (
    PARTS,
    attributes_of,
    dict_class,
    remove_attribute,
    set_attribute,
)
from resil.resume._values.baseline import Baseline
from resil.resume._values.definitions import definition_named, qualified
from resil.resume._values.feeds import Pass, TrackedLoader
from resil.resume._values.kinds import class_of
from resil.resume._values.memory import RestoredMemory
from resil.resume._values.nodes import Node
from resil.resume._values.scopes import UNBOUND


class Terms(NamedTuple):
    """What a resume knows about the start whose state it restores."""

    is_same_world: bool
    is_same_code: bool  # If it is not, the script's objects may have gained attributes.
    is_new_rank: bool  # If it is, the state is another rank's.


class Decoder:
    """One state is applied twice: before the loops' iterators are moved on, and after that."""

    def __init__(self, baseline: Baseline, terms: Terms) -> None:
        self._baseline, self.terms = baseline, terms
        self._passes: dict[int, Any] = {}  # These iterators were made the first time.
        self.path = ""
        self.paths: dict[Node, str] = {}  # The saved state has these names for the nodes.
        # An edit has given these objects these attributes.
        self.added: set[tuple[int, str]] = set()
        self.reordered_sets: list[str] = []
        self.own_generators: set[int] = set()  # Those with these ids are left as they are.
        inner_ids = (node.inner_ids for node in baseline.nodes.values() if node.is_plain_data)
        self._inside_data = np.sort(np.concatenate([[0], *inner_ids]))
        self.begin({}, moves_iterators=True, is_lenient=False)

    def begin(self, changes: dict[str, Any], *, moves_iterators: bool, is_lenient: bool) -> None:
        """If it `is_lenient`, what cannot be made is left as it is."""
        self._moves_iterators, self._is_lenient = moves_iterators, is_lenient
        self._made: dict[int, Any] = {}
        self._reused: dict[int, Any] = {}
        self._cells: dict[int, types.CellType] = {}
        self.reordered_sets.clear()
        self.memory = RestoredMemory(
            changes.get("memory", {"places": [], "regions": []}), self.known
        )

    def node_at(self, path: str) -> Node | None:
        if node := self._baseline.resolve(path):
            self.paths[node] = path
        return node

    def known(self, path: str) -> Any:
        if not (node := self.node_at(path)):
            raise MisfitError(f"it had {path}, which is gone")
        return self._baseline.value_of(node)

    def decode(self, saved: Any, present: Any = UNBOUND) -> Any:
        """Return UNBOUND if the place is to be left as it is."""
        if type(saved) is not list:
            return saved
        match saved:
            case ["known", path]:
                return self.known(path)
            case ["new", label, name, kind, contents, *attributes]:
                mine = self._reusable(present, name)
                try:
                    made = self._new(label, name, kind, contents, mine, *attributes)
                except MisfitError:
                    if not self._is_lenient:
                        raise
                    made = self._made[label] = present
                return self._made.setdefault(label, made)
            case ["same", label]:
                return self._made.get(label, present)
            case ["id", path]:
                return id(self.known(path))
            case ["kept"]:
                return present
            case ["kept", name, numbers]:
                if qualified(type(present)) == name:
                    self.fill_attributes(present, numbers)
                return present
            case ["present", name]:
                return present if qualified(type(present)) == name else self._give_up_on(name)
            case ["plain", value]:
                return value
            case ["named", module, name]:
                return self._named(module, name)
            case ["made", maker, arguments] if (kind := self._named(*maker)) in constants.REDUCIBLE:
                return kind(*map(self.decode, arguments))
            case ["recipe", maker, arguments] if maker in constants.MAKERS:
                is_a_lock = "lock" in maker and "lock" in type(present).__name__.lower()
                return (
                    present if is_a_lock else constants.MAKERS[maker](*map(self.decode, arguments))
                )
        raise MisfitError(f"{self.path} was saved as something unknown")

    def fill(self, value: Any, kind: kinds.Kind, contents: Any) -> Any:
        """Undo `Encoder.contents` in place, for all but tensors and arrays."""
        if contents is None:
            return value
        is_same_world = self.terms.is_same_world
        if kind == "table":
            return tables.restored(self.decode(contents), value)
        if kind == "random" and id(value) not in self.own_generators:
            generators.set_state(value, contents)
        elif kind == "stateful":
            value.load_state_dict(self.decode(contents))
        elif kind == "opaque":
            opaque.restore(value, contents, self.decode)
        elif kind == "loader" and self._moves_iterators:
            tracked = TrackedLoader.of(value) or TrackedLoader(value)
            tracked.load_state_at_rest(contents, is_same_world)
        elif kind == "iterator" and (self._moves_iterators or contents[0] == "frame"):
            decode = functools.partial(self._or_none, iterator=value)
            return iterators.restore(contents, value, decode, is_same_world)
        elif kind == "iterator" and contents[0] == "loader":
            # Later parts of the state may refer to the loader.
            self._or_none(contents[1], value)
        return value

    def fill_items(self, container: Any, saved: Any) -> None:
        if saved[0] == "pairs":
            keys, base = self.sequence(saved[1], []), dict_class(container)
            values = self.sequence(saved[2], [dict.get(container, key, UNBOUND) for key in keys])
            base.clear(container)
            for key, value in zip(keys, values, strict=True):
                base.__setitem__(container, key, value)
        elif isinstance(container, set):  # What stays keeps its place, and so the order of `pop`.
            items = self.sequence(saved, [])
            set.difference_update(container, set(container).difference(items))
            set.update(container, items)
            # Objects go by their addresses, so their order differs between any two runs.
            kind: Any = type(next(iter(items), None))
            if kind.__hash__ is not object.__hash__ and list(container) != items:
                self.reordered_sets.append(self.path)
        elif isinstance(container, np.ndarray):
            for index, item in enumerate(self.sequence(saved, list(container.flat))):
                container[np.unravel_index(index, container.shape)] = item
        elif isinstance(container, array.array):
            container[:] = array.array(container.typecode, self.sequence(saved, []))
        else:
            bases: tuple[Any, ...] = kinds.SEQUENCES
            base = next(kind for kind in bases if isinstance(container, kind))
            items = self.sequence(saved, list(base.__iter__(container)))
            base.clear(container)
            base.extend(container, items)

    def fill_attributes(self, owner: Any, saved: dict[str, Any]) -> None:
        present, path = attributes_of(owner), self.path
        for name, encoded in saved.items():
            now, self.path = present.get(name, UNBOUND), f"{path}.{name}"
            value = self.decode(encoded, now)
            if value is not now and value is not UNBOUND:
                set_attribute(owner, name, value)
        self.path = path

    def sequence(self, saved: Any, present: list[Any]) -> list[Any]:
        match saved:
            case ["each", items]:
                values = map(self.decode, items, chain(present, repeat(UNBOUND)))
                return [None if value is UNBOUND else value for value in values]
            case ["data", items]:
                return list(items)
            case ["pieces", pieces]:
                found: list[Any] = []
                for piece in pieces:
                    found += self.sequence(piece, present[len(found) : len(found) + len(piece[1])])
                return found
            case ["numbers", numbers]:  # This and the next are of version 1.
                return list(numbers.tolist())
            case ["scalars", numbers, device]:
                return [tensor.clone() for tensor in numbers.to(own_device(device))]
        raise MisfitError(f"{self.path} was saved as something unknown")

    def _or_none(self, saved: Any, iterator: Any) -> Any:
        """Decode a part of an iterator's state, such as its loader."""
        match saved:
            case ["new", _, _, "loader", _]:  # Version 1 has nothing to make it from.
                return None
        present = iterator.tracked.loader if type(iterator) is Pass else UNBOUND
        return None if (value := self.decode(saved, present)) is UNBOUND else value

    def _reusable(self, present: Any, name: list[str]) -> Any:
        node = self._baseline.by_id.get(id(present))
        is_taken = id(present) in self._reused or bool(node and node.holds(present))
        if is_taken or qualified(class_of(present)) != name:
            return None
        if self._inside_data[np.searchsorted(self._inside_data, id(present), "right") - 1] == id(
            present
        ):
            return None  # Filling it would change the script's data.
        self._reused[id(present)] = present
        return present

    def _new(
        self,
        label: int,
        name: list[str],
        kind: Any,
        contents: Any,
        present: Any,
        attributes: Any = None,
    ) -> Any:
        if kind == "object":
            return self._object(label, name, present, *contents)
        if kind == "iterator":
            made = self.fill(self._passes.get(label, present), kind, contents)
            return UNBOUND if made is None else self._passes.setdefault(label, made)
        if kind == "loader":
            return self._loader(label, name, contents, present, attributes)
        if kind == "random" and present is None:
            attributes = dict(attributes or {})
            seeds = self.decode(attributes.pop("seed_seq", None))
            present = making.generator(self._class(name), contents, seeds)
        if kind in ("tensor", "array", "random", "tuple") and attributes:
            # The encoder has written the attributes first, and a later part may refer to them.
            holder = types.SimpleNamespace(**({} if present is None else attributes_of(present)))
            self.fill_attributes(holder, attributes)
            made = self._with_contents(name, kind, contents, present)
            for attribute in attributes.keys() & vars(holder).keys():
                set_attribute(made, attribute, getattr(holder, attribute))
            return made
        return self._with_contents(name, kind, contents, present)

    def _with_contents(self, name: list[str], kind: Any, contents: Any, present: Any) -> Any:
        if kind in ("tensor", "array") and contents is None:  # Version 1 left out large ones.
            return UNBOUND if present is None else present
        if kind == "tensor":
            values = tensors.made_tensor(contents, self.memory, self.decode)
            is_view = isinstance(contents[0], str) and contents[0] == "view"
            is_shared = is_view and self.memory.is_shared(contents[1])
            return tensors.new_tensor(self._class(name), values, contents[-1], present, is_shared)
        if kind == "array":
            made = tensors.made_array(contents, self.memory)
            return made if type(made) is self._class(name) else made.view(self._class(name))
        if kind == "objects":
            self.fill_items(made := np.empty(contents[0], object), contents[1])
            return made
        if kind == "tuple":
            return making.sequence(self._class(name), self.sequence(contents, list(present or ())))
        if kind == "remade" and contents:
            return iterators.remade(contents[0], *map(self.decode, contents[1:]))
        if kind == "view":  # This is of version 1.
            return self.known(contents).detach()
        if kind == "opaque" and contents:
            return self._opaque(name, present, *contents)
        if present is None and kind != "table":
            self._give_up_on(name)
        return self.fill(present, kind, contents)

    def _loader(
        self, label: int, name: list[str], state: Any, present: Any, attributes: Any
    ) -> Any:
        """Version 1 has no `attributes`. A loader that a running loop moves on has no `state`."""
        if attributes is not None:
            is_used = present is not None and TrackedLoader.of(present)
            if is_used and state and self._moves_iterators and links.is_plain_loader(present):
                present = None  # It may have had other data, and its position would remember that.
            present = self._object(label, name, present, attributes, None)
        return self.fill(self._give_up_on(name) if present is None else present, "loader", state)

    def _opaque(self, name: list[str], present: Any, state: Any, recipe: Any) -> Any:
        if present is None or not opaque.takes_state_in_place(present):
            kind = self._class(name)
            if recipe:
                present = self.decode(recipe)
            elif state and opaque.is_filled_in_c(kind):
                present = kind.__new__(kind)
            elif present is None:
                self._give_up_on(name)
        return self.fill(present, "opaque", state)

    def _object(
        self, label: int, name: list[str], made: Any, attributes: Any, items: Any, how: Any = None
    ) -> Any:
        attributes = dict(attributes)
        maxlen, typecode, factory = (
            attributes.pop(argument, None) if items else None
            for argument in ("maxlen", "typecode", "default_factory")
        )
        if how and how[0] == "function":
            if made is None or definitions.name_of_code(made.__code__) != how[2]:
                cells = [self._cells.setdefault(number, types.CellType()) for number in how[3]]
                made = making.function(how[1], how[2], cells)
        elif how and how[0] == "cache":
            made = made or functools.lru_cache(*how[1:])(self.decode(attributes.pop("__wrapped__")))
            attributes.setdefault("__wrapped__", ["kept"])
        elif how:
            made = making.wrapped_value(self._class(name), how[1])
        elif (parts := _parts_of(self._class(name) if made is None else type(made))) and (
            attributes.keys() >= set(parts)
        ):
            present = {} if made is None else attributes_of(made)
            found = {p: self.decode(attributes.pop(p), present.get(p, UNBOUND)) for p in parts}
            if any(part is UNBOUND for part in found.values()):
                self._give_up_on(name)
            made = making.from_parts(self._class(name), found)
        elif made is None or (isinstance(made, deque) and made.maxlen != maxlen):
            made = making.empty_object(self._class(name), maxlen=maxlen, typecode=typecode)
            if isinstance(made, Optimizer) and "param_groups" in attributes:
                making.begin_optimizer(made)
        self._made[label] = made
        self._remove_the_others(made, attributes)
        self.fill_attributes(made, attributes)
        if factory is not None:
            made.default_factory = self.decode(factory, made.default_factory)
        if items:
            self.fill_items(made, items)
        return made

    def _remove_the_others(self, owner: Any, saved: dict[str, Any]) -> None:
        for name in attributes_of(owner).keys() - saved.keys() - set(_parts_of(type(owner))):
            if self.terms.is_same_code:
                remove_attribute(owner, name)
            else:
                self.added.add((id(owner), name))

    def _named(self, module: str, name: str) -> Any:
        if (found := definition_named(module, name)) is None:
            raise MisfitError(f"{self.path} needs {module}.{name}, which is not there")
        return found

    def _class(self, name: list[str]) -> Any:
        found = definition_named(*name) or making.UNNAMED_CLASSES.get(name[1])
        if isinstance(found, type):
            return found
        values = map(self._baseline.value_of, self._baseline.nodes.values())
        classes = (value if isinstance(value, type) else class_of(value) for value in values)
        return next(
            (kind for kind in classes if qualified(kind) == name), None
        ) or self._give_up_on(name)

    def _give_up_on(self, name: list[str]) -> Any:
        raise MisfitError(f"{self.path} has a {name[1]} that only skipped code would make")


def _parts_of(kind: type) -> tuple[str, ...]:
    return ("target",) if kind is weakref.ref else PARTS.get(kind, ())
