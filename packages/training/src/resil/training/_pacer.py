"""Measure the steps and the snapshots, and have all ranks agree on what is due."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable
from statistics import median_low
from typing import Any

from resil.checkpoint.internal import Peers
from resil.core.ipc.headers import RestoreDirectives
from resil.core.ipc.link import launcher_link
from resil.core.ipc.remarks import log_once
from resil.core.text import format_duration
from resil.training import _policy as policy
from resil.training._policy import Actions, Facts

# It returns the steps that are left in the loop's pass and those in a whole one, if it knows.
PassLength = Callable[[], tuple[int, int] | None]

FORECAST_TOPIC = "the cost of snapshots"
_RETRY_S = 30.0  # A save that has failed is tried again this soon.
_COSTS_KEPT = 3  # One slow snapshot, as on a busy machine, does not set the pace.
_LATEST_FORECAST_S = 30.0


class Pacer:
    """Between two plans, a step costs the Session a count and a comparison with `next_plan`."""

    def __init__(self, overhead: float, save_every_s: float | None, first_save_s: float) -> None:
        self.steps, self.next_plan = 0, 1
        self.pass_length: PassLength = lambda: None
        self._overhead, self._save_every_s = overhead, save_every_s or math.inf
        self._directives = RestoreDirectives()
        now = self._opened_at = time.monotonic()
        self._save_due_at = now + min(
            self._save_every_s, first_save_s if save_every_s else math.inf
        )
        self._began_at = self._planned_at = self._snapshot_at = now
        self._planned_step = self._snapshot_step = 0
        self._costs: deque[float] = deque(maxlen=_COSTS_KEPT)
        self._spent_s = 0.0
        self._is_cost_new = self._has_forecast = False

    def start_again(self, directives: RestoreDirectives) -> None:
        """There is a new state, whose steps and snapshots may take any time."""
        self._directives = directives
        self.steps = self._planned_step = self._snapshot_step = 0
        self.next_plan = 1
        self._costs.clear()
        self._is_cost_new = False

    def plan(self, peers: Peers, cost_s: float | None, *, has_failed_save: bool) -> Actions:
        """`cost_s` is this rank's for its last snapshot, or None if it cannot take one."""
        if cost_s is None and math.isinf(self._save_every_s):
            self.next_plan = 2 * self.steps  # Nothing can be due, so the ranks need not meet.
            return Actions()
        if has_failed_save:
            self.retry_save_soon()

        def decide(ranks: list[Any]) -> policy.Pace:
            costs, passes = zip(*ranks, strict=True)
            facts = self._facts(None if None in costs else max(costs))
            if passes[0] and len(set(map(tuple, filter(None, passes)))) == 1:
                facts = facts._replace(
                    steps_left_in_pass=passes[0][0], steps_in_a_pass=passes[0][1]
                )
            self._forecast(facts)
            return policy.plan_boundary(facts)

        actions, gap = peers.agree(lambda: (cost_s, self.pass_length()), decide)
        self._planned_step, self._planned_at = self.steps, time.monotonic()
        self.next_plan = self.steps + gap
        return Actions(*actions)

    def record_snapshot(self, began_at: float) -> None:
        """The next one is due one interval from now, however many plans come between."""
        self._snapshot_step, self._snapshot_at = self.steps, time.monotonic()
        self._is_cost_new = True
        self._planned_at += self._snapshot_at - began_at  # That time was no part of a step.

    def record_save(self) -> None:
        self._save_due_at = time.monotonic() + self._save_every_s

    def retry_save_soon(self) -> None:
        if math.isfinite(self._save_every_s):
            self._save_due_at = min(self._save_due_at, time.monotonic() + _RETRY_S)

    def _facts(self, cost_s: float | None) -> Facts:
        """Only rank 0 calls this, and so only its clock counts."""
        now, step_s = time.monotonic(), 0.0
        if self._planned_step:
            recent_s = (now - self._planned_at) / (self.steps - self._planned_step)
            # The longer one is the safer guess, since a few quick steps would put the plan far off.
            step_s = max(recent_s, (now - self._began_at - self._spent_s) / (self.steps - 1))
        else:
            self._began_at, self._spent_s = now, 0.0
        if self._is_cost_new and cost_s is not None:
            self._costs.append(cost_s)
            self._spent_s, self._is_cost_new = self._spent_s + cost_s, False
        running_s = self._directives.running_s + now - self._opened_at
        return Facts(
            steps=self.steps,
            step_s=step_s,
            trained_s=now - self._began_at,
            overhead=0.0 if cost_s is None else self._overhead,
            fault_gap_s=policy.fault_gap(self._directives.faults, running_s),
            snapshot_cost_s=median_low(self._costs or [0.0]),
            spent_on_snapshots_s=self._spent_s,
            last_snapshot=self._snapshot_step,
            since_snapshot_s=now - self._snapshot_at,
            save_every_s=self._save_every_s,
            save_due_in_s=self._save_due_at - now,
        )

    def _forecast(self, facts: Facts) -> None:
        """Say once, in the job's first minute, what the protection is going to cost."""
        is_known = len(self._costs) == _COSTS_KEPT or facts.trained_s > _LATEST_FORECAST_S
        link = launcher_link()
        if self._has_forecast or not (is_known and self._costs and facts.overhead and link):
            return
        self._has_forecast = True
        facts = facts._replace(fault_gap_s=policy.HOUR_S)
        interval_s = policy.snapshot_interval(facts)
        pace = f"every {format_duration(interval_s)}" if interval_s > facts.step_s else "each step"
        restart_s = self._began_at - link.script_began_at  # A warm restart skips the imports.
        share = policy.share_lost_to_hourly_faults(facts, restart_s)
        log_once(
            f"a snapshot takes {facts.snapshot_cost_s * 1000:.0f} ms, and will be taken {pace}. "
            f"With a fault an hour, snapshots and recovery would cost {share:.1%} of the time",
            topic=FORECAST_TOPIC,
        )
