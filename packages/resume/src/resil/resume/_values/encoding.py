"""Describe a value in lists, numbers and tensors, which is all that a checkpoint holds.

A scalar stands for itself, and anything else is a list that begins with a tag. `decoding` reads it.
"""

from __future__ import annotations

import array
import enum
import time
import types
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch.utils.data import Dataset

from resil.checkpoint.internal import generators
from resil.resume._source.modules import own_modules
from resil.resume._values import (
    constants,
    definitions,
    hidden,
    iterators,
    kinds,
    links,
    memory,
    opaque,
    plain,
    tables,
)
from resil.resume._values.attributes import (
    TENSOR_HOOK,
    attributes_of,
    has_items,
    is_object_array,
    items_of,
    keys_of,
)
from resil.resume._values.definitions import definition_named, module_of, qualified
from resil.resume._values.feeds import TrackedLoader
from resil.resume._values.kinds import class_of, kind_of
from resil.resume._values.paths import LEAST_ADDRESS
from resil.resume._values.plain import LONG, MUTABLE, SCALARS
from resil.resume._values.reach import Identity, in_reach
from resil.resume._values.walk import Walk

KEPT = ["kept"]  # A resume leaves in this place what the script has put there.
_WAIT_FOR_FUTURES_S = 1.0  # A batch that a pool fetches ahead is there by then.
_COMPRESSED_ROWS = (torch.sparse_csr, torch.sparse_bsr)


class Encoder:
    def __init__(self, walk: Walk) -> None:
        self._walk, self._baseline, self._elsewhere = walk, walk.baseline, walk.elsewhere
        self._labels: dict[int, int] = {}
        self._labelled: list[Any] = []  # These keep their ids in use.
        self._embedded: set[int] = set()  # These containers are inside plain data that is saved.
        self._cells: dict[int, int] = {}
        self._is_inside = self._is_in_a_data_set = False
        self._patience_s = _WAIT_FOR_FUTURES_S
        self.memory = memory.MemoryMap()
        self.path = ""
        # A resume must find these made by the script itself.
        self.not_reconstructible: dict[Identity, str] = {}
        self.uncapturable: list[str] = []
        self._in_another_result: Callable[[], dict[int, Any]] | None = None
        self.doubts: list[str] = []  # These are not saved either, but may well not matter.

    def saved_containers(self) -> set[int]:
        """Return the ids of the lists, dicts and sets that are saved as new ones."""
        return self._embedded | {id(value) for value in self._labelled if type(value) in MUTABLE}

    def encode(self, value: Any) -> Any:
        if type(value) in SCALARS:
            may_be_an_id = type(value) is int and value >= LEAST_ADDRESS
            node = self._baseline.by_id.get(value) if may_be_an_id else None
            return ["id", node.path] if node else value
        if id(value) in self._labels:
            return ["same", self._labels[id(value)]]
        if id(value) in self._embedded:
            return ["plain", value]  # The record is one pickle, which keeps it one object.
        if id(value) in self._elsewhere.states:
            return KEPT
        node, kind = None if self._is_just_made(value) else self._walk.reach(value), kind_of(value)
        if kind == "constant" and (name := self._name_of(value)):
            return name
        if node:
            return ["known", node.path]
        if self._is_left_to_the_loop(value, kind):
            return KEPT
        if kind in ("outside", "constant"):
            return self._constant(value, kind)
        if type(value) is tuple and SCALARS.issuperset(map(type, value)):
            return ["plain", value]
        if isinstance(value, type | types.ModuleType | types.FunctionType | kinds.CACHE) and (
            name := self._name_of(value)
        ):
            return name
        label = self._labels[id(value)] = len(self._labels)
        self._labelled.append(value)
        with self._inside(value):
            return ["new", label, qualified(class_of(value)), *self._new(value, kind)]

    def attributes(self, owner: Any, found: dict[str, Any]) -> dict[str, Any]:
        path, encoded = self.path, {}
        for name, value in found.items():
            if type(value) not in SCALARS:
                self.path = f"{path}.{name}"
            if name.startswith(TENSOR_HOOK):
                self._record_not_reconstructible(value, "hook", path)
            elif not (name == "grad" and id(owner) in self._elsewhere.weights):
                encoded[name] = self.encode(value)
        self.path = path
        return encoded

    def items(self, container: Any) -> Any:
        if isinstance(container, dict):
            return ["pairs", self.sequence(keys_of(container)), self.sequence(items_of(container))]
        with self._inside(container):
            return self.sequence(items_of(container))

    def sequence(self, items: Sequence[Any]) -> Any:
        if len(items) <= LONG:
            return ["each", list(map(self.encode, items))]
        return ["pieces", list(map(self._piece, plain.pieces(items)))]

    def contents(self, value: Any, kind: kinds.Kind) -> Any:
        """Describe what is in a value that is not made of attributes and items."""
        if kind == "tensor":
            return self._tensor(value)
        if kind == "array":
            form = constants.describe(value.dtype), value.shape, value.strides
            return ["view", self.memory.add(value), *form]
        if kind == "table":
            return self._encode_result(lambda: tables.plain_form(value))
        if kind == "random":
            return generators.state_of(value)
        if kind == "stateful":
            return self._encode_result(value.state_dict)
        if kind == "loader":
            tracked = TrackedLoader.of(value)
            is_elsewhere = id(tracked) in self._elsewhere.driven or self._elsewhere.has_a_trainer
            return tracked.state_at_rest() if tracked and not is_elsewhere else None
        if kind == "iterator" and id(value) not in self._elsewhere.driven:
            if (state := iterators.state_of(value, self.encode)) is None:
                self.record_uncapturable(value, is_open=True)
            return state
        return None

    def opaque_state(self, value: Any) -> list[Any] | None:
        return opaque.state_of(value, self._encode_result)

    def _encode_result(self, make: Callable[[], Any]) -> Any:
        """A restore needs this whole at once, and fills the known lists and dicts only later."""
        outer, self._in_another_result = self._in_another_result, cache(lambda: _by_id(make()))
        try:
            return self.encode(make())
        finally:
            self._in_another_result = outer

    def _is_just_made(self, value: Any) -> bool:
        """It may have the address of a container that was freed. A second result lacks it."""
        if not (self._in_another_result and type(value) in MUTABLE):
            return False
        return bool(self._baseline.node_of(value)) and id(value) not in self._in_another_result()

    def record_uncapturable(self, value: object, *, is_open: bool = False) -> None:
        what = f"open {type(value).__name__}" if is_open else type(value).__name__
        self.uncapturable.append(_named(self.path, what))

    def record_doubt(self, value: object, words: str) -> None:
        if id(value) not in self._elsewhere.driven:  # A running loop's items are taken again.
            self.doubts.append(words.format(self.path))

    def _piece(self, items: Sequence[Any]) -> Any:
        ids, by_id = plain.containers_in(items), self._baseline.by_id
        has_ids = type(items[0]) is int and items[0] in by_id
        # A container that has a label or a node must be saved by that, to stay one object.
        if ids is None or has_ids or self._labels.keys() & ids or by_id.keys() & ids:
            return ["each", list(map(self.encode, items))]
        self._embedded |= ids
        return ["data", items]

    def _is_left_to_the_loop(self, value: Any, kind: kinds.Kind) -> bool:
        is_driven = kind in ("iterator", "remade") and id(value) in self._elsewhere.driven
        return is_driven or id(value) in self._walk.driven_parts

    def _name_of(self, value: Any) -> list[Any] | None:
        if name := constants.name_in_torch(value):
            return ["named", "torch", name]
        module, name = qualified(type(value) if isinstance(value, enum.Enum) else value)
        name += f".{value.name}" if isinstance(value, enum.Enum) else ""
        if type(value).__name__ == "builtin_function_or_method" and module == "torch":
            name = value.__name__  # Its qualified name has that of a hidden class.
        if definition_named(module, name) is not value:
            return None
        if not self._will_be_imported(module):
            if isinstance(value, types.ModuleType):
                return KEPT  # The `import` runs again before the module is used.
            self._record_not_reconstructible(value)
        return ["named", module, name]

    def _constant(self, value: Any, kind: kinds.Kind) -> Any:
        if isinstance(value, constants.PLAIN):
            return ["plain", value]
        if type(value) in constants.REDUCIBLE:
            maker, arguments = value.__reduce__()[:2]
            return ["made", qualified(maker), list(map(self.encode, arguments))]
        if shared := tables.arrow_memory(value):
            for node in self._baseline.nodes.values():
                if node.type is type(value) and tables.arrow_memory(node.value()) == shared:
                    return ["known", node.path]
        if type(value) is futures.Future:
            began = time.monotonic()
            futures.wait([value], max(self._patience_s, 0))
            self._patience_s -= time.monotonic() - began
        if recipe := constants.recipe_for(value):
            return ["recipe", recipe[0], list(map(self.encode, recipe[1]))]
        access = hidden.of_class(type(value)) if hidden.sign_of(value) is not None else None
        # A variable may well lack its link, as the script makes that again before it uses it.
        if kind == "constant" or self._is_inside or (access and not access.doubt):
            self._record_not_reconstructible(value)
        elif access:
            self.record_doubt(value, access.doubt)
        if kind == "constant":
            return ["present", qualified(type(value))]
        numbers = {n: held for n, held in attributes_of(value).items() if type(held) in SCALARS}
        return ["kept", qualified(type(value)), numbers] if numbers else KEPT

    def _new(self, value: Any, kind: kinds.Kind) -> list[Any]:
        """Return its kind, its contents and its attributes."""
        if kind == "remade":
            if (recipe := iterators.recipe_for(value)) is None:
                self.record_uncapturable(value, is_open=True)
            return [kind, recipe and [recipe[0], *map(self.encode, recipe[1:])]]
        if kind == "opaque":
            return [kind, self._opaque(value)]
        if kind == "stateful" and kinds.is_all_in_python(type(value)):
            kind = "object"  # Nothing else could make it.
        if not self._can_be_made(value, kind):
            self._record_not_reconstructible(value)
        if kind in ("iterator", "stateful", "table"):
            return [kind, self.contents(value, kind)]
        if isinstance(value, type | types.ModuleType):
            return ["opaque", None]
        found = attributes_of(value)
        if kind == "object":
            found |= {name: getattr(value, name) for name in _arguments_of(value)}
            attributes = self.attributes(value, found)
            return [
                kind,
                [attributes, self.items(value) if has_items(value) else None, *self._how(value)],
            ]
        if is_object_array(value):
            return ["objects", [value.shape, self.items(value)]]
        attributes = self.attributes(value, found)
        return [
            kind,
            self.items(value) if kind == "tuple" else self.contents(value, kind),
            attributes,
        ]

    def _how(self, value: Any) -> list[Any]:
        """Return what else it takes to make an object, if anything."""
        if isinstance(value, types.FunctionType):
            cells = [
                self._cells.setdefault(id(c), len(self._cells)) for c in value.__closure__ or ()
            ]
            code = definitions.name_of_code(value.__code__)
            return [["function", value.__globals__["__name__"], code, cells]]
        if isinstance(value, kinds.CACHE):
            return [["cache", *value.cache_parameters().values()]]
        for base in kinds.WRAPPED_VALUES:
            if isinstance(value, base):
                return [["value", base.__getnewargs__(value)[0]]]  # type: ignore[arg-type]
        return []

    def _can_be_made(self, value: Any, kind: kinds.Kind) -> bool:
        made = class_of(value)
        if made is types.FunctionType:
            module, code = (
                value.__globals__.get("__name__"),
                definitions.name_of_code(value.__code__),
            )
            is_found = self._will_be_imported(module) and definitions.code_named(module, code)
            is_whole = not links.is_machinery_module(module)
            return bool(is_found and is_whole) and not definitions.shares_a_changing_variable(value)
        if kind == "iterator":
            return made is not types.GeneratorType or not value.gi_frame
        if kind == "loader":
            return links.is_plain_loader(value)
        if kind == "tensor":
            return (
                memory.is_strided(value)
                or made is torch.Tensor
                or id(value) in self._elsewhere.weights
            )
        if kind == "stateful" or isinstance(value, type | types.ModuleType):
            return False
        if kind == "object" and links.has_machinery(made):
            return False
        is_named = definition_named(*qualified(made)) is made or module_of(made) == "builtins"
        return (is_named and self._will_be_imported(module_of(made))) or bool(
            self._baseline.node_of(made)
        )

    def _will_be_imported(self, module: str) -> bool:
        return module in self._baseline.modules or module in own_modules

    def _tensor(self, tensor: Any) -> Any:
        role = ("leaf" if tensor.is_leaf else "result") if tensor.requires_grad else "plain"
        if memory.is_strided(tensor):
            form = str(tensor.dtype), tuple(tensor.shape), tensor.stride()
            return ["view", self.memory.add(tensor), *form, role]
        if tensor.layout == torch.strided:
            return [memory.local_values(tensor), tensor.device.type, role]
        tensor = tensor.detach()
        if tensor.layout == torch.sparse_coo:
            parts = [tensor._indices(), tensor._values(), tensor.is_coalesced()]  # noqa: SLF001 - the public ones refuse an uncoalesced tensor
        elif tensor.layout in _COMPRESSED_ROWS:
            parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
        else:
            parts = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
        return [
            "sparse",
            self._encode_result(lambda: [tensor.layout, tuple(tensor.shape), *parts]),
            role,
        ]

    def _opaque(self, value: Any) -> Any:
        state = self.opaque_state(value)
        recipe = constants.recipe_for(value)
        if not (recipe or (state and opaque.can_be_made(value))):
            self._record_not_reconstructible(value)
        is_unreadable = state is None and opaque.sign_of(value) == opaque.UNREADABLE
        if (is_unreadable or (opaque.is_file(value) and not state)) and not self._is_in_a_data_set:
            self.record_uncapturable(value)
        return [state, recipe and ["recipe", recipe[0], list(map(self.encode, recipe[1]))]]

    @contextmanager
    def _inside(self, value: Any) -> Iterator[None]:
        before = self._is_inside, self._is_in_a_data_set
        self._is_inside = True
        self._is_in_a_data_set |= issubclass(type(value), Dataset)
        yield
        self._is_inside, self._is_in_a_data_set = before

    def _record_not_reconstructible(self, value: object, what: str = "", path: str = "") -> None:
        self.not_reconstructible[id(value), type(value)] = _named(
            path or self.path, what or type(value).__name__
        )


def _by_id(root: Any) -> dict[int, Any]:
    return {id(value): value for value in in_reach([root])}


def _named(path: str, what: str) -> str:
    return f"{path} ({'an' if what[:1].lower() in 'aeio' else 'a'} {what})"


def _arguments_of(value: object) -> list[str]:
    """These belong to a container, but are neither among its items nor in its `__dict__`."""
    if issubclass(type(value), deque | array.array):
        return ["maxlen" if isinstance(value, deque) else "typecode"]
    return (
        ["default_factory"] if hasattr(type(value), "default_factory") and has_items(value) else []
    )
