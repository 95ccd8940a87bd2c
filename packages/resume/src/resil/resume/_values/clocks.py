"""Readings of the clock, such as `start = time.time()`. For the script, a resume takes no time.

So a loop that trains for an hour trains for an hour in all, however often it is stopped.
"""

from __future__ import annotations

import datetime
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from resil.resume._clock import STARTED, YEAR_S
from resil.resume._values.attributes import attributes_of, set_attribute
from resil.resume._values.scopes import Scope, assign
from resil.resume._values.walk import Walk

_CLOCKS: dict[str, Callable[[], float]] = {"wall": time.time, "monotonic": time.monotonic}
_LEAST_WALL_TIME = 1e9


class Reading(NamedTuple):
    path: str
    clock: str
    first: float  # This is what the place held when the loop began,
    set_up_s: float  # so long after the script's start,
    age_at_first_s: float  # and it was so old then.
    now: Any
    put: Callable[[Any], None]


def ages(walk: Walk, scopes: Sequence[Scope]) -> dict[str, list[Any]]:
    return {
        reading.path: [*reading[1:5], _CLOCKS[reading.clock]() - _seconds(reading.now)]
        for reading in _readings(walk, scopes)
    }


def restore_ages(saved: dict[str, list[Any]], walk: Walk, scopes: Sequence[Scope]) -> None:
    """A number is a reading only if it has moved along with the clock between two starts."""
    for reading in list(_readings(walk, scopes)) if saved else ():
        if reading.path not in saved:
            continue
        clock, first, set_up_s, age_at_first_s, age_s = saved[reading.path]
        is_as_old = abs(age_at_first_s - reading.age_at_first_s) <= max(set_up_s, reading.set_up_s)
        if clock == reading.clock and first != reading.first and is_as_old:
            shift_s = _CLOCKS[clock]() - age_s - _seconds(reading.now)
            is_number = type(reading.now) is float
            reading.put(
                reading.now + (shift_s if is_number else datetime.timedelta(seconds=shift_s))
            )


def _readings(walk: Walk, scopes: Sequence[Scope]) -> Iterator[Reading]:
    for path, depth, first, now, put in _places(walk, scopes):
        seconds = _seconds(first)
        clock = "wall" if seconds > _LEAST_WALL_TIME else "monotonic"
        began = walk.baseline.times[depth][clock]
        if type(now) is type(first) and STARTED[clock] <= seconds < began + YEAR_S:
            yield Reading(path, clock, seconds, began - STARTED[clock], began - seconds, now, put)


def _places(walk: Walk, scopes: Sequence[Scope]) -> Iterator[tuple[str, int, Any, Any, Any]]:
    """Yield each variable, attribute and entry of a dict that began as a time may."""
    baseline = walk.baseline
    for scope in scopes:
        for name, value in scope.live_variables().items():
            if _may_be_a_time(first := baseline.variables.get(path := scope.path_of(name))):
                put = partial(
                    lambda frame, name, new: assign(frame, {name: new}), scope.frame, name
                )
                yield path, baseline.depth_of(path), first, value, put
    for node, owner in walk.reached.items():
        for name, first in node.attributes.items():
            if _may_be_a_time(first):
                now, put = attributes_of(owner).get(name), partial(set_attribute, owner, name)
                yield f"{node.path}.{name}", node.depth, first, now, put
        for key, first in zip(node.keys, node.items or (), strict=False):
            if type(key) is str and _may_be_a_time(first):
                now, put = dict.get(owner, key), partial(dict.__setitem__, owner, key)
                yield f"{node.path}.{key}", node.depth, first, now, put


def _may_be_a_time(value: Any) -> bool:
    if type(value) is float:
        return value >= STARTED["monotonic"] and not value.is_integer()
    return type(value) is datetime.datetime and value.year > 2000


def _seconds(value: Any) -> float:
    return float(value.timestamp() if isinstance(value, datetime.datetime) else value)
