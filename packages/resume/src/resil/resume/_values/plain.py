"""Plain data is lists, tuples, dicts and sets of numbers and text. Python can read it in C."""

from __future__ import annotations

import gc
import pickle
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

import xxhash

SCALARS = frozenset({type(None), bool, int, float, str, bytes})
MUTABLE = frozenset({list, dict, set})
LONG = 256  # The items of a longer container are taken many at a time, if they are plain.

_PLAIN = SCALARS | MUTABLE | {tuple, frozenset}
_PIECE_ITEMS = 2048


def pieces(items: Sequence[Any]) -> Iterator[Sequence[Any]]:
    """One item that is not plain then slows down only its own piece."""
    return (items[start : start + _PIECE_ITEMS] for start in range(0, len(items), _PIECE_ITEMS))


def containers_in(items: Sequence[Any]) -> set[int] | None:
    """Return the ids of the lists, dicts and sets at any depth, or None unless all is plain."""
    ids, level = set[int](), items
    while not (classes := set(map(type, level))) <= SCALARS:
        if not classes <= _PLAIN:
            return None
        if classes & MUTABLE:
            mutable = level if classes <= MUTABLE else [x for x in level if type(x) in MUTABLE]
            found = set(map(id, mutable))
            if len(found) < len(mutable) or not found.isdisjoint(ids):  # This ends a cycle.
                unique = {id(item): item for item in level if id(item) not in ids}
                level = list(unique.values())
            ids |= found
        level = gc.get_referents(*level)
    return ids


class _NotPlainError(Exception):
    pass


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, value: object) -> NoReturn:
        raise _NotPlainError


def digest_of(items: Sequence[Any]) -> int | None:
    """Return None for items that are not plain, or that contain themselves."""
    digest = xxhash.xxh3_64()
    pickler = _PlainPickler(SimpleNamespace(write=digest.update), protocol=4)
    pickler.fast = True  # Otherwise it would matter which equal strings are one object.
    try:
        pickler.dump(items)
    except (_NotPlainError, ValueError, RecursionError):
        return None
    return digest.intdigest()
