"""Under `--auto-resume`, a Trainer's saves also have what the script keeps in its own objects."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import torch

from resil.core.storage.stores import Location

LIBRARIES = ("lightning.", "pytorch_lightning.", "transformers.", "resil.")


class Parts(NamedTuple):
    model: Any
    roots: Mapping[str, Any]  # These lead to the script's objects, beside its variables.
    saved_by_the_trainer: Callable[[], Iterable[object]]
    step: Callable[[], int]  # It returns how many steps the Trainer has made.
    folder: Location  # The snapshots are written here.
    is_whole: bool  # Each rank has the whole model, in plain tensors.
    wrapper: Any  # This is the model as DDP has wrapped it, if it has.


class Stored(NamedTuple):
    """The weights that a save has. The script may have changed their names and their values."""

    find: Callable[[str], Any]  # It returns what a load would put under this name, or None.
    addresses: Container[int] = ()  # These tensors are stored as they are, under any name.

    @classmethod
    def among(cls, weights: Mapping[str, Any], *others: Mapping[str, Any]) -> Stored:
        values = (value for found in (weights, *others) for value in found.values())
        tensors = (value for value in values if type(value) is torch.Tensor)
        return cls(weights.get, {t.data_ptr() for t in tensors if t.layout == torch.strided})


class Weights(Protocol):
    def record(self, stored: Stored, *, with_checksums: bool) -> dict[str, Any]:
        """Return what a save needs beside the weights that it has stored."""

    def restore(self, record: dict[str, Any]) -> None:
        """Call this once the Trainer has loaded the model, and before it loads the optimizers."""

    def preserved(self) -> AbstractContextManager[None]:
        """Put this around a hook that a resume repeats."""


class ScriptState(Protocol):
    @property
    def weights(self) -> Weights | None: ...

    def close(self) -> None: ...

    def note_start(self) -> None:
        """Call this after the hooks that come before the first step, which a resume repeats."""

    def excuse(self, reason: str) -> None:
        """The resumed run is known to go on otherwise, so its next step is not compared."""

    def read(self) -> dict[str, Any] | None:
        """Return plain data and copies of tensors."""

    def write(self, saved: dict[str, Any] | None, *, is_last: bool) -> None:
        """Call this again after any hook that a resume repeats, and once if there is no resume."""


class NoScriptState:
    weights = None

    def __init__(self, parts: Parts | None = None) -> None:
        pass

    def close(self) -> None:
        pass

    def note_start(self) -> None:
        pass

    def excuse(self, reason: str) -> None:
        pass

    def read(self) -> None:
        return None

    def write(self, saved: dict[str, Any] | None, *, is_last: bool) -> None:
        pass


class Follower:
    """`--auto-resume` sets `begin`. It is called when all is built, and before any step."""

    begin: Callable[[Parts], ScriptState] = NoScriptState

    @classmethod
    def is_on(cls) -> bool:
        return cls.begin is not NoScriptState


def has_own_hook(name: str, *owners: object) -> bool:
    """Whether one of them has this hook from somewhere else than a framework or resil."""
    modules = (getattr(getattr(owner, name), "__module__", "") for owner in owners)
    return not all(module.startswith(LIBRARIES) for module in modules)


def callbacks_by_name(callbacks: Iterable[object]) -> dict[str, object]:
    """The names stay the same if the user adds a callback of another class."""
    named: dict[str, object] = {}
    for callback in callbacks:
        name = type(callback).__name__
        while name in named:
            name += "'"
        named[name] = callback
    return named
