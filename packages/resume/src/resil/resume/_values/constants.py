"""Values that never change, and the short list of constructors that a restore calls for them."""

from __future__ import annotations

import datetime
import decimal
import enum
import fractions
import logging
import pathlib
import re
import threading
import zoneinfo
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np
import torch

from resil.resume._values import tables
from resil.resume._values.definitions import module_of

PLAIN = (torch.dtype, torch.device, pathlib.PurePath)  # A checkpoint holds these as they are.
# Each of these is made by calling its class.
REDUCIBLE: tuple[type, ...] = (range, slice, decimal.Decimal, fractions.Fraction)
REDUCIBLE += (datetime.date, datetime.datetime, datetime.time, datetime.timedelta)
REDUCIBLE += (datetime.timezone,)

_OF_TORCH = (torch.layout, torch.memory_format, torch.qscheme)
_OTHERS = (np.generic, np.dtype, np.ufunc, enum.Enum, re.Pattern, zoneinfo.ZoneInfo, type(...))
_OTHERS += (complex, type(NotImplemented), np.finfo, torch.finfo, torch.iinfo)  # type: ignore[assignment]
_LOCKS: dict[type, str] = {type(threading.Lock()): "lock", type(threading.RLock()): "rlock"}

MAKERS: dict[str, Callable[..., Any]] = {
    "number": lambda dtype, data: np.frombuffer(data, _dtype(dtype))[0],
    "dtype": lambda description: _dtype(description),
    "complex": complex,
    "pattern": re.compile,
    "zone": zoneinfo.ZoneInfo,
    "ellipsis": lambda: ...,
    "lock": threading.Lock,
    "rlock": threading.RLock,
    "logger": logging.getLogger,
    "future": lambda result: _finished_future(result),
    "seed sequence": lambda entropy, key, size, children: np.random.SeedSequence(
        entropy, spawn_key=key, pool_size=size, n_children_spawned=children
    ),
    **tables.MAKERS,
}


def is_constant_class(kind: type) -> bool:
    is_listed = issubclass(kind, (*PLAIN, *REDUCIBLE, *_OF_TORCH, *_OTHERS))
    is_compiled_function = "function" in kind.__name__.lower() and "__call__" in vars(kind)
    return (
        is_listed
        or tables.is_constant_class(kind)
        or (is_compiled_function and module_of(kind).startswith(("_cython", "numpy", "builtins")))
    )


def is_enum(value: object) -> bool:
    return isinstance(value, enum.EnumMeta)


def recipe_for(value: Any) -> tuple[str, list[Any]] | None:
    """Return a key of `MAKERS` and its arguments."""
    kind = type(value)
    if issubclass(kind, np.generic) and value.dtype.itemsize and not value.dtype.hasobject:
        return "number", [describe(value.dtype), value.tobytes()]
    if issubclass(kind, np.dtype):
        return "dtype", [describe(value)]
    if kind is complex:
        return "complex", [value.real, value.imag]
    if kind is re.Pattern:
        return "pattern", [value.pattern, value.flags]
    if kind is zoneinfo.ZoneInfo:
        return "zone", [value.key]
    if value is ...:
        return "ellipsis", []
    if kind in _LOCKS:
        return _LOCKS[kind], []
    if issubclass(kind, logging.Logger) and logging.getLogger(value.name) is value:
        return "logger", [value.name]
    if kind is Future and value.done() and not (value.cancelled() or value.exception()):
        return "future", [value.result()]
    if kind is np.random.SeedSequence:
        spawned = value.n_children_spawned
        return "seed sequence", [value.entropy, value.spawn_key, value.pool_size, spawned]
    return tables.recipe_for(value)


def name_in_torch(value: object) -> str | None:
    return str(value).removeprefix("torch.") if isinstance(value, _OF_TORCH) else None


def describe(dtype: Any) -> Any:
    return np.lib.format.dtype_to_descr(dtype)


def _finished_future(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future


def _dtype(description: Any) -> Any:
    return np.lib.format.descr_to_dtype(description)
