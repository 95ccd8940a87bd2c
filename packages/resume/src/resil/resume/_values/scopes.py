"""Read and write the variables of the script's own running functions and modules."""

from __future__ import annotations

import ctypes
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple

from resil.resume._source.liveness import EVERYTHING, Moment
from resil.resume._source.modules import is_own_file, liveness_in

UNBOUND: Any = object()
_LOCALS_ARE_A_COPY = sys.version_info < (3, 13)


class Scope(NamedTuple):
    name: str  # This is a function's name or a module's, and is empty for the script itself.
    frame: FrameType
    moment: Moment

    def path_of(self, variable: str) -> str:
        return f"{self.name}.{variable}" if self.name else variable

    def live_at(self, line: int, moment: Moment) -> frozenset[str]:
        code = self.frame.f_code
        return liveness_in(code.co_filename).at(code.co_name, line, moment)

    def variables(self) -> dict[str, Any]:
        with locals_of(self.frame) as found:
            return {name: value for name, value in found.items() if not name.startswith("__")}

    def live_variables(self) -> dict[str, Any]:
        live = self.live_at(self.frame.f_lineno, self.moment)
        if EVERYTHING in live:
            return self.variables()
        with locals_of(self.frame) as found:
            return {name: found[name] for name in sorted(live) if name in found}


def scopes_around(innermost: FrameType, moment: Moment) -> list[Scope]:
    """Return them outermost first."""
    frames, frame = [], innermost
    while True:
        code = frame.f_code
        if is_own_file(code.co_filename) and (
            code.co_name == "<module>" or "<" not in code.co_name
        ):
            frames.append(frame)
        if not frame.f_back:
            break
        frame = frame.f_back
    scopes: dict[str, Scope] = {}
    for frame in reversed(frames):
        name = frame.f_code.co_name
        if name == "<module>":
            name = frame.f_globals.get("__name__", "").removeprefix("__main__")
        while name in scopes:
            name += "'"
        scopes[name] = Scope(name, frame, moment if frame is innermost else "during")
    return list(scopes.values())


@contextmanager
def locals_of(frame: FrameType) -> Iterator[dict[str, Any]]:
    # From Python 3.12 on, a module's `f_locals` are another dict while it is in a comprehension.
    found = frame.f_globals if frame.f_code.co_name == "<module>" else frame.f_locals
    yield found
    # Python keeps the copy, which would keep a step's tensors alive, unless the script has it too.
    is_copy = frame.f_code.co_flags & inspect.CO_OPTIMIZED  # A class's body has the real thing.
    is_ours = is_copy and not {"locals", "vars"} & set(frame.f_code.co_names)
    if _LOCALS_ARE_A_COPY and is_ours and not frame.f_trace:
        found.clear()


def assign(frame: FrameType, values: Mapping[str, Any]) -> None:
    with locals_of(frame) as found:
        is_function = found is not frame.f_globals
        for name, value in values.items():
            if not is_function or name in _names_in(frame):
                found[name] = value
        if is_function and _LOCALS_ARE_A_COPY:
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def _names_in(frame: FrameType) -> tuple[str, ...]:
    code = frame.f_code
    return code.co_varnames + code.co_cellvars + code.co_freevars
