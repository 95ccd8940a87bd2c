"""Tell from the ranks' own work in a step whether one of them holds the others up."""

from collections.abc import Mapping
from typing import NamedTuple

from resil.core.text import format_duration

_NOTABLE_SHARE = 0.1


class Pace(NamedTuple):
    """How long one rank's latest steps took, in seconds."""

    work_low: float  # Its own work took longer than this in three steps of four,
    work_high: float  # and less than this in three of four.
    step: float


class Straggler(NamedTuple):
    name: str
    excess_s: float
    step_s: float

    def describe(self) -> str:
        excess, step = format_duration(self.excess_s), format_duration(self.step_s)
        return (
            f"{self.name.replace('rank-', 'rank ')} is steadily slower than the others: they wait "
            f"{excess} for it in each step of {step}, which costs {self.excess_s / self.step_s:.0%}"
        )


def find_straggler(paces: Mapping[str, Pace]) -> Straggler | None:
    """Its quick steps must be slower than a typical rank's slow ones, so noise names nobody."""
    if len(paces) < 2:
        return None
    slowest = max(paces, key=lambda name: paces[name].work_low)
    others = sorted(pace.work_high for name, pace in paces.items() if name != slowest)
    pace = paces[slowest]
    excess_s = pace.work_low - others[len(others) // 2]
    is_notable = excess_s > _NOTABLE_SHARE * pace.step > 0
    return Straggler(slowest, excess_s, pace.step) if is_notable else None
