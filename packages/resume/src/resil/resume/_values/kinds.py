"""Say what kind of thing a value is, which decides how it is compared, saved and restored."""

from __future__ import annotations

import argparse
import array
import ctypes
import functools
import io
import struct
import types
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import Dataset, Sampler

from resil.checkpoint.internal import is_generator, is_loader
from resil.resume._hints import HINTS
from resil.resume._source.modules import own_modules
from resil.resume._values import constants, links, tables
from resil.resume._values.definitions import module_of
from resil.resume._values.feeds import Pass
from resil.resume._values.plain import SCALARS

Kind = Literal[
    "scalar",
    "constant",  # It cannot change, and is saved by its name or by how to make it.
    "outside",  # It is a link to the outside world, which a resume does not take back.
    "tuple",
    "tensor",
    "array",
    "random",
    "loader",
    "iterator",  # It is moved on in place, as a generator is.
    "remade",  # It is one of Python's own iterators, which is made anew at its place.
    "stateful",  # It has state_dict and load_state_dict.
    "table",
    "object",  # All of it is in its attributes and its items.
    "opaque",  # Its state is in C, and only `__reduce_ex__` may show it.
]

SEQUENCES = (list, set, deque, bytearray, array.array)
CACHE = type(functools.cache(int))
WRAPPED_VALUES = (int, float, str, bytes)  # A subclass of one of these may add attributes.

_CALLABLES = (types.MethodType, functools.partial, staticmethod, classmethod, property, weakref.ref)
_OBJECTS = (nn.Module, Optimizer, Dataset, Sampler, dict, *SEQUENCES, *_CALLABLES, *WRAPPED_VALUES)
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
_DEFINITIONS = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, CACHE)
_C_DATA = (ctypes.Array, ctypes.Structure, ctypes.c_int.__base__)

_kinds: dict[type, Kind] = {}


def kind_of(value: Any) -> Kind:
    if type(value) in SCALARS:
        return "scalar"
    if (kind := _kinds.get(type(value))) is None:
        kind = _kinds[type(value)] = _kind_of_class(value)
    if links.is_link(value):
        return "outside"
    if kind == "tensor" and (value.is_quantized or value.is_meta or value.is_nested):
        return "opaque"
    if kind == "constant":
        return "object" if _may_hold_state(value) else kind
    is_tracked = HINTS.tracked and any(value is tracked for tracked in HINTS.tracked.values())
    return "stateful" if is_tracked and has_state(value) and not is_trainable(value) else kind


def is_trainable(value: object) -> bool:
    """Whether it is a module or an optimizer. Those of accelerate and Fabric only wrap one."""
    if issubclass(type(value), Optimizer):
        return "param_groups" in vars(value)
    return issubclass(type(value), nn.Module)


@functools.lru_cache(maxsize=4096)
def is_scheduler(kind: Any) -> bool:
    return any("Scheduler" in base.__name__ for base in kind.__mro__)


def has_state(value: object) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def has_own_state_dict(optimizer: Any) -> bool:
    """One that a script has written often leaves state out, or stores it under ids."""
    return module_of(type(optimizer).state_dict) in own_modules


def is_c_data(value: object) -> bool:
    """`multiprocessing.Value` and `Array` keep their numbers in these."""
    return issubclass(type(value), _C_DATA)  # type: ignore[arg-type]


def class_of(value: object) -> type:
    """A loader that is followed has a class of its own, which stands for the script's."""
    kind: type = vars(type(value)).get("_resil_class", type(value))
    return kind


@functools.lru_cache(maxsize=4096)
def slots_of(kind: Any) -> tuple[str, ...]:
    classes = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    members = (member for namespace in classes for member in namespace.items())
    return tuple(name for name, member in members if isinstance(member, types.MemberDescriptorType))


def is_all_in_python(kind: Any) -> bool:
    """A class that was written in Python has room only for its slots and for two pointers."""
    pointers = len(slots_of(kind)) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    return bool(kind.__basicsize__ <= object.__basicsize__ + pointers * struct.calcsize("P"))


def _kind_of_class(value: Any) -> Kind:
    kind: Any = type(value)
    if issubclass(kind, torch.Tensor):
        return "tensor"
    if issubclass(kind, np.ndarray):
        return "array"
    if issubclass(kind, _DEFINITIONS) or constants.is_constant_class(kind):
        return "constant"
    if issubclass(kind, tuple | frozenset):
        return "tuple"
    if tables.is_table(value):
        return "table"
    if is_generator(value):
        return "random"
    if is_loader(value):
        return "loader"
    if kind in (Pass, types.GeneratorType) or kind.__name__.endswith("DataLoaderIter"):
        return "iterator"
    if issubclass(kind, Iterator) and getattr(kind, "__module__", "") in ("builtins", "itertools"):
        return "remade"
    has_a_scaler = kind.__name__ == "Fabric"
    if issubclass(kind, (*_OBJECTS, *_NAMESPACES)) or is_scheduler(kind) or has_a_scaler:
        return "object"
    if links.is_link_class(kind) or kind.__name__.endswith(_PARTS_OF_PYTHON):
        return "outside"
    if module_of(kind) == "multiprocessing.connection":
        return "opaque"  # It leads to another process, as to a simulator's.
    if module_of(kind) == "_thread" or tables.is_arrow_data_set(kind):
        return "object"
    if has_state(value) and not links.is_own_class(kind):
        return "stateful"
    return "object" if is_all_in_python(kind) and not issubclass(kind, io.IOBase) else "opaque"


_PARTS_OF_PYTHON = ("_descriptor", "-wrapper", "dict_keys", "dict_values", "dict_items")
_PARTS_OF_PYTHON += ("_tuplegetter", "ProxyType")  # type: ignore[assignment]


def _may_hold_state(value: Any) -> bool:
    """The script's modules, classes and functions can, and so can any closure."""
    if isinstance(value, types.FunctionType):
        module = str(value.__globals__.get("__name__"))
        is_made_at_run_time = bool(value.__closure__) or "<" in value.__qualname__
        return (
            module in own_modules
            or module_of(value) in own_modules
            or (is_made_at_run_time and not links.is_machinery_module(module))
        )
    if isinstance(value, types.BuiltinFunctionType):  # It may be a method, as `losses.append` is.
        return not isinstance(value.__self__, types.ModuleType | type | None)
    if isinstance(value, types.ModuleType):
        return vars(value).get("__name__") in own_modules
    is_definition = isinstance(value, type | CACHE)
    return is_definition and module_of(value) in own_modules and not constants.is_enum(value)
