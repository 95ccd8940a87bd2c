"""Note what exists when an inner loop begins.

A resume runs the code before that loop again, and skips the loop's own passes. So a generator or a
hook that was there at the first top will be there again, and one that came later will not.
"""

from __future__ import annotations

import gc
import types
from collections.abc import Iterable
from itertools import compress
from typing import Any

import numpy as np

from resil.resume._source.modules import own_modules
from resil.resume._values.attributes import attributes_of
from resil.resume._values.definitions import module_of
from resil.resume._values.libraries import Libraries
from resil.resume._values.plain import SCALARS

# The garbage collector would go from these into every library, or would miss what they hold.
_DEFINITIONS = (type, types.ModuleType, types.FunctionType, Libraries)
_DEAD_ENDS = {*SCALARS, types.CodeType, types.FrameType}


def ids_in_reach(roots: Iterable[Any]) -> np.ndarray[Any, Any]:
    """It goes level by level at the speed of C, and unlike a snapshot it calls no object's code."""
    seen, level = dict[int, Any](), list(roots)
    while level:
        kinds = set(map(type, level)) - _DEAD_ENDS
        objects = _of_the_kinds(level, kinds)
        by_id = dict(zip(map(id, objects), objects, strict=True))
        new = list(map(by_id.__getitem__, by_id.keys() - seen.keys()))
        seen |= by_id
        definitions = {kind for kind in kinds if issubclass(kind, _DEFINITIONS)}
        level = gc.get_referents(*_of_the_kinds(new, kinds - definitions))
        for definition in _of_the_kinds(new, definitions):
            level += _held_by(definition)
    return np.fromiter(seen, np.int64, len(seen))


def _of_the_kinds(values: list[Any], kinds: set[type]) -> list[Any]:
    return list(compress(values, map(kinds.__contains__, map(type, values))))


def _held_by(definition: Any) -> Iterable[Any]:
    if issubclass(type(definition), types.ModuleType):
        return vars(definition).values() if vars(definition).get("__name__") in own_modules else ()
    if issubclass(type(definition), type):
        is_own = module_of(definition) in own_modules
        return [*vars(definition).values(), *definition.__bases__] if is_own else ()
    return attributes_of(definition).values()
