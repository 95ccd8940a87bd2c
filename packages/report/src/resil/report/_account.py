"""Where a run's time has gone, and the figures that follow from that."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from resil.core.records import events
from resil.core.stragglers import Straggler
from resil.report._reading import Launcher

TRAINING, QUEUEING, START_UP = "training", "queueing", "start-up"
REDONE = "redone steps"
SNAPSHOTS = "snapshots"
SAVING = "saving"
HANGING = "hanging"
RESTARTING = "restarting"
PARTS = (TRAINING, QUEUEING, START_UP, REDONE, SNAPSHOTS, SAVING, HANGING, RESTARTING)


class Span(NamedTuple):
    start: float
    end: float
    part: str


@dataclass(slots=True)
class Interruption:
    at: float
    cause: str
    is_failure: bool
    cost_s: float = 0.0
    steps_redone: int | None = None  # This is None if no event shows where the script resumed.
    redone_s: float = 0.0
    has_snapshot: bool = False  # The run went on from a snapshot, or has one to go on from.
    step: int | None = None  # This many steps had been made, if that is known.
    has_all_steps: bool = True  # A launcher that vanishes has not recorded its last ones.
    failure: events.Failure | None = None
    command: str = ""


class Leg(NamedTuple):
    """The steps of one attempt against time. Those after `kept_until` were redone."""

    points: list[tuple[float, int]]
    kept_until: int


@dataclass
class Account:
    launchers: list[Launcher]
    began: float
    spans: list[Span] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PARTS, 0.0))
    interruptions: list[Interruption] = field(default_factory=list)
    saves: list[tuple[float, float]] = field(default_factory=list)  # (blocked_s, write_s)
    snapshots: int = 0
    snapshot_cost_s: float | None = None  # This is the mean.
    step: int = 0
    status: int | None = None
    sees_steps: bool = True
    skipped: int = 0
    rollbacks: list[tuple[int, bool]] = field(default_factory=list)  # (step, update was skipped)
    bad_numbers: list[str] = field(default_factory=list)
    lapses: list[str] = field(default_factory=list)  # These left the run unprotected.
    phases: dict[str, float] = field(default_factory=dict)  # These are a recovery's medians.
    stragglers: list[Straggler] = field(default_factory=list)
    legs: list[Leg] = field(default_factory=list)
    fatal: Interruption | None = None  # The run ended with this failure.

    @property
    def ended(self) -> float:
        return self.spans[-1].end if self.spans else self.began

    @property
    def wall_s(self) -> float:
        return self.ended - self.began

    @property
    def goodput(self) -> float:
        return self.seconds[TRAINING] / self.wall_s if self.wall_s else 0.0

    @property
    def protection_s(self) -> float:
        return self.seconds[SNAPSHOTS] + self.seconds[SAVING]

    @property
    def faults_s(self) -> float:
        return self.seconds[REDONE] + self.seconds[HANGING] + self.seconds[RESTARTING]

    @property
    def cost_share(self) -> float:
        """The share of the run that protection and faults have cost together."""
        return (self.protection_s + self.faults_s) / self.wall_s if self.wall_s else 0.0

    @property
    def stepping_s(self) -> float:
        return self.seconds[TRAINING] + self.seconds[REDONE]

    @property
    def setbacks(self) -> list[Interruption]:
        """The interruptions with no snapshot to go on from. Saves make only these cheaper."""
        return [
            interruption for interruption in self.interruptions if not interruption.has_snapshot
        ]

    @property
    def failure_gap_s(self) -> float | None:
        return self._gap_between_failures(self.interruptions)

    @property
    def setback_gap_s(self) -> float | None:
        return self._gap_between_failures(self.setbacks)

    def _gap_between_failures(self, interruptions: Iterable[Interruption]) -> float | None:
        failures = sum(interruption.is_failure for interruption in interruptions)
        return self.stepping_s / failures if failures else None

    @property
    def save_cost_s(self) -> float | None:
        return fmean(blocked_s for blocked_s, _ in self.saves) if self.saves else None

    @property
    def best_interval_s(self) -> float | None:
        """The best time between saves by Young's formula, but no less than one save takes."""
        if not self.setback_gap_s or self.save_cost_s is None:
            return None
        writing_s = fmean(sum(save) for save in self.saves)
        return max(math.sqrt(2 * self.save_cost_s * self.setback_gap_s), writing_s)

    @property
    def gain_s(self) -> float:
        """How much saving at the best interval would have gained, if every setback had redone half
        of that interval."""
        if not (interval_s := self.best_interval_s):
            return 0.0
        cost_s = self.save_cost_s or 0.0
        losses = [setback.redone_s for setback in self.setbacks if setback.steps_redone]
        redone_s = min(len(losses) * interval_s / 2, sum(losses))
        best_s = self.stepping_s / interval_s * cost_s + redone_s
        return sum(losses) + cost_s * len(self.saves) - best_s

    def give(self, part: str, until: float) -> None:
        """Assign to `part` the time from the end of the last span up to `until`."""
        if until > (start := self.ended):
            self.spans.append(Span(start, until, part))
            self.seconds[part] += until - start
