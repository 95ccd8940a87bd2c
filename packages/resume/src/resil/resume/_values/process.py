"""The settings of the process itself that a loop may change, as by `torch.set_default_dtype`."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from resil.resume import _entropy
from resil.resume._report import MisfitError
from resil.resume._variables import assigned_by_the_script

Setting = tuple[Callable[[], Any], Callable[[Any], object]]


def _matmul_precision() -> str | None:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # The script has assigned a backend's own flag, which is saved as such.
        return None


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
    "threads": (torch.get_num_threads, torch.set_num_threads),
    "numpy's errors": (np.geterr, lambda errors: np.seterr(**errors)),
    "working folder": (_working_folder, _set_working_folder),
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
