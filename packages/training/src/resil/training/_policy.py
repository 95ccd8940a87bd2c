"""The decisions that protect a run, as pure functions. See docs/design/session.md."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from resil.checkpoint.internal import (
    CheckpointError,
    PeerError,
    Source,
    StuckError,
    TakenOverError,
    UnsavableError,
)

HOUR_S = 3600.0
_CHEAP_SHARE = 0.002  # A snapshot that takes less of a step than this is taken at every step.
# A plan is a collective, but steps can turn slow, and only a plan would show that.
_MOST_SECONDS_BETWEEN_PLANS = 5.0
_EARLY_BUDGET_S = 60.0  # The doubling snapshots may use the overhead of this much time in advance.


class Facts(NamedTuple):
    """What is known at a boundary between two steps. The counts begin with each attempt."""

    steps: int
    step_s: float  # It is 0 at the first boundary.
    trained_s: float
    overhead: float  # It is 0 if no snapshot can be taken.
    fault_gap_s: float
    snapshot_cost_s: float
    spent_on_snapshots_s: float
    last_snapshot: int  # It came at this count of steps, or 0 if there has been none.
    since_snapshot_s: float
    save_every_s: float
    save_due_in_s: float
    steps_left_in_pass: int | None = None  # The loop that trains ends after so many more,
    steps_in_a_pass: int = 0  # out of so many.


class Actions(NamedTuple):
    snapshot: bool = False
    save: bool = False
    stop: bool = False


class Pace(NamedTuple):
    actions: Actions
    steps_to_next_plan: int


def fault_gap(faults: int, running_s: float) -> float:
    """Expect a fault an hour, or more often if that is how this job has fared."""
    return min(HOUR_S, running_s / faults) if faults else HOUR_S


def snapshot_interval(facts: Facts) -> float:
    """Young's formula gives the interval at which snapshots and redone steps cost least in all."""
    cost_s = facts.snapshot_cost_s
    if facts.overhead == 1:
        return 0.0
    is_cheap = cost_s < _CHEAP_SHARE * facts.step_s
    best_s = 0.0 if is_cheap else math.sqrt(2 * cost_s * facts.fault_gap_s)
    return max(best_s, cost_s / facts.overhead)


def share_lost_to_hourly_faults(facts: Facts, restart_s: float) -> float:
    """Each interval pays for one snapshot, and each fault for half an interval and a restart."""
    interval_s = max(snapshot_interval(facts), facts.step_s)
    return facts.snapshot_cost_s / interval_s + (interval_s / 2 + restart_s) / HOUR_S


def plan_boundary(facts: Facts) -> Pace:
    """Decide what to do at this boundary, and how many may then pass with no plan."""
    save = facts.save_due_in_s <= 0
    if not facts.step_s:
        return Pace(Actions(snapshot=bool(facts.overhead), save=save), 1)
    # The gap at most doubles, so that an early guess of a step's time cannot be far off.
    waits = [facts.steps, _MOST_SECONDS_BETWEEN_PLANS / facts.step_s]
    waits.append((facts.save_every_s if save else facts.save_due_in_s) / facts.step_s)
    snapshot = bool(facts.overhead) and _steps_to_snapshot(facts) <= 0
    if snapshot:
        facts = facts._replace(last_snapshot=facts.steps, since_snapshot_s=0.0)
    if facts.overhead:
        waits.append(_steps_to_snapshot(facts))
    return Pace(Actions(snapshot, save), max(math.ceil(min(waits)), 1))


def _steps_to_snapshot(facts: Facts) -> int:
    if not facts.last_snapshot:
        return 0
    interval_s = snapshot_interval(facts)
    waits = [round((interval_s - facts.since_snapshot_s) / facts.step_s)]
    # Early on they come at doubling steps, so that a fault never costs half of what was trained.
    budget_s = facts.overhead * max(facts.trained_s, _EARLY_BUDGET_S)
    if facts.spent_on_snapshots_s + facts.snapshot_cost_s <= budget_s:
        waits.append(2 * facts.last_snapshot - facts.steps)
    # A validation may follow the pass, and outlast the grace of a notice that comes during it.
    if facts.steps_left_in_pass is not None and facts.steps_in_a_pass * facts.step_s >= interval_s:
        is_done = facts.steps_left_in_pass == 0 and facts.last_snapshot == facts.steps
        waits.append(facts.steps_in_a_pass if is_done else facts.steps_left_in_pass)
    return min(waits)


class Resume(NamedTuple):
    source: Source


class Fresh(NamedTuple):
    pass


class Refuse(NamedTuple):
    reason: str


def choose_source(
    sources: Sequence[Source], folder: str, *, saved_step: int, distrust: bool
) -> Resume | Fresh | Refuse:
    """Go on from the newest state that can be used. Never start again in silence.

    With `distrust`, an exception has come twice after one step, and suspect states do not count.
    """
    trusted = [source for source in sources if not (distrust and source.is_suspect)]
    if usable := [source for source in trusted if not source.flaw]:
        return Resume(sorted(usable, key=_recency)[-1])
    if trusted:
        newest = sorted(trusted, key=_recency)[-1]
        return Refuse(
            "no checkpoint of this run can be read and is finite "
            f"(the newest, of step {newest.step}: {newest.flaw})"
        )
    if saved_step > 0 and not sources:
        return Refuse(f"{folder} had step {saved_step} earlier in this job, and has none now")
    return Fresh()


def _recency(source: Source) -> tuple[int, int]:
    """Of a snapshot and a save of one step, the later call counts. A framework's own checkpoint
    has the most in it."""
    order = {"memory": -1 if source.is_superseded else 1, "disk": 0, "native": 2}
    return source.step, order[source.kind]


def on_save_error(error: CheckpointError, *, was_asked_for: bool) -> Literal["retry", "raise"]:
    """Training that can go on is worth more than one save that resil chose to make.

    A save `was_asked_for` if the script called for it, or if the run stops with it.
    """
    is_lasting = isinstance(error, PeerError | StuckError | TakenOverError | UnsavableError)
    return "raise" if was_asked_for or is_lasting else "retry"
