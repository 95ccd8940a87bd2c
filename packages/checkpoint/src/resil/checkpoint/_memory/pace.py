"""When to take a snapshot: pure arithmetic, which all ranks do on the same figures."""

import math
from typing import NamedTuple

SMALL_STATE_BYTES = 16_000_000
_MOST_CALLS_APART = 1000


class Figures(NamedTuple):
    size: int  # of the last snapshot, in bytes
    cost_s: float  # of the last snapshot
    trained_s: float  # since then


class Plan(NamedTuple):
    """Comparing figures is a collective, so the ranks agree on how many calls to leave it."""

    take_now: bool
    calls_to_meeting: int
    take_until_then: bool


def slowest(all_figures: list[Figures]) -> Figures:
    sizes, costs, trained = zip(*all_figures, strict=True)
    return Figures(max(sizes), max(costs), min(trained))


def plan(figures: Figures, overhead: float, calls: int, calls_since_snapshot: int) -> Plan:
    """`calls` counts all so far, this one included."""
    if figures.size < SMALL_STATE_BYTES:  # but an optimizer's state appears only as it steps
        return Plan(True, min(calls, _MOST_CALLS_APART), True)
    needed_s = figures.cost_s / overhead
    step_s = max(figures.trained_s / calls_since_snapshot, 1e-9)
    is_due = figures.trained_s >= needed_s
    remaining_s = needed_s if is_due else needed_s - figures.trained_s
    # Steps may turn slow, so the distance at most doubles: an estimate is soon corrected.
    apart = min(math.ceil(remaining_s / step_s), 2 * calls_since_snapshot, _MOST_CALLS_APART)
    return Plan(is_due, max(apart, 1), False)
