"""Compare a trial with the unbroken runs. Pure."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import median
from typing import Literal

from resil.drill._trace import Call, Life, distance

Trial = Mapping[int, Sequence[Life]]  # by rank
Calls = dict[tuple[int, int, int], Call]  # by step, turn and rank

_SHARE_OF_AN_UPDATE = 0.01  # that rounding can account for
_ROUNDINGS = 4


@dataclass(frozen=True, kw_only=True)
class Finding:
    result: Literal[
        "identical", "rounding", "consistent", "diverged", "started again", "not judged"
    ]
    seconds_lost: float | None = None
    steps_redone: int | None = None
    first_different_step: int | None = None
    cause: str | None = None


class Baseline:
    """The two unbroken runs. Only what they agree on can be asked of a trial."""

    def __init__(self, first: Trial, second: Trial) -> None:
        self.calls, other = _calls(first), _calls(second)
        self.ranks = list(first)
        self.steps = last_step(first)
        self.has_fixed_length = self.calls.keys() == other.keys()
        pairs = [(call, other[key]) for key, call in sorted(self.calls.items()) if key in other]
        self.differs_at = next((a.step for a, b in pairs if a.weights != b.weights), None)
        self.repeats = {
            name: all(getattr(a, name) == getattr(b, name) for a, b in pairs)
            for name in ("rates", "data")
        }
        self.generators = [
            name
            for name in pairs[-1][0].generators
            if all(a.generators.get(name) == b.generators.get(name) for a, b in pairs)
        ]
        times = [call.at for call in first[self.ranks[0]][0].calls if call.turn == 0]
        self.gaps_s = [later - earlier for earlier, later in pairwise(times)]
        self.first_save = min((s for lives in first.values() for s in lives[0].saves), default=None)

    def draws_in_each_step(self, generator: str) -> bool:
        states = [
            c.generators.get(generator)
            for k, c in self.calls.items()
            if k[1:] == (0, self.ranks[0])
        ]
        return all(earlier != later for earlier, later in pairwise(states))


def last_step(trial: Trial) -> int:
    return max((lives[-1].last_step for lives in trial.values()), default=0)


def shares_state(trial: Trial, earlier: Sequence[Trial]) -> bool:
    """Whether it began where another trial had got to."""
    for rank, lives in trial.items():
        start = lives[0].start.weights
        others = [life for each in earlier for life in each.get(rank, ())]
        is_initial = any(start == each[rank][0].start.weights for each in earlier if rank in each)
        if not is_initial and any(start == call.weights for life in others for call in life.calls):
            return True
    return not trial


def judge(trial: Trial, baseline: Baseline) -> Finding:
    lives = trial[min(trial)]
    breaks = list(pairwise(lives))
    finding = Finding(
        result="identical",
        steps_redone=sum(max(old.last_step - new.start.step, 0) for old, new in breaks),
        seconds_lost=_seconds_lost(lives, baseline) if breaks else None,
    )
    resumes = [life.start for each in trial.values() for life in each[1:]]
    if restart := next((start for start in resumes if start.step == 0), None):
        why = "it began again at step 0"
        if restart.match == "none":
            why = "its weights after the restart are those of no earlier step"
        return replace(finding, result="started again", cause=why)
    if start := next((start for start in resumes if start.match == "near"), None):
        why = "the weights were not restored exactly; are they saved in a smaller type?"
        return replace(finding, result="diverged", first_different_step=start.step + 1, cause=why)
    lost_state = next((start.step + 1 for start in resumes if start.match == "weights"), None)
    result, step, cause = _compare(_calls(trial), baseline, lost_state)
    if result != "diverged" and baseline.has_fixed_length and last_step(trial) != baseline.steps:
        result, step = "diverged", min(last_step(trial), baseline.steps) + 1
        cause = f"the step count was not restored: it made {last_step(trial)}, not {baseline.steps}"
    return replace(finding, result=result, first_different_step=step, cause=cause)


def _calls(trial: Trial) -> Calls:
    """A step that was done again counts as it was the last time."""
    calls: Calls = {}
    for rank, lives in trial.items():
        for index, life in enumerate(lives):
            until = min((later.start.step for later in lives[index + 1 :]), default=math.inf)
            calls |= {(c.step, c.turn, rank): c for c in life.calls if c.step <= until}
    return calls


def _seconds_lost(lives: Sequence[Life], baseline: Baseline) -> float | None:
    """Until it is one step past where it was, less the time of that step."""
    last = lives[0].calls[-1]
    later = (call for life in lives[1:] for call in life.calls if call.step > last.step)
    caught_up = next(later, None) or lives[-1].calls[-1]
    return max(caught_up.at - last.at - median(baseline.gaps_s), 0.0)


def _compare(
    calls: Calls, baseline: Baseline, lost_state: int | None
) -> tuple[Literal["identical", "rounding", "consistent", "diverged"], int | None, str | None]:
    by_turn: dict[tuple[int, int], list[tuple[int, Call, Call]]] = {}
    for key in sorted(calls.keys() & baseline.calls.keys()):
        by_turn.setdefault(key[:2], []).append((key[2], calls[key], baseline.calls[key]))
    is_comparable, rounds_from = baseline.differs_at is None, None
    for (step, turn), pairs in by_turn.items():
        differs = any(ours.weights != theirs.weights for _, ours, theirs in pairs)
        if is_comparable and not differs:
            continue
        is_first = is_comparable and rounds_from is None
        state_is_lost = lost_state is not None and step >= lost_state
        if evidence := list(_evidence(pairs, baseline, is_first, state_is_lost)):
            also = f"; also, {evidence[1]}" if evidence[1:] else ""
            return "diverged", step, evidence[0] + also
        if is_first:
            if not all(
                _is_rounding(ours, theirs, baseline.calls.get((step - 1, turn, rank)))
                for rank, ours, theirs in pairs
            ):
                why = "other state was not restored: data and generators agree, gradients do not"
                return "diverged", step, why
            rounds_from = step
    if not is_comparable:
        return "consistent", None, None
    return ("identical", None, None) if rounds_from is None else ("rounding", rounds_from, None)


def _evidence(
    pairs: Sequence[tuple[int, Call, Call]], baseline: Baseline, is_first: bool, state_is_lost: bool
) -> Iterator[str]:
    """The likeliest cause first. `is_first`: up to this step, every bit was the same."""
    same_gradients = is_first and all(a.gradients == b.gradients for _, a, b in pairs)
    rates = next(((a.rates, b.rates) for _, a, b in pairs if a.rates != b.rates), None)
    rates = rates if baseline.repeats["rates"] else None
    if state_is_lost or (same_gradients and not rates):
        yield "the optimizer's state was not restored"
    if rates:
        ours, theirs = next((a, b) for a, b in zip(*rates, strict=False) if a != b)
        yield f"the learning rate was not restored: it is {ours:.6g}, not {theirs:.6g}"
    if same_gradients:
        return
    generators = [
        f"{name} random generator was not restored{_on(rank, pairs)}"
        for rank, a, b in pairs
        for name in baseline.generators
        if a.generators.get(name) != b.generators.get(name) and baseline.draws_in_each_step(name)
    ]
    other_data = [
        (rank, a) for rank, a, b in pairs if a.data != b.data and baseline.repeats["data"]
    ]
    for rank, call in other_data[:1]:
        if call.from_loader or not generators:  # or the data may be drawn from that generator
            yield f"the data order was not restored{_on(rank, pairs)}"
    yield from generators[:1]


def _on(rank: int, pairs: Sequence[object]) -> str:
    return f" on rank {rank}" if len(pairs) > 1 else ""


def _is_rounding(ours: Call, theirs: Call, before: Call | None) -> bool:
    update = distance(theirs.sample, before.sample) if before else 0.0
    noise = _ROUNDINGS * theirs.epsilon * math.hypot(*theirs.sample)
    return distance(ours.sample, theirs.sample) <= _SHARE_OF_AN_UPDATE * update + noise
