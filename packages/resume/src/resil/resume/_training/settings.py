"""The numbers that optimizers were made with. A restore must not undo an edit of one."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from resil.resume._activity import first_settings


class Edit(NamedTuple):
    name: str
    optimizer: Any
    group_number: int
    key: str
    was: str
    now: str

    def describe(self) -> str:
        return f"{self.name} was {self.was} and is {self.now} now"


def settings_of(optimizers: Mapping[str, Any]) -> dict[str, str]:
    return {
        _name_of(owner, index, key): value
        for owner, optimizer in optimizers.items()
        for index, group in enumerate(first_settings.get(optimizer, ()))
        for key, value in group.items()
    }


def find_edits(optimizers: Mapping[str, Any], saved: Mapping[str, str]) -> list[Edit]:
    edits = []
    for owner, optimizer in optimizers.items():
        for index, group in enumerate(first_settings.get(optimizer, ())):
            for key, now in group.items():
                name = _name_of(owner, index, key)
                if (was := saved.get(name, now)) != now:
                    edits.append(Edit(name, optimizer, index, key, was, now))
    return edits


def apply_edit(edit: Edit) -> None:
    """Call this after the restore. A value that a schedule has moved keeps its share."""
    group = edit.optimizer.param_groups[edit.group_number]
    was, now = _parsed(edit.was), _parsed(edit.now)
    keys = [edit.key]
    if edit.key == "initial_lr":
        keys.append("lr")
    elif edit.key == "lr" and "initial_lr" in first_settings[edit.optimizer][edit.group_number]:
        return  # The schedule goes by that one, which it may have taken from elsewhere.
    for key in keys:
        if torch.is_tensor(group[key]):  # A compiled step holds its address.
            group[key].fill_(_moved(group[key].item(), was, now))
        else:
            group[key] = _moved(group[key], was, now)


def _moved(value: Any, was: Any, now: Any) -> Any:
    if isinstance(now, tuple):
        return tuple(map(_moved, value, was, now))
    return now if value == was or not was else value * (now / was)


def _parsed(setting: str) -> Any:
    """A setting is kept as its `repr`, which names the type of a NumPy number."""
    text = setting.replace("np.float64", "").replace("inf", "1e999")
    return ast.literal_eval(text)


def _name_of(owner: str, index: int, key: str) -> str:
    return f"{owner}'s {key}" + (f" in group {index}" if index else "")
