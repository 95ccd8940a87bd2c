"""Notice that a run's settings have been edited, though its command is the same."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Mapping
from typing import Any

from resil.core._errors import SettingsChangedError
from resil.core.storage.stores import Location
from resil.core.system.environment import STATE_DIR_VARIABLE
from resil.core.text import short_path

_log = logging.getLogger("resil.signals")

_CHANGES_SHOWN = 3
_OPTIMIZER = "optimizer"


def optimizer_settings(groups: Mapping[str, Mapping[str, Any]]) -> dict[str, float]:
    """Texts are left out, as many name a folder by the clock, and some are secrets."""
    return {
        f"{_OPTIMIZER} {name}: {key}": value
        for name, group in groups.items()
        for key, value in numbers_in(group)
    }


def compare(
    saved: Mapping[str, float], now: Mapping[str, float], home: Location, *, is_done: bool
) -> None:
    """A checkpoint puts its own optimizer settings back, and a finished run trains no more."""
    if saved.get("ranks") != now["ranks"]:  # Scripts scale their rates by the number of ranks.
        return
    changed = [name for name in now if repr(saved.get(name, now[name])) != repr(now[name])]
    shown = (
        f"{name} was {saved[name]} and is {now[name]} now" for name in changed[:_CHANGES_SHOWN]
    )
    problem = f"the run's settings have changed ({'; '.join(shown)})"
    if changed and (is_done or changed[0].startswith(_OPTIMIZER)):
        ways_on = f"undo that to go on, or to start afresh, {way_to_start(home)}"
        raise SettingsChangedError(f"{problem}; {ways_on}")
    if changed:
        _log.warning("%s; it goes on with the new ones", problem)


def numbers_in(value: Any, name: str = "") -> Iterator[tuple[str, float]]:
    if isinstance(value, Mapping):
        for key in value:
            if key != "params":
                yield from numbers_in(_item(value, key), f"{name}.{key}".lstrip("."))
    elif isinstance(value, tuple):
        for index, item in enumerate(value):
            yield from numbers_in(item, f"{name}[{index}]")
    elif type(value) in (bool, int, float):
        yield name, value


def _item(mapping: Mapping[Any, Any], key: object) -> Any:
    try:
        return mapping[key]
    except Exception:  # OmegaConf raises for a value that is missing or cannot be resolved.
        return None


def way_to_start(home: Location) -> str:
    is_auto_resumed = str(home).startswith(f"{os.environ.get(STATE_DIR_VARIABLE)}/")
    return "add --fresh" if is_auto_resumed else f"delete {short_path(home)}"
