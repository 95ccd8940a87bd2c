"""Note what exists when an inner loop begins.

A resume runs the code before that loop again, and skips the loop's own passes. So a generator or a
hook that was there at the first top will be there again, and one that came later will not.
"""

from __future__ import annotations

import gc
import types
import weakref
from collections import OrderedDict
from collections.abc import Iterable
from itertools import compress
from typing import Any

import numpy as np
import torch

from resil.resume._source.modules import own_modules
from resil.resume._values.attributes import attributes_of
from resil.resume._values.definitions import module_of
from resil.resume._values.libraries import Libraries
from resil.resume._values.plain import SCALARS

# The garbage collector would go from these into every library, or would miss what they hold.
_DEFINITIONS = (type, types.ModuleType, types.FunctionType, Libraries)
_DEAD_ENDS = {*SCALARS, types.CodeType, types.FrameType}
_DATA = (torch.Tensor, np.ndarray)  # A resume can make these itself.

Identity = tuple[int, type]  # It has an object's id and its class.


class Existing:
    """These objects existed at one time. A new one may get the address of one that is freed."""

    def __init__(self, roots: Iterable[Any]) -> None:
        objects = in_reach(roots)
        kinds = set(map(type, objects)) - {list, tuple, dict, set, OrderedDict}
        kinds = {kind for kind in kinds if not issubclass(kind, _DATA)}
        weak = _of_the_kinds(objects, {kind for kind in kinds if kind.__weakrefoffset__})
        others = _of_the_kinds(objects, {kind for kind in kinds if not kind.__weakrefoffset__})
        self._references = dict(zip(map(id, weak), map(weakref.ref, weak), strict=True))
        self._others = set(zip(map(id, others), map(type, others), strict=True))

    def __contains__(self, identity: Identity) -> bool:
        reference = self._references.get(identity[0])
        return reference() is not None if reference else identity in self._others


def in_reach(roots: Iterable[Any]) -> list[Any]:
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
    return list(seen.values())


def _of_the_kinds(values: list[Any], kinds: set[type]) -> list[Any]:
    return list(compress(values, map(kinds.__contains__, map(type, values))))


def _held_by(definition: Any) -> Iterable[Any]:
    if issubclass(type(definition), types.ModuleType):
        return vars(definition).values() if vars(definition).get("__name__") in own_modules else ()
    if issubclass(type(definition), type):
        is_own = module_of(definition) in own_modules
        return [*vars(definition).values(), *definition.__bases__] if is_own else ()
    return attributes_of(definition).values()
