"""Make values from what `encoding` wrote. An object that the script has built anew is reused."""

from __future__ import annotations

import array
import random
from collections import OrderedDict, deque
from itertools import chain, repeat
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from resil.checkpoint.internal import fill, generators
from resil.resume._report import MisfitError, refuse
from resil.resume._values import iterators, kinds, tables
from resil.resume._values.baseline import Baseline
from resil.resume._values.feeds import TrackedLoader
from resil.resume._values.kinds import attributes_of, definition_named, qualified, set_attribute
from resil.resume._values.scopes import UNBOUND


class Decoder:
    def __init__(self, baseline: Baseline, moves_iterators: bool, is_same_world: bool) -> None:
        self._baseline, self._is_same_world = baseline, is_same_world
        self._moves_iterators = moves_iterators
        self._made: dict[int, Any] = {}
        self._reused: set[int] = set()
        self.path = ""

    def decode(self, saved: Any, present: Any = UNBOUND) -> Any:
        """Return UNBOUND if the place is to be left as it is."""
        match saved:
            case ["known", path]:
                return self._known(path)
            case ["same", label]:
                return self._made.get(label, present)
            case ["kept"]:
                return present
            case ["plain", value]:
                return value
            case ["named", module, name]:
                return self._named(module, name)
            case ["made", maker, arguments] if issubclass(
                kind := self._named(*maker), kinds.REDUCIBLE
            ):
                return kind(*map(self.decode, arguments))
            case ["new", label, name, kind, contents]:
                is_stale = id(present) in self._baseline.by_id or id(present) in self._reused
                fits = not is_stale and qualified(type(present)) == name
                self._reused.add(id(present) if fits else 0)
                self._made[label] = self._new(
                    label, name, kind, contents, present if fits else None
                )
                return self._made[label]
            case list():
                raise MisfitError(f"{self.path} was saved as something unknown")
        return saved

    def fill(self, value: Any, kind: kinds.Kind, contents: Any) -> Any:
        """Undo `Encoder.contents`, in place."""
        if contents is None:
            return value
        if kind == "tensor":
            if value.shape != contents[0].shape:
                value.data = torch.empty_like(contents[0], device=value.device)
            if value.is_leaf and not value.is_inference():
                value.requires_grad_(contents[2] == "leaf")
            fill(value, contents[0])
        elif kind == "array":
            if value.shape != contents.shape:
                raise MisfitError(f"{self.path} had the shape {contents.shape}")
            value[...] = contents
        elif kind == "table":
            return tables.restored(self.decode(contents), value)
        elif kind == "random":
            generators.set_state(value, contents)
        elif kind == "stateful":
            value.load_state_dict(self.decode(contents))
        elif kind == "loader" and self._moves_iterators:
            (TrackedLoader.of(value) or TrackedLoader(value)).load_state_at_rest(
                contents, self._is_same_world
            )
        elif kind == "iterator" and (self._moves_iterators or contents[0] == "frame"):
            return iterators.restore(contents, value, self._or_none, self._is_same_world)
        return value

    def fill_items(self, container: Any, saved: Any) -> None:
        if saved[0] != "pairs":
            items = self._sequence(saved, [] if isinstance(container, set) else list(container))
            if isinstance(container, array.array):
                container[:] = array.array(container.typecode, items)
                return
            base: Any = next(kind for kind in kinds.SEQUENCES if isinstance(container, kind))
            base.clear(container)
            (set.update if base is set else base.extend)(container, items)
            return
        keys, base = self._sequence(saved[1], []), dict
        values = self._sequence(saved[2], [dict.get(container, key, UNBOUND) for key in keys])
        base = OrderedDict if isinstance(container, OrderedDict) else dict
        base.clear(container)
        for key, value in zip(keys, values, strict=True):
            base.__setitem__(container, key, value)

    def fill_attributes(self, owner: Any, saved: dict[str, Any]) -> None:
        present = attributes_of(owner)
        for name, encoded in saved.items():
            now = present.get(name, UNBOUND)
            value = self.decode(encoded, now)
            if value is not now and value is not UNBOUND:
                set_attribute(owner, name, value)

    def _or_none(self, saved: Any) -> Any:
        """What the script cannot have made here is left out."""
        is_made_elsewhere = type(saved) is list and saved[0] == "new" and saved[3] == "loader"
        value = UNBOUND if is_made_elsewhere else self.decode(saved)
        return None if value is UNBOUND else value

    def _sequence(self, saved: Any, present: list[Any]) -> list[Any]:
        if saved[0] == "numbers":
            return list(saved[1].tolist())
        if saved[0] == "scalars":
            return [tensor.clone() for tensor in saved[1].to(saved[2])]
        values = map(self.decode, saved[1], chain(present, repeat(UNBOUND)))
        return [None if value is UNBOUND else value for value in values]

    def _new(self, label: int, name: list[str], kind: Any, contents: Any, present: Any) -> Any:
        if kind == "view":
            return self._known(contents).detach()
        if kind == "tuple":
            items, made = self._sequence(contents, list(present or ())), self._class(name)
            return tuple.__new__(made, items) if hasattr(made, "_fields") else made(items)
        if kind in ("tensor", "array") and contents is None:  # It was too large for this record.
            return UNBOUND if present is None else present
        if kind == "tensor" and (present is None or contents[2] != "leaf"):
            return _tensor(
                contents[0], contents[1], contents[2], is_parameter=name[1] == "Parameter"
            )
        if kind == "array":
            return contents.copy()
        if kind == "object":
            return self._object(label, name, contents[0], contents[1], present)
        if present is None and kind == "random":
            present = _generator(self._class(name), contents)
        elif present is None and kind not in ("iterator", "table"):
            raise MisfitError(f"{self.path} has a {name[1]} that only skipped code would make")
        made = self.fill(present, kind, contents)
        return UNBOUND if made is None else made

    def _object(self, label: int, name: list[str], attributes: Any, items: Any, made: Any) -> Any:
        attributes = dict(attributes)
        maxlen, typecode = (
            attributes.pop(n, None) if items else None for n in ("maxlen", "typecode")
        )
        factory = attributes.pop("default_factory", None) if items else None
        if made is None:
            kind = self._class(name)
            made = kind(typecode) if typecode else kind.__new__(kind)
            if isinstance(made, deque):
                deque.__init__(made, (), maxlen)
            elif isinstance(made, nn.Module):
                nn.Module.__init__(made)
            elif isinstance(made, Optimizer) and "param_groups" in attributes:
                groups, defaults = (
                    self.decode(attributes.pop(n)) for n in ("param_groups", "defaults")
                )
                Optimizer.__init__(made, groups, defaults)
        self._made[label] = made
        if factory is not None:
            made.default_factory = self.decode(factory, made.default_factory)
        self.fill_attributes(made, attributes)
        if items:
            self.fill_items(made, items)
        return made

    def _known(self, path: str) -> Any:
        if path not in self._baseline.nodes:
            raise MisfitError(f"it had {path}, which is gone")
        return self._baseline.nodes[path].value

    def _named(self, module: str, name: str) -> Any:
        if (found := definition_named(module, name)) is None:
            raise MisfitError(f"{self.path} needs {module}.{name}, which is not there")
        return found

    def _class(self, name: list[str]) -> Any:
        if found := definition_named(*name):
            return found
        classes = (
            n.value if isinstance(n.value, type) else type(n.value)
            for n in self._baseline.nodes.values()
        )
        if not (found := next((kind for kind in classes if qualified(kind) == name), None)):
            raise MisfitError(f"{self.path} has a {name[1]} that only skipped code would make")
        return found


class _LostGraph(torch.autograd.Function):
    """A restored result has no graph, so a gradient through it would go missing in silence."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone()

    @staticmethod
    def backward(context: Any, *gradients: Any) -> None:
        refuse(
            "the loop sends gradients through a tensor of an earlier step, whose graph cannot be "
            "saved. Call resil.resume.mark_loop() in the loop around it, and add --fresh"
        )


def _tensor(saved: torch.Tensor, device: str, role: str, is_parameter: bool) -> torch.Tensor:
    tensor = saved.to(device, copy=True)
    if is_parameter:
        return nn.Parameter(tensor, requires_grad=role == "leaf")
    tensor.requires_grad_(role != "plain")
    with torch.enable_grad():
        return _LostGraph.apply(tensor) if role == "result" else tensor  # type: ignore[no-untyped-call]


def _generator(kind: Any, state: Any) -> Any:
    if issubclass(kind, np.random.Generator | np.random.RandomState) and isinstance(state, dict):
        return kind(getattr(np.random, state["bit_generator"])())
    return kind(0) if issubclass(kind, random.Random) else kind()
