"""Under `--auto-resume`, a Trainer's saves also have what the script keeps in its own objects."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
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


IsStored = Callable[[str, Any], bool]  # It gets the name of a weight, and the weight.


class Weights(Protocol):
    def record(self, is_stored: IsStored, *, with_checksums: bool) -> dict[str, Any]:
        """Return what a save needs beside the weights that it has stored."""

    def restore(self, record: dict[str, Any], load_again: Callable[[], None]) -> None:
        """Call this once the Trainer has loaded that save."""

    def preserved(self) -> AbstractContextManager[None]:
        """Put this around a hook that a resume repeats."""


class ScriptState(Protocol):
    @property
    def weights(self) -> Weights | None: ...

    def close(self) -> None: ...

    def excuse(self, reason: str) -> None:
        """The resumed run is known to go on otherwise, so its next step is not compared."""

    def read(self) -> dict[str, Any] | None:
        """Return plain data and copies of tensors."""

    def write(self, saved: dict[str, Any] | None, *, is_last: bool) -> None:
        """Call this again after any hook that a resume repeats, and once if there is no resume."""


class _NoScriptState:
    weights = None

    def __init__(self, parts: Parts) -> None:
        pass

    def close(self) -> None:
        pass

    def excuse(self, reason: str) -> None:
        pass

    def read(self) -> None:
        return None

    def write(self, saved: dict[str, Any] | None, *, is_last: bool) -> None:
        pass


class Follower:
    """`--auto-resume` sets `begin`. It is called when all is built, and before any step."""

    begin: Callable[[Parts], ScriptState] = _NoScriptState


def is_among(stored: Mapping[str, Any]) -> IsStored:
    """Return a test for a `state_dict`, whose names and values the script may have changed."""
    tensors = (value for value in stored.values() if type(value) is torch.Tensor)
    addresses = {tensor.data_ptr() for tensor in tensors if tensor.layout == torch.strided}
    return lambda name, weight: (
        name in stored or (weight.layout == torch.strided and weight.data_ptr() in addresses)
    )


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
