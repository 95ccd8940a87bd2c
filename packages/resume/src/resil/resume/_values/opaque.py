"""Objects whose state is in C. Some show it to pickle, and some of those take it back."""

from __future__ import annotations

import copyreg
import ctypes
import io
import os
import pickle
import types
from collections.abc import Callable
from typing import Any

import xxhash

from resil.resume._values.attributes import reduced
from resil.resume._values.definitions import module_of
from resil.resume._values.kinds import is_c_data

UNREADABLE = "unreadable"


def sign_of(value: Any) -> object:
    """Return what differs once the object has changed."""
    digest = xxhash.xxh3_64()

    def add_buffer(buffer: pickle.PickleBuffer) -> None:
        digest.update(buffer.raw())

    if module_of(type(value)) == "multiprocessing.connection":
        return "closed" if value.closed else UNREADABLE
    try:
        if is_c_data(value):
            return bytes(value)
        if is_file(value):
            return _place_in(value)
        file = types.SimpleNamespace(write=digest.update)
        pickle.Pickler(file, protocol=5, buffer_callback=add_buffer).dump(value)
    except Exception:  # Each library has its own way to say no. The caller names the object.
        return UNREADABLE
    return digest.intdigest()


def is_file(value: object) -> bool:
    return isinstance(value, io.IOBase) and not isinstance(value, io.StringIO | io.BytesIO)


def state_of(value: Any, encode_result: Callable[[Callable[[], Any]], Any]) -> list[Any] | None:
    """Return None if it cannot be put back into an object that exists."""
    if is_c_data(value):
        return ["bytes", bytes(value)]
    if is_file(value):
        place = sign_of(value)
        return ["place", place] if isinstance(place, int) else None
    recipe = reduced(value)
    if recipe and recipe[2] is not None and hasattr(value, "__setstate__"):
        return ["state", encode_result(lambda: (reduced(value) or recipe)[2])]
    return None


def takes_state_in_place(value: object) -> bool:
    """pybind11 ignores `__setstate__` on an object that has been initialised."""
    return not type(type(value)).__name__.startswith(("pybind11", "nb_"))


def can_be_made(value: Any) -> bool:
    """Whether its class makes an empty one in C, and fills that in C."""
    recipe = reduced(value)
    is_made_empty = recipe and recipe[:2] == (copyreg.__newobj__, (type(value),))  # type: ignore[attr-defined]
    return bool(is_made_empty) and is_filled_in_c(type(value))


def is_filled_in_c(kind: Any) -> bool:
    methods = kind.__new__, getattr(kind, "__setstate__", is_filled_in_c)
    return not any(isinstance(method, types.FunctionType) for method in methods)


def restore(value: Any, state: list[Any], decode: Callable[[Any], Any]) -> None:
    match state:
        case ["bytes", data] if is_c_data(value) and len(data) == ctypes.sizeof(value):
            ctypes.memmove(ctypes.addressof(value), data, len(data))
        case ["place", place]:
            value.seek(place)
        case ["state", saved]:
            value.__setstate__(decode(saved))


def _place_in(file: Any) -> object:
    try:
        return int(file.tell())
    except OSError:  # A text file does not tell its place while a loop takes its lines.
        return "near", os.lseek(file.fileno(), 0, os.SEEK_CUR)
