"""Decide when to take a snapshot, from the sizes and times that the ranks have measured."""

import math
from collections.abc import Iterable
from typing import NamedTuple

SMALL_STATE_BYTES = 16_000_000
_MOST_CALLS_APART = 1000
_BYTES_FOR_A_CHARACTER = 50


class Figures(NamedTuple):
    size: int  # A snapshot has this many bytes.
    cost_s: float  # The last one held up training for this long.
    trained_s: float  # Training has run for this long since then.


class Plan(NamedTuple):
    """What to do until the next plan. Planning is a collective, so most calls must go without."""

    take_now: bool
    calls_to_next_plan: int
    take_until_then: bool


def bytes_for(texts: Iterable[str]) -> int:
    """Describing many small things takes time too, which counts as if it were bytes to copy."""
    return _BYTES_FOR_A_CHARACTER * sum(map(len, texts))


def slowest(all_figures: list[Figures]) -> Figures:
    sizes, costs, trained = zip(*all_figures, strict=True)
    return Figures(max(sizes), max(costs), min(trained))


def plan(figures: Figures, overhead: float, calls: int, calls_since_snapshot: int) -> Plan:
    """Plan the next calls of `snapshot()`. `calls` counts all of them so far, and this one too."""
    if figures.size < SMALL_STATE_BYTES:  # Plan again soon, as an optimizer's state appears late.
        return Plan(True, min(calls, _MOST_CALLS_APART), True)
    needed_s = figures.cost_s / overhead
    step_s = max(figures.trained_s / calls_since_snapshot, 1e-9)
    is_due = figures.trained_s >= needed_s
    remaining_s = needed_s if is_due else needed_s - figures.trained_s
    # Steps may turn slow, so the gap between plans at most doubles, and a bad guess ends soon.
    apart = min(math.ceil(remaining_s / step_s), 2 * calls_since_snapshot, _MOST_CALLS_APART)
    return Plan(is_due, max(apart, 1), False)
