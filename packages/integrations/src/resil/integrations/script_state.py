"""Under `--auto-resume`, a Trainer's saves also have what the script keeps in its own objects."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol


class Parts(NamedTuple):
    model: Any
    roots: Mapping[str, Any]  # These lead to the script's objects, beside its variables.
    saved_by_the_trainer: Callable[[], Iterable[object]]


class ScriptState(Protocol):
    def read(self) -> dict[str, Any] | None:
        """Return plain data and copies of tensors."""

    def write(self, saved: dict[str, Any] | None, *, is_last: bool) -> None:
        """Call this again after any hook that a resume repeats, and once if there is no resume."""


class _NoScriptState:
    def __init__(self, parts: Parts) -> None:
        pass

    def read(self) -> None:
        return None

    def write(self, saved: dict[str, Any] | None, *, is_last: bool) -> None:
        pass


class Follower:
    """`--auto-resume` sets `begin`. It is called when all is built, and before any step."""

    begin: Callable[[Parts], ScriptState] = _NoScriptState


def callbacks_by_name(callbacks: Iterable[object]) -> dict[str, object]:
    """The names stay the same if the user adds a callback of another class."""
    named: dict[str, object] = {}
    for callback in callbacks:
        name = type(callback).__name__
        while name in named:
            name += "'"
        named[name] = callback
    return named
