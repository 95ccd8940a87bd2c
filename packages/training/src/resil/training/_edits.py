"""Carry an edit of an optimizer's setting over to the state that a restore has put back."""

from typing import Any

import torch


def move_setting(group: dict[str, Any], key: str, was: Any, now: Any) -> None:
    if torch.is_tensor(group[key]):  # A compiled step holds its address.
        group[key].fill_(moved(group[key].item(), was, now))
    else:
        group[key] = moved(group[key], was, now)


def moved(value: Any, was: Any, now: Any) -> Any:
    """A value that a schedule has changed keeps its share of the setting."""
    if isinstance(now, tuple):
        return tuple(map(moved, value, was, now))
    return now if value == was or not was else value * (now / was)
