"""Give each second of a run to exactly one part. Pure."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from resil.report._reading import Launcher, Record, Round, launches

TRAINING, QUEUEING, START_UP = "training", "queueing", "start-up"
REDONE, SAVING, HANGING, RESTARTING = "redone steps", "saving", "hanging", "restarting"
PARTS = (TRAINING, QUEUEING, START_UP, REDONE, SAVING, HANGING, RESTARTING)

_VANISHED = "the launcher vanished: its node was lost, or it got SIGKILL"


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
    steps_redone: int | None = None  # None if nothing shows where the script went on from


@dataclass
class Account:
    launchers: list[Launcher]
    began: float
    spans: list[Span] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PARTS, 0.0))
    interruptions: list[Interruption] = field(default_factory=list)
    saves: list[tuple[float, float]] = field(default_factory=list)  # blocked and writing
    step: int = 0
    status: int | None = None
    sees_steps: bool = True
    skipped: int = 0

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
    def failure_gap_s(self) -> float | None:
        failures = sum(each.is_failure for each in self.interruptions)
        return (self.seconds[TRAINING] + self.seconds[REDONE]) / failures if failures else None

    @property
    def save_cost_s(self) -> float | None:
        return fmean(blocked_s for blocked_s, _ in self.saves) if self.saves else None

    @property
    def best_interval_s(self) -> float | None:
        """Young's formula; but a save must be written before the next begins."""
        if not self.failure_gap_s or self.save_cost_s is None:
            return None
        writing_s = fmean(sum(save) for save in self.saves)
        return max(math.sqrt(2 * self.save_cost_s * self.failure_gap_s), writing_s)

    def give(self, part: str, until: float) -> None:
        """The time from the end of what is accounted for."""
        if until > (start := self.ended):
            self.spans.append(Span(start, until, part))
            self.seconds[part] += until - start


@dataclass(slots=True)
class _Stretch:
    """A round, with its place in the run."""

    round: Round
    launched: float | None  # for a launch's first round
    trained_until: float = 0.0
    first: int = 0  # of its steps that still count
    last: int = 0
    step_s: float = 0.0
    redone_s: float = 0.0
    interruption: Interruption | None = None


def account_for(record: Record) -> Account | None:
    groups = launches(record)
    if not groups:
        return None
    stretches = _lay_out(groups)
    first = min(each.began + each.shift for each in groups[0])
    starts = sorted(record.job_starts)
    account = Account(
        launchers=[launcher for group in groups for launcher in group],
        began=min([first, *(min(each) for each in starts[:1])]),
        status=_exit_status(groups[-1]),
        sees_steps=any(each.round.first_step for each in stretches)
        or not any(each.round.closed for each in stretches),
        skipped=record.skipped,
    )
    _find_interruptions(stretches, sorted(record.requeues), account)
    _find_redone_steps(stretches, account)
    _give_out_time(stretches, [at for at, _ in starts], account)
    last = max(each.ended + each.shift for each in groups[-1])
    account.give(account.spans[-1].part if account.spans else START_UP, last)
    return account


def _exit_status(group: Sequence[Launcher]) -> int | None:
    """That of the nodes of its last round. One that left before has its own."""
    last = max(max(each.rounds, default=-1) for each in group)
    members = [each for each in group if max(each.rounds, default=-1) == last]
    return next((each.status for each in members if each.status is not None), None)


def _lay_out(groups: Sequence[Sequence[Launcher]]) -> list[_Stretch]:
    stretches, previous_end = [], 0.0
    for group in groups:
        began = min(each.began + each.shift for each in group)
        overlap_s = max(previous_end - began, 0.0)  # a later launch, on a clock that is behind
        views: dict[int, list[tuple[Round, float]]] = {}
        for launcher in group:
            launcher.shift += overlap_s
            for number, view in launcher.rounds.items():
                views.setdefault(number, []).append((view, launcher.shift))
        for index, number in enumerate(sorted(views)):
            stretches.append(_Stretch(_merged(views[number]), None if index else began + overlap_s))
        previous_end = max(each.ended + each.shift for each in group)
    return stretches


def _merged(views: Sequence[tuple[Round, float]]) -> Round:
    if len(views) == 1 and not views[0][1]:
        return views[0][0]

    def times(name: str) -> list[float]:
        return [at + shift for view, shift in views if (at := getattr(view, name)) is not None]

    rounds = [view for view, _ in views]
    return Round(
        began=min(times("began")),
        ended=max(times("ended")),
        closed=any(view.closed for view in rounds),
        first_step=min(times("first_step"), default=None),
        from_step=max((v.from_step for v in rounds if v.from_step is not None), default=None),
        steps=max(view.steps for view in rounds),
        trouble=min(times("trouble"), default=None),
        hung_from=min(times("hung_from"), default=None),
        hung_until=min(times("hung_until"), default=None),
        stop=max(times("stop"), default=None),
        stop_reason=next(filter(None, (view.stop_reason for view in rounds)), None),
        cause=next(filter(None, (view.cause for view in rounds)), None),
        saves=sorted((at + shift, *rest) for view, shift in views for at, *rest in view.saves),  # type: ignore[misc]
    )


def _find_interruptions(
    stretches: Sequence[_Stretch], requeues: Sequence[tuple[float, str]], account: Account
) -> None:
    for stretch, following in zip(stretches, [*stretches[1:], None], strict=False):
        round_ = stretch.round
        if round_.first_step is None and not account.sees_steps:
            round_.first_step = round_.began
        ends = (round_.hung_from, round_.trouble if round_.cause else round_.stop or round_.trouble)
        stretch.trained_until = at = min([round_.ended, *filter(None, ends)])
        if round_.cause:
            stretch.interruption = Interruption(at, round_.cause, is_failure=True)
        elif following and not round_.closed:
            stretch.interruption = Interruption(
                at, round_.stop_reason or _VANISHED, not round_.stop
            )
        elif round_.stop or (following and (round_.trouble or following.launched is None)):
            until = following.round.began if following else math.inf
            index = bisect_left(requeues, (round_.began, ""))
            requeued = [reason for when, reason in requeues[index : index + 1] if when < until]
            regrouped = following and following.launched is None
            cause = round_.stop_reason or (
                "the nodes changed" if regrouped else "it stopped itself"
            )
            stretch.interruption = Interruption(at, "".join(requeued) or cause, is_failure=False)
        if stretch.interruption:
            account.interruptions.append(stretch.interruption)


def _find_redone_steps(stretches: Sequence[_Stretch], account: Account) -> None:
    standing: list[_Stretch] = []  # those with steps that still count
    blamed: Interruption | None = None
    for stretch in stretches:
        round_ = stretch.round
        if round_.first_step is not None:
            if round_.from_step is not None:
                if standing and not (earlier := standing[-1]).round.closed:
                    # It made more steps than it lived to tell of.
                    unseen_s = max(round_.from_step - account.step, 0) * earlier.step_s
                    earlier.trained_until = min(
                        earlier.trained_until + unseen_s, stretch.launched or round_.began
                    )
                lost_s = _undo(standing, round_.from_step)
                if blamed:
                    blamed.steps_redone = max(account.step - round_.from_step, 0)
                    blamed.cost_s += lost_s
                account.step = round_.from_step
            trained_s = max(stretch.trained_until - round_.first_step, 0)
            stretch.step_s = trained_s / max(round_.steps - 1, 1)  # the first is part of starting
            stretch.first, stretch.last = account.step + 1, account.step + round_.steps
            standing.append(stretch)
            account.step += round_.steps
            blamed = None
        elif blamed and stretch.interruption:
            stretch.interruption.steps_redone = 0  # it had made none
        blamed = blamed or stretch.interruption


def _undo(standing: list[_Stretch], step: int) -> float:
    """The time of all steps after this one."""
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
    waiting: Interruption | None = None  # for training to go on
    starting = START_UP
    for stretch in stretches:
        round_, before = stretch.round, account.ended
        if stretch.launched is not None:
            index = bisect_left(job_starts, stretch.launched)
            has_own_job = index and job_starts[index - 1] >= before
            account.give(QUEUEING, job_starts[index - 1] if has_own_job else stretch.launched)
            starting = START_UP
        account.give(starting, round_.first_step or stretch.trained_until)
        if waiting:
            waiting.cost_s += account.ended - before
        for at, blocked_s, write_s in round_.saves:
            account.saves.append((blocked_s, write_s))
            if at < stretch.trained_until:
                _train(account, stretch, at)
                account.give(SAVING, min(at + blocked_s, stretch.trained_until))
        _train(account, stretch, stretch.trained_until)
        before, waiting = account.ended, stretch.interruption
        account.give(HANGING, round_.hung_until or 0.0)
        account.give(RESTARTING if round_.cause else SAVING, round_.ended)
        if waiting:
            waiting.cost_s += account.ended - before
        starting = RESTARTING


def _train(account: Account, stretch: _Stretch, until: float) -> None:
    account.give(TRAINING, min(until, stretch.trained_until - stretch.redone_s))
    account.give(REDONE, until)
