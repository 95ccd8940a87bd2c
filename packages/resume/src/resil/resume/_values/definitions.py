"""Find the classes and the code that a saved state names, among what the script has loaded."""

from __future__ import annotations

import dis
import functools
import inspect
import sys
import types
import zlib
from collections.abc import Iterable, Iterator
from typing import Any


def module_of(definition: Any) -> str:
    """Some classes that are written in C have none, as SWIG's."""
    return str(getattr(definition, "__module__", None) or "builtins")


def qualified(definition: Any) -> list[str]:
    if isinstance(definition, types.ModuleType):
        return [definition.__name__, ""]
    name = getattr(definition, "__qualname__", None) or getattr(definition, "__name__", "?")
    return [module_of(definition), name]


def definition_named(module: str, name: str) -> Any:
    """Return None if there is none. Nothing is imported, so saved state cannot make code run."""
    found = sys.modules.get(module)
    for part in filter(None, name.split(".")):
        found = getattr(found, part, None)
    return found


def name_of_code(code: types.CodeType) -> list[Any]:
    """It stays the same when lines move."""
    constants = [c for c in code.co_consts if type(c) in (int, float, str, bool)]
    parts = code.co_code, code.co_names, code.co_varnames, code.co_freevars, constants
    return [code.co_name, zlib.crc32(repr(parts).encode(errors="backslashreplace"))]


def code_named(module: str, name: list[Any]) -> types.CodeType | None:
    """Find the code of a lambda or an inner function, though no function may have it now."""
    running = (frame.f_code for frame in _running() if frame.f_globals.get("__name__") == module)
    namespace = vars(sys.modules[module]) if module in sys.modules else {}
    outermost = [*running, *_codes_of(list(namespace.values()), module)]
    alike = (code for code in _with_inner(outermost) if code.co_name == name[0])
    return next((code for code in alike if name_of_code(code) == name), None)


def shares_a_changing_variable(function: types.FunctionType) -> bool:
    """Whether it reads a variable that a running function assigns again.

    A function that is made anew cannot be given that variable's cell, but only its value.
    """
    code = function.__code__
    for frame in _running():
        shared = set(code.co_freevars) & {*frame.f_code.co_cellvars, *frame.f_code.co_freevars}
        if shared and code in _with_inner([frame.f_code]):
            return not shared.isdisjoint(_assigned_again(frame.f_code))
    return False


@functools.cache
def _assigned_again(code: types.CodeType) -> frozenset[str]:
    """A marked loop is in the code twice, so one assignment inside it counts as two."""
    steps = (step for inner in _with_inner([code]) for step in dis.get_instructions(inner))
    stored = [step.argval for step in steps if step.opname == "STORE_DEREF"]
    return frozenset(name for name in stored if stored.count(name) > 1)


def _running() -> Iterator[types.FrameType]:
    frame: types.FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def _codes_of(members: Iterable[Any], module: str) -> Iterator[types.CodeType]:
    for member in members:
        if type(member) in (staticmethod, classmethod):
            member = member.__func__
        if type(member) is types.FunctionType:
            yield member.__code__
            if type(wrapped := inspect.unwrap(member)) is types.FunctionType:
                yield wrapped.__code__
        elif issubclass(type(member), type) and module_of(member) == module:
            methods = (m for m in vars(member).values() if not issubclass(type(m), type))
            yield from _codes_of(methods, module)


def _with_inner(codes: Iterable[types.CodeType]) -> Iterator[types.CodeType]:
    for code in codes:
        yield code
        yield from _with_inner(c for c in code.co_consts if isinstance(c, types.CodeType))
