"""Turn what a replay buffer holds into values that `pack` takes, and back."""

from __future__ import annotations

import functools
import sys
from collections import deque
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from resil.checkpoint._errors import CheckpointError, UnsavableError
from resil.checkpoint._state.data.reachable import SCALARS, slots_of
from resil.core.text import is_library

_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}


@functools.lru_cache(maxsize=1024)
def is_the_scripts(kind: Any) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return kind.__module__ == "__main__" or bool(file and not is_library(file))


def flattened(value: Any) -> Any:
    """Raises UnsavableError. Each list in the result begins with a tag."""
    kind = type(value)
    if kind in SCALARS or kind in (bytes, np.ndarray) or issubclass(kind, np.generic | PurePath):
        return value
    if kind is torch.Tensor and value.is_cpu and not value.requires_grad:
        return value
    if kind in _SEQUENCES.values():
        return [kind.__name__, list(map(flattened, value))]
    if kind is deque:
        return ["deque", list(map(flattened, value)), value.maxlen]
    if kind is dict:
        return ["dict", flattened(list(value.items()))]
    name = [kind.__module__, kind.__qualname__]
    if _class_named(*name) is kind:
        if issubclass(kind, tuple):
            return ["named tuple", flattened(list(value)), name]
        if kind.__base__ is object and not any(slots_of(value)):
            return ["record", flattened(vars(value)), name]
    raise UnsavableError(f"it holds a {kind.__name__}")


def rebuilt(saved: Any) -> Any:
    """It calls no class that the saved state names."""
    match saved:
        case ["deque", items, maxlen]:
            return deque(map(rebuilt, items), maxlen)
        case ["dict", pairs]:
            return dict(rebuilt(pairs))
        case ["named tuple" | "record" as tag, contents, [module, name]]:
            if not (kind := _class_named(module, name)):
                raise CheckpointError(f"the data held a {name}, which {module} no longer has")
            if tag == "named tuple":
                return tuple.__new__(kind, rebuilt(contents))
            record = object.__new__(kind)
            vars(record).update(rebuilt(contents))
            return record
        case [tag, items]:
            return _SEQUENCES[tag](map(rebuilt, items))
    return saved


def _class_named(module: str, name: str) -> Any:
    found = vars(sys.modules[module]).get(name) if module in sys.modules else None
    return found if isinstance(found, type) and is_the_scripts(found) else None
