"""The numbers that optimizers were made with. A restore must not undo an edit of one."""

from __future__ import annotations

import ast
import functools
import re
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

from resil.resume._activity import first_settings
from resil.resume._values.attributes import set_attribute
from resil.resume._values.baseline import Baseline
from resil.resume._values.changes import COUNTERS
from resil.resume._values.kinds import is_scheduler
from resil.resume._values.nodes import Node
from resil.resume._values.scopes import Scope, assign
from resil.training.internal import move_setting, moved

_RATE = re.compile("lr|rate", re.IGNORECASE)
_OF_A_SCHEDULE = (list, dict, functools.partial, types.FunctionType)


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


def schedules_in(baseline: Baseline) -> dict[str, str]:
    """Return the numbers that the schedulers were made with, such as how many steps they span."""
    found = {}
    for scheduler in (node for node in baseline.nodes.values() if is_scheduler(node.type)):
        parts = [scheduler]
        for node in parts:
            for name, held in node.children().items():
                is_state = name in node.changed_attributes or name in node.changed_keys
                if is_state or name in COUNTERS or "lr" in name.split("_") or name == "base_lrs":
                    continue
                if type(held) in (int, float) and not node.has_changed:
                    found[f"{node.path}.{name}"] = repr(held)
                elif type(held) is Node and held.type in _OF_A_SCHEDULE and held not in parts:
                    parts.append(held)
    return found


def changed_schedules(baseline: Baseline, saved: Mapping[str, str]) -> list[str]:
    changed = (
        (name, now) for name, now in schedules_in(baseline).items() if saved.get(name, now) != now
    )
    return [f"{name} was {saved[name]} and is {now} now" for name, now in changed]


def find_edits(optimizers: Mapping[str, Any], saved: Mapping[str, str]) -> list[Edit]:
    edits = []
    for owner, optimizer in optimizers.items():
        for index, group in enumerate(first_settings.get(optimizer, ())):
            for key, now in group.items():
                name = _name_of(owner, index, key)
                if (was := saved.get(name, now)) != now:
                    edits.append(Edit(name, optimizer, index, key, was, now))
    return edits


def apply_edits(edits: list[Edit], baseline: Baseline, scopes: list[Scope]) -> None:
    """Call this after the restore. A value that a schedule has moved keeps its share."""
    for edit in edits:
        _apply_to_group(edit)
    for was, now in {(edit.was, edit.now) for edit in edits if edit.key == "lr"}:
        _apply_to_own_rates(_parsed(was), _parsed(now), baseline, scopes)


def _apply_to_own_rates(was: float, now: float, baseline: Baseline, scopes: list[Scope]) -> None:
    """A script that decays its rate by hand would put the old one back into the optimizer."""

    def began_as_the_rate(name: object, first: object) -> bool:
        return isinstance(first, float) and first == now and bool(_RATE.search(str(name)))

    for scope in scopes:
        for name, value in scope.variables().items():
            path = scope.path_of(name)
            first = baseline.variables.get(path)
            if path in baseline.changed_variables and began_as_the_rate(name, first):
                assign(scope.frame, {name: moved(value, was, now)})
    for node in baseline.nodes.values():
        owner = baseline.value_of(node)
        for name in node.changed_attributes:
            if began_as_the_rate(name, node.attributes.get(name)):
                set_attribute(owner, name, moved(getattr(owner, name), was, now))
        first = dict(zip(node.keys, node.items or (), strict=False)) if node.changed_keys else {}
        if "params" not in first:  # The optimizer's own groups have been seen to.
            for key in node.changed_keys:
                if began_as_the_rate(key, first.get(key)) and key in owner:
                    owner[key] = moved(owner[key], was, now)


def _apply_to_group(edit: Edit) -> None:
    group = edit.optimizer.param_groups[edit.group_number]
    was, now = _parsed(edit.was), _parsed(edit.now)
    keys = [edit.key]
    if edit.key == "initial_lr":
        keys.append("lr")
    elif edit.key == "lr" and "initial_lr" in first_settings[edit.optimizer][edit.group_number]:
        return  # The schedule goes by that one, which it may have taken from elsewhere.
    for key in keys:
        move_setting(group, key, was, now)


def _parsed(setting: str) -> Any:
    """A setting is kept as its `repr`, which names the type of a NumPy number."""
    text = setting.replace("np.float64", "").replace("inf", "1e999")
    return ast.literal_eval(text)


def _name_of(owner: str, index: int, key: str) -> str:
    return f"{owner}'s {key}" + (f" in group {index}" if index else "")
