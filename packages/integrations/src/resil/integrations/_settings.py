"""Notice that a run's settings have been edited, though its command is the same."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from resil.core._errors import SettingsChangedError
from resil.core.storage.resumable import ResumePlan
from resil.core.storage.stores import Location
from resil.training.internal import move_setting, moved, way_to_start

_log = logging.getLogger("resil.signals")

_CHANGES_SHOWN = 3
_OPTIMIZER_SETTING = re.compile(r"optimizer ([^:]+): (.+?)(?:\[(\d+)\])?")
_RATES = {"lr", "initial_lr"}


class Edit(NamedTuple):
    group: str
    key: str
    item: str | None  # It is the index within a tuple, such as Adam's betas.
    was: float
    now: float


def optimizer_settings(groups: Mapping[str, Mapping[str, Any]]) -> dict[str, float]:
    """Texts are left out, as many name a folder by the clock, and some are secrets."""
    return {
        f"optimizer {name}: {key}": value
        for name, group in groups.items()
        for key, value in numbers_in(group)
    }


def compare(
    saved: Mapping[str, float], now: Mapping[str, float], home: Location, *, is_done: bool
) -> list[Edit]:
    """A checkpoint puts its own optimizer settings back, and a finished run trains no more.

    So such edits are refused. With `--resume-anyway` they are returned, for `apply_edits`.
    """
    if saved.get("ranks") != now["ranks"]:  # Scripts scale their rates by the number of ranks.
        return []
    changed = [name for name in now if repr(saved.get(name, now[name])) != repr(now[name])]
    if not changed:
        return []
    shown = (
        f"{name} was {saved[name]} and is {now[name]} now" for name in changed[:_CHANGES_SHOWN]
    )
    problem = f"the run's settings have changed ({'; '.join(shown)})"
    matches = filter(None, map(_OPTIMIZER_SETTING.fullmatch, changed))
    edits = [
        Edit(found[1], found[2], found[3], saved[found[0]], now[found[0]]) for found in matches
    ]
    plan = ResumePlan.of_this_worker()
    if (is_done or edits) and not (plan and plan.anyway):
        ways_on = f"undo that to go on, or to start afresh, {way_to_start(home)}"
        override = "; --resume-anyway goes on regardless" if plan else ""
        raise SettingsChangedError(f"{problem}; {ways_on}{override}")
    _log.warning("%s; it goes on with the new ones", problem)
    return edits


def apply_edits(edits: Sequence[Edit], name: str, group: dict[str, Any]) -> None:
    """Call this for each of the optimizers' groups, once they have been restored."""
    ours = [edit for edit in edits if edit.group == name and edit.key in group]
    # A schedule goes by the initial rate, and the present one keeps its share of that.
    by_key = {edit.key: edit for edit in ours}
    if rate := by_key.get("initial_lr") or by_key.get("lr"):
        for key in group.keys() & _RATES:
            move_setting(group, key, rate.was, rate.now)
    for edit in ours:
        if edit.item is not None:
            items, index = list(group[edit.key]), int(edit.item)
            items[index] = moved(items[index], edit.was, edit.now)
            group[edit.key] = tuple(items)
        elif edit.key not in _RATES:
            move_setting(group, edit.key, edit.was, edit.now)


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
