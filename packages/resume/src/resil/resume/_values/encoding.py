"""Describe a value in lists, numbers and tensors, which is all that a checkpoint holds.

A scalar stands for itself, and anything else is a list that begins with a tag. `decoding` reads it.
"""

from __future__ import annotations

import array
import enum
import types
from collections import deque
from collections.abc import Container, Mapping
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer
from torch.utils.data import Dataset

from resil.checkpoint.internal import generators
from resil.resume._values import iterators, kinds, tables
from resil.resume._values.baseline import Baseline, Node
from resil.resume._values.feeds import TrackedLoader
from resil.resume._values.kinds import SCALARS, SEQUENCES, attributes_of, kind_of, qualified

_PACKED_FROM = 32  # A longer list of numbers is quicker to store as a tensor.
_PACKED = {float: ("d", torch.float64), int: ("q", torch.int64)}
PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


class Encoder:
    def __init__(
        self,
        baseline: Baseline,
        weights: Mapping[int, Node | None],
        elsewhere: Container[int],
        most_bytes: float,
    ) -> None:
        """`weights` go by address. What is `elsewhere` is saved by other means, and goes by id."""
        self._baseline, self._weights, self._elsewhere = baseline, weights, elsewhere
        self._bytes_left = most_bytes
        self._labels: dict[int, tuple[int, Any]] = {}  # The objects keep their ids in use.
        self.path = ""
        self.not_reconstructible: dict[
            int, str
        ] = {}  # A resume must find these made by the script itself.
        self.uncapturable: list[str] = []

    def encode(self, value: Any) -> Any:
        if type(value) in SCALARS:
            return value
        node = self._baseline.by_id.get(id(value))
        if node and (node.kind not in ("tuple", "constant") or self._constant(value) is None):
            return ["known", node.path]
        if id(value) in self._labels:
            return ["same", self._labels[id(value)][0]]
        kind = kind_of(value)
        if kind == "outside":
            return ["kept"]
        if constant := self._constant(value):
            return constant
        self._labels[id(value)] = len(self._labels), value
        return ["new", len(self._labels) - 1, qualified(type(value)), *self._new(value, kind)]

    def contents(self, value: Any, kind: kinds.Kind) -> Any:
        """Describe what is in a value that is not made of attributes."""
        if kind == "tensor":
            return self._tensor(value)
        if kind == "array":
            return value.view(type=np.ndarray) if self._has_room(value.nbytes) else None
        if kind == "table":
            return self.encode(tables.plain_form(value))
        if kind == "random":
            return generators.state_of(value)
        if kind == "stateful":
            return self.encode(value.state_dict())
        if kind == "loader":
            tracked = TrackedLoader.of(value)
            return (
                tracked.state_at_rest() if tracked and id(tracked) not in self._elsewhere else None
            )
        if kind == "iterator" and id(value) not in self._elsewhere:
            if (state := iterators.state_of(value, self.encode)) is None:
                what = "generator" if type(value) is types.GeneratorType else type(value).__name__
                self.uncapturable.append(f"{self.path} (an open {what})")
            return state
        return None

    def items(self, value: Any) -> Any:
        if isinstance(value, dict):
            return ["pairs", self._sequence(list(dict.keys(value))), self._values(value)]
        return self._sequence(list(value))

    def _values(self, mapping: dict[Any, Any]) -> Any:
        return self._sequence(list(dict.values(mapping)))

    def _sequence(self, items: list[Any]) -> Any:
        classes = set(map(type, items))
        if len(items) > _PACKED_FROM and len(classes) == 1:
            if (kind := classes.pop()) in _PACKED and _fits_64_bits(items, kind):
                code, dtype = _PACKED[kind]
                return ["numbers", torch.frombuffer(array.array(code, items), dtype=dtype)]
            is_alike = kind is torch.Tensor and len(set(map(_make_of, items))) == 1
            if is_alike and not (items[0].ndim or items[0].requires_grad):
                return ["scalars", torch.stack(items), items[0].device.type]
            classes = {kind}
        return ["each", items if classes <= SCALARS else list(map(self.encode, items))]

    def _constant(self, value: Any) -> list[Any] | None:
        if isinstance(value, enum.Enum):
            return ["named", type(value).__module__, f"{type(value).__qualname__}.{value.name}"]
        if isinstance(value, kinds.PLAIN):
            is_text = isinstance(value, np.generic) and value.dtype.kind not in "biuf"
            return ["plain", str(value) if is_text else value]
        if isinstance(value, kinds.REDUCIBLE):
            reduced: Any = value.__reduce__()
            maker, arguments = reduced[:2]
            return ["made", qualified(maker), list(map(self.encode, arguments))]
        if type(value) is tuple and SCALARS.issuperset(map(type, value)):
            return ["plain", value]
        is_definition = isinstance(value, type | types.ModuleType | types.FunctionType)
        is_definition |= kind_of(value) == "constant"
        if is_definition and kinds.definition_named(*qualified(value)) is value:
            return ["named", *qualified(value)]
        return None

    def _new(self, value: Any, kind: kinds.Kind) -> list[Any]:
        if kind == "tuple":
            return [kind, self.items(value)]
        if kind == "tensor" and (view := self._view(value)):
            return view
        is_data = issubclass(type(value), Dataset)
        is_weight = id(value) in self._elsewhere and kind == "tensor"
        is_odd = kind == "tensor" and type(value) not in PLAIN_TENSORS
        if (
            kind in ("opaque", "constant")
            or is_data
            or is_weight
            or is_odd
            or kinds.is_config(value)
        ):
            self._record_not_reconstructible(value)
            return ["opaque", None]
        is_named = kinds.definition_named(*qualified(type(value))) is type(value)
        if (
            kind in ("loader", "stateful")
            or (kind == "object" and not is_named)
            or (type(value) is types.GeneratorType and value.gi_frame)
        ):
            self._record_not_reconstructible(value)
        if kind != "object":
            return [kind, self.contents(value, kind)]
        attributes = attributes_of(value)
        if isinstance(value, Optimizer) and id(value) not in self._elsewhere:
            attributes |= {"state": value.state} if kinds.is_trainable(value) else {}
        attributes |= {name: getattr(value, name) for name in _arguments_of(value)}
        items = self.items(value) if isinstance(value, (dict, *SEQUENCES)) else None
        encoded = {name: self.encode(attribute) for name, attribute in attributes.items()}
        return [kind, [encoded, items]]

    def _view(self, tensor: torch.Tensor) -> list[Any] | None:
        """`best = model.state_dict()` is no copy, and must not become one."""
        node = self._weights.get(tensor.data_ptr()) if type(tensor) is torch.Tensor else None
        is_whole = node and (node.value.shape, node.value.stride()) == (
            tensor.shape,
            tensor.stride(),
        )
        return ["view", node.path] if node and is_whole else None

    def _tensor(self, tensor: torch.Tensor) -> Any:
        if not self._has_room(tensor.nbytes):
            return None
        role = "leaf" if tensor.is_leaf else "result"
        return [tensor.detach(), tensor.device.type, role if tensor.requires_grad else "plain"]

    def _has_room(self, size: int) -> bool:
        has_room = size <= self._bytes_left
        if has_room:
            self._bytes_left -= size
        return has_room

    def _record_not_reconstructible(self, value: object) -> None:
        if id(value) not in self._elsewhere or kind_of(value) != "iterator":
            self.not_reconstructible[id(value)] = f"{self.path} (a {type(value).__name__})"


def _arguments_of(value: object) -> list[str]:
    """These belong to a container, but are neither among its items nor in its `__dict__`."""
    if isinstance(value, deque | array.array):
        return ["maxlen" if isinstance(value, deque) else "typecode"]
    return ["default_factory"] if hasattr(type(value), "default_factory") else []


def _fits_64_bits(numbers: list[Any], kind: type) -> bool:
    return kind is float or -(2**63) <= min(numbers) <= max(numbers) < 2**63


def _make_of(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device
