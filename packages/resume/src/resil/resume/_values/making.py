"""Make an empty object for a restore to fill. No class that a saved state names is ever called."""

from __future__ import annotations

import array
import functools
import random
import sys
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from resil.core.system.gpu import own_device
from resil.resume._report import MisfitError
from resil.resume._values import definitions, kinds

_BASES = (OrderedDict, defaultdict, dict, list, set, bytearray, types.SimpleNamespace)
_BASES += (threading.local,)  # type: ignore[assignment]
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
# Python has no name for these in `builtins`.
UNNAMED_CLASSES = {
    kind.__name__: kind
    for kind in (types.FunctionType, types.MethodType, types.BuiltinFunctionType)
}


def empty_object(kind: Any, *, maxlen: int | None, typecode: str | None) -> Any:
    if issubclass(kind, array.array):
        return array.array.__new__(kind, str(typecode))
    if issubclass(kind, deque):
        made: Any = deque.__new__(kind)
        deque.__init__(made, (), maxlen)
        return made
    base: Any = next((base for base in _BASES if issubclass(kind, base)), object)
    try:
        made = base.__new__(kind)
    except TypeError:
        raise MisfitError(f"only the script can make a {kind.__name__}") from None
    if issubclass(kind, nn.Module):
        nn.Module.__init__(made)
    elif issubclass(kind, DataLoader):
        vars(made)["_iterator"] = None  # It has no workers yet.
    return made


def begin_optimizer(optimizer: Optimizer) -> None:
    """Give it the hooks and the empty state that every optimizer has, as unpickling does."""
    Optimizer.__setstate__(
        optimizer, {"state": defaultdict(dict), "param_groups": [], "defaults": {}}
    )


def from_parts(kind: Any, parts: dict[str, Any]) -> Any:
    """Make one of the callables whose parts cannot be assigned."""
    if kind is types.MethodType:
        return types.MethodType(parts["__func__"], parts["__self__"])
    if kind is types.BuiltinFunctionType:
        return getattr(parts["__self__"], parts["__name__"])
    if kind is functools.partial:
        made: Any = functools.partial(int)
        made.__setstate__((parts["func"], parts["args"], parts["keywords"], {}))
        return made
    if kind is weakref.ref:
        return weakref.ref(parts["target"] if parts["target"] is not None else set[None]())
    return property(parts["fget"], parts["fset"]) if kind is property else kind(parts["__func__"])


def wrapped_value(kind: Any, value: Any) -> Any:
    """Make an object of a subclass of int, float, str or bytes."""
    base: Any = next(base for base in kinds.WRAPPED_VALUES if issubclass(kind, base))
    return base.__new__(kind, value)


def function(module: str, name: list[Any], cells: list[types.CellType]) -> types.FunctionType:
    if (code := definitions.code_named(module, name)) is None:
        raise MisfitError(f"the function {name[0]} of {module} has been changed or removed")
    return types.FunctionType(code, vars(sys.modules[module]), closure=tuple(cells) or None)


def sequence(kind: Any, items: list[Any]) -> Any:
    """Make a tuple or a frozenset, or an object of a subclass."""
    if not issubclass(kind, tuple | frozenset):
        raise MisfitError(f"{kind.__name__} is no longer a tuple")
    in_c = next(base for base in kind.__mro__ if type(vars(base).get("__new__")) is type(len))
    return in_c.__new__(kind, items)


def generator(kind: Any, state: Any, seeds: Any) -> Any:
    """`seeds` is the SeedSequence from which a numpy generator spawns others."""
    if issubclass(kind, np.random.Generator | np.random.RandomState):
        name = state["bit_generator"] if isinstance(state, dict) else "MT19937"
        if name not in _BIT_GENERATORS:
            raise MisfitError(f"only the script can make a {name}")
        base: Any = (
            np.random.Generator if issubclass(kind, np.random.Generator) else np.random.RandomState
        )
        made = base.__new__(kind)
        base.__init__(made, getattr(np.random, name)(seeds or 0))
        return made
    if issubclass(kind, random.Random):
        return random.Random.__new__(kind)
    # The state of a generator on a GPU is a seed and an offset, and that on the CPU is far longer.
    return torch.Generator("cpu" if len(state) > 64 else own_device("cuda"))
