"""The settings of the process itself that a loop may change, as by `torch.set_default_dtype`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch.utils.hooks import RemovableHandle

from resil.resume import _entropy
from resil.resume._report import MisfitError
from resil.resume._variables import assigned_by_the_script

Setting = tuple[Callable[[], Any], Callable[[Any], object]]


def _matmul_precision() -> str | None:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # The script has assigned a backend's own flag, which is saved as such.
        return None


def autocast_modes() -> list[object]:
    """These are no settings to put back, as nothing would then leave their block."""
    devices = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
    return [(device, torch.get_autocast_dtype(device)) for device in devices]


def keeps_cast_weights(values: Iterable[object]) -> bool:
    """Autocast casts each weight once, and goes on with that copy until its block is left."""
    if not (autocast_modes() and torch.is_autocast_cache_enabled()):
        return False
    weights = (value for value in values if type(value) is torch.nn.Parameter)
    return any(weight.requires_grad and weight.dtype == torch.float32 for weight in weights)


def _set_hooks_made(count: int) -> None:
    """Otherwise the next hook that the script adds might take the place of a restored one."""
    RemovableHandle.next_id = max(RemovableHandle.next_id, count)


def _set_draws(counts: dict[str, int]) -> None:
    dict.update(_entropy.draws, counts)


def _working_folder() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:  # The script has deleted it.
        return None


def _set_working_folder(folder: str) -> None:
    if not os.path.isdir(folder):
        raise MisfitError(f"the loop had moved to the folder {folder}, which is gone")
    os.chdir(folder)


_SETTINGS: dict[str, Setting] = {
    "dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "deterministic": (
        torch.are_deterministic_algorithms_enabled,
        torch.use_deterministic_algorithms,
    ),
    "matmul precision": (_matmul_precision, torch.set_float32_matmul_precision),
    "gradients": (torch.is_grad_enabled, torch.set_grad_enabled),
    "threads": (torch.get_num_threads, torch.set_num_threads),
    "numpy's errors": (np.geterr, lambda errors: np.seterr(**errors)),
    "working folder": (_working_folder, _set_working_folder),
    "hooks made": (lambda: RemovableHandle.next_id, _set_hooks_made),
    "seeds drawn": (lambda: dict(_entropy.draws), _set_draws),
}


class ProcessSettings:
    def __init__(self) -> None:
        self._first = {name: read() for name, (read, _) in _SETTINGS.items()}
        self._first_variables = dict(assigned_by_the_script)
        self._changed: set[str] = set()

    def changes(self) -> dict[str, Any]:
        now = {name: read() for name, (read, _) in _SETTINGS.items()}
        self._changed.update(name for name in now if now[name] != self._first[name])
        variables = assigned_by_the_script.items() - self._first_variables.items()
        return {
            "settings": {name: now[name] for name in self._changed if now[name] is not None},
            "variables": dict(variables),
        }

    def apply(self, changes: dict[str, Any]) -> None:
        for name, value in changes["settings"].items():
            _SETTINGS[name][1](value)
            self._changed.add(name)
        os.environ.update(changes["variables"])
        assigned_by_the_script.update(changes["variables"])
