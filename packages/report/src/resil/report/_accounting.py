"""Assign each second of a run to exactly one part, such as training, saving or restarting."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median

from resil.core import ExitStatus
from resil.core.stragglers import Pace, Straggler, find_straggler
from resil.report._account import (
    HANGING,
    QUEUEING,
    REDONE,
    RESTARTING,
    SAVING,
    SNAPSHOTS,
    START_UP,
    TRAINING,
    Account,
    Interruption,
    Leg,
)
from resil.report._reading import Attempt, EventLog, Launcher, launches

_ORDERLY = (ExitStatus.FINISHED, ExitStatus.STOPPED, ExitStatus.INTERRUPTED)
_VANISHED = "the launcher vanished: its node was lost, or it got SIGKILL"


@dataclass(slots=True)
class _Stretch:
    """An attempt, with what the report works out about its place in the whole run."""

    attempt: Attempt
    launched: float | None  # Only the first attempt of a launch has this time.
    trained_until: float = 0.0
    first: int = 0  # The steps from `first` to `last` have not been redone by a later attempt.
    last: int = 0
    step_s: float = 0.0
    redone_s: float = 0.0
    interruption: Interruption | None = None


def account_for(record: EventLog) -> Account | None:
    groups = launches(record)
    if not groups:
        return None
    stretches = _lay_out(groups)
    first = min(launcher.began + launcher.shift for launcher in groups[0])
    starts = sorted(record.job_starts)
    attempts = [stretch.attempt for stretch in stretches]
    account = Account(
        launchers=[launcher for group in groups for launcher in group],
        began=min([first, *(min(start) for start in starts[:1])]),
        status=_exit_status(groups[-1]),
        sees_steps=any(a.first_step for a in attempts) or not any(a.closed for a in attempts),
        skipped=record.skipped,
        rollbacks=sorted((step, skip) for _, step, skip in record.rollbacks),
        bad_numbers=[problem for _, problem in sorted(record.bad_numbers.items())],
        lapses=record.lapses,
        phases={name: median(seconds) for name, seconds in record.phases.items()},
        stragglers=_stragglers(groups),
    )
    account.snapshots = sum(attempt.snapshots for attempt in attempts)
    if account.snapshots:
        waited_s = sum(attempt.snapshots_s for attempt in attempts)
        account.snapshot_cost_s = waited_s / account.snapshots
    _find_interruptions(stretches, sorted(record.requeues), account)
    _find_redone_steps(stretches, account)
    _find_resumes_from_snapshots(stretches, record.saved_snapshots, account)
    account.legs = [
        _leg(stretch) for stretch in stretches if stretch.attempt.first_step and stretch.first
    ]
    account.fatal = _fatal_failure(groups[-1], account)
    for interruption in filter(None, (*account.interruptions, account.fatal)):
        interruption.command = record.commands.get(
            (interruption.failure and interruption.failure.container) or "", ""
        )
    _give_out_time(stretches, [at for at, _ in starts], account)
    last = max(launcher.ended + launcher.shift for launcher in groups[-1])
    account.give(account.spans[-1].part if account.spans else START_UP, last)
    return account


def _leg(stretch: _Stretch) -> Leg:
    attempt, base = stretch.attempt, stretch.first - 1
    counts = [(at, base + count) for at, count in attempt.counts if at < stretch.trained_until]
    first = attempt.first_step or attempt.began, stretch.first
    return Leg(
        [first, *counts, (max(stretch.trained_until, first[0]), base + attempt.steps)], stretch.last
    )


def _fatal_failure(group: Sequence[Launcher], account: Account) -> Interruption | None:
    failed = next(
        (launcher for launcher in group if launcher.failure and launcher.status == account.status),
        None,
    )
    if not (failed and failed.failure) or account.status in (None, *_ORDERLY):
        return None
    last = next(
        (interruption for interruption in reversed(account.interruptions) if interruption.failure),
        None,
    )
    if last and last.failure and last.failure.cause == failed.failure.cause:
        return last
    at = failed.ended + failed.shift
    return Interruption(at, failed.failure.cause, is_failure=True, failure=failed.failure)


def _stragglers(groups: Sequence[Sequence[Launcher]]) -> list[Straggler]:
    """Each attempt is judged by its last samples, and each rank by its latest such verdict."""
    found: dict[str, Straggler] = {}
    for group in groups:
        attempts: dict[int, dict[str, Pace]] = {}
        for (attempt, name), pace in (
            item for launcher in group for item in launcher.paces.items()
        ):
            attempts.setdefault(attempt, {})[name] = pace
        found |= {s.name: s for s in map(find_straggler, attempts.values()) if s}
    return list(found.values())


def _exit_status(group: Sequence[Launcher]) -> int | None:
    """Return the status of the nodes in the last attempt. A node that left earlier is ignored."""
    last = max(max(launcher.attempts, default=-1) for launcher in group)
    members = [launcher for launcher in group if max(launcher.attempts, default=-1) == last]
    return next((member.status for member in members if member.status is not None), None)


def _lay_out(groups: Sequence[Sequence[Launcher]]) -> list[_Stretch]:
    stretches, previous_end = [], 0.0
    for group in groups:
        began = min(launcher.began + launcher.shift for launcher in group)
        overlap_s = max(previous_end - began, 0.0)  # A later launch may have a clock that lags.
        views: dict[int, list[tuple[Attempt, float]]] = {}
        for launcher in group:
            launcher.shift += overlap_s
            for number, view in launcher.attempts.items():
                views.setdefault(number, []).append((view, launcher.shift))
        for index, number in enumerate(sorted(views)):
            stretches.append(_Stretch(_merged(views[number]), None if index else began + overlap_s))
        previous_end = max(launcher.ended + launcher.shift for launcher in group)
    return stretches


def _merged(views: Sequence[tuple[Attempt, float]]) -> Attempt:
    """Combine the nodes' views of one attempt, each with the shift of its clock, into one."""
    if len(views) == 1 and not views[0][1]:
        return views[0][0]

    def times(name: str) -> list[float]:
        return [at + shift for view, shift in views if (at := getattr(view, name)) is not None]

    attempts = [view for view, _ in views]
    return Attempt(
        began=min(times("began")),
        ended=max(times("ended")),
        closed=any(view.closed for view in attempts),
        first_step=min(times("first_step"), default=None),
        from_step=max((v.from_step for v in attempts if v.from_step is not None), default=None),
        restore=next(filter(None, (view.restore for view in attempts)), None),
        steps=max(view.steps for view in attempts),
        snapshots=max(view.snapshots for view in attempts),
        snapshots_s=max(view.snapshots_s for view in attempts),
        trouble=min(times("trouble"), default=None),
        hung_from=min(times("hung_from"), default=None),
        hung_until=min(times("hung_until"), default=None),
        stop=max(times("stop"), default=None),
        stop_reason=next(filter(None, (view.stop_reason for view in attempts)), None),
        failure=next(filter(None, (view.failure for view in attempts)), None),
        counts=[(at + views[0][1], steps) for at, steps in attempts[0].counts],
        rolled_back=any(view.rolled_back for view in attempts),
        saves=sorted((at + shift, *rest) for view, shift in views for at, *rest in view.saves),  # type: ignore[misc]
    )


def _find_interruptions(
    stretches: Sequence[_Stretch], requeues: Sequence[tuple[float, str]], account: Account
) -> None:
    for stretch, following in zip(stretches, [*stretches[1:], None], strict=False):
        attempt = stretch.attempt
        if attempt.first_step is None and not account.sees_steps:
            attempt.first_step = attempt.began
        broke_at = attempt.trouble if attempt.cause else attempt.stop or attempt.trouble
        at = min([attempt.ended, *filter(None, (attempt.hung_from, broke_at))])
        stretch.trained_until = at
        if attempt.cause:
            stretch.interruption = Interruption(at, attempt.cause, not attempt.rolled_back)
            stretch.interruption.failure = attempt.failure
        elif following and not attempt.closed:
            cause = attempt.stop_reason or _VANISHED
            stretch.interruption = Interruption(at, cause, is_failure=not attempt.stop)
            stretch.interruption.has_all_steps = False
        elif attempt.stop or (following and (attempt.trouble or following.launched is None)):
            until = following.attempt.began if following else math.inf
            index = bisect_left(requeues, (attempt.began, ""))
            requeued = [reason for when, reason in requeues[index : index + 1] if when < until]
            regrouped = following and following.launched is None
            guess = "the nodes changed" if regrouped else "it stopped itself"
            cause = "".join(requeued) or attempt.stop_reason or guess
            stretch.interruption = Interruption(at, cause, is_failure=False)
        if stretch.interruption:
            account.interruptions.append(stretch.interruption)


def _find_redone_steps(stretches: Sequence[_Stretch], account: Account) -> None:
    standing: list[_Stretch] = []  # These have steps that no later attempt has redone.
    blamed: Interruption | None = None
    is_step_known = account.sees_steps
    for stretch in stretches:
        attempt = stretch.attempt
        if attempt.first_step is not None:
            is_step_known = attempt.from_step is not None or (is_step_known and not standing)
            if attempt.from_step is not None:
                if standing and not (earlier := standing[-1]).attempt.closed:
                    # The earlier launcher vanished, perhaps before it had recorded its last steps.
                    unseen_s = max(attempt.from_step - account.step, 0) * earlier.step_s
                    latest = stretch.launched or attempt.began
                    earlier.trained_until = min(earlier.trained_until + unseen_s, latest)
                lost_s = _undo(standing, attempt.from_step)
                if blamed:
                    blamed.steps_redone = max(account.step - attempt.from_step, 0)
                    blamed.redone_s = lost_s
                    blamed.cost_s += lost_s
                account.step = attempt.from_step
            trained_s = max(stretch.trained_until - attempt.first_step - attempt.snapshots_s, 0)
            stretch.step_s = trained_s / max(attempt.steps - 1, 1)  # Step 1 counts as start-up.
            stretch.first, stretch.last = account.step + 1, account.step + attempt.steps
            standing.append(stretch)
            account.step += attempt.steps
            blamed = None
        elif blamed and stretch.interruption:
            stretch.interruption.steps_redone = 0  # This attempt made no step that could be lost.
        if stretch.interruption and is_step_known:
            stretch.interruption.step = account.step
        blamed = blamed or stretch.interruption


def _find_resumes_from_snapshots(
    stretches: Sequence[_Stretch], saved_snapshots: set[int], account: Account
) -> None:
    """Go backwards, since what counts for an interruption is the next attempt that trained."""
    has_snapshot = account.snapshots > 0  # Nothing has resumed from the last interruption yet.
    for stretch in reversed(stretches):
        if stretch.interruption:
            stretch.interruption.has_snapshot = has_snapshot
        if restore := stretch.attempt.restore:
            has_snapshot = restore.source == "memory" or restore.step in saved_snapshots
        elif stretch.attempt.first_step is not None:
            has_snapshot = False


def _undo(standing: list[_Stretch], step: int) -> float:
    """Mark all steps after `step` as redone, and return the time that they took."""
    lost_s = 0.0
    while standing and (stretch := standing[-1]).last > step:
        lost_s += (seconds := (stretch.last - max(step, stretch.first)) * stretch.step_s)
        stretch.redone_s += seconds
        stretch.last = step
        if stretch.first > step:
            standing.pop()
    return lost_s


def _give_out_time(
    stretches: Iterable[_Stretch], job_starts: Sequence[float], account: Account
) -> None:
    waiting: Interruption | None = None  # Its cost grows until training goes on.
    starting = START_UP
    for stretch in stretches:
        attempt, before = stretch.attempt, account.ended
        if stretch.launched is not None:
            index = bisect_left(job_starts, stretch.launched)
            has_own_job = index and job_starts[index - 1] >= before
            account.give(QUEUEING, job_starts[index - 1] if has_own_job else stretch.launched)
            starting = START_UP
        account.give(starting, attempt.first_step or stretch.trained_until)
        if waiting:
            waiting.cost_s += account.ended - before
        trained_before_s = account.seconds[TRAINING]
        for at, blocked_s, write_s in attempt.saves:
            account.saves.append((blocked_s, write_s))
            if at < stretch.trained_until:
                _train(account, stretch, at)
                account.give(SAVING, min(at + blocked_s, stretch.trained_until))
        _train(account, stretch, stretch.trained_until)
        # Only the total of the snapshots is recorded, so they get no spans of their own.
        snapshots_s = min(attempt.snapshots_s, account.seconds[TRAINING] - trained_before_s)
        account.seconds[TRAINING] -= snapshots_s
        account.seconds[SNAPSHOTS] += snapshots_s
        before, waiting = account.ended, stretch.interruption
        account.give(HANGING, attempt.hung_until or 0.0)
        account.give(RESTARTING if attempt.cause else SAVING, attempt.ended)
        if waiting:
            waiting.cost_s += account.ended - before
        starting = RESTARTING


def _train(account: Account, stretch: _Stretch, until: float) -> None:
    account.give(TRAINING, min(until, stretch.trained_until - stretch.redone_s))
    account.give(REDONE, until)
