"""Compare a trial with the unbroken runs, and name the likeliest cause of a difference."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import median
from typing import Literal

from resil.drill._trace import Attempt, Call, Track, distance

Trial = Mapping[Track, Sequence[Attempt]]
Calls = dict[tuple[int, Track], Call]  # The key is a step and a track.
Verdict = Literal["identical", "rounding", "consistent", "diverged", "started again", "not judged"]

_SHARE_OF_AN_UPDATE = 0.01  # Rounding can explain a difference of this much of one update.
_ROUNDINGS = 4


@dataclass(frozen=True, kw_only=True)
class Finding:
    result: Verdict
    seconds_lost: float | None = None
    steps_redone: int | None = None
    first_different_step: int | None = None
    cause: str | None = None


class Baseline:
    """The two unbroken runs. Only what they agree on can be asked of a trial."""

    def __init__(self, first: Trial, second: Trial) -> None:
        self.calls, other = _calls(first), _calls(second)
        self.tracks = list(first)
        self.lead = max(first, key=lambda track: first[track][0].last_step)  # It steps most often.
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
        self._in_turn = list(pairwise(first[self.lead][0].calls))
        self.gaps_s = [later.at - earlier.at for earlier, later in self._in_turn]
        self.edits_weights = any(a.weights != b.weights_before for a, b in self._in_turn)
        saves = (step for attempts in first.values() for step in attempts[0].saves)
        self.first_save = min(saves, default=None)

    def draws_in_each_step(self, name: str) -> bool:
        return all(a.generators.get(name) != b.generators.get(name) for a, b in self._in_turn)

    def has_stepped(self, track: Track, by_step: int) -> bool:
        first = self.calls.get((1, track))
        lead = self.calls.get((by_step, self.lead))
        return bool(first and lead and first.at < lead.at)


def last_step(trial: Trial) -> int:
    return max((attempts[-1].last_step for attempts in trial.values()), default=0)


def shares_state(trial: Trial, earlier: Sequence[Trial]) -> bool:
    """Return whether the trial resumed from weights that an earlier trial had reached."""
    for track, attempts in trial.items():
        start = attempts[0].start.weights
        past = (attempt for before in earlier for attempt in before.get(track, ()))
        calls = (call for attempt in past for call in attempt.calls)
        is_initial = any(
            start == before[track][0].start.weights for before in earlier if track in before
        )
        if not is_initial and any(start in (call.weights, call.weights_before) for call in calls):
            return True
    return not trial


def judge(trial: Trial, baseline: Baseline) -> Finding:
    attempts = trial[baseline.lead]
    breaks = list(pairwise(attempts))
    finding = Finding(
        result="identical",
        steps_redone=sum(max(old.last_step - new.start.step, 0) for old, new in breaks),
        seconds_lost=_seconds_lost(attempts, baseline) if breaks else None,
    )
    resumes = [(track, attempt.start) for track, steps in trial.items() for attempt in steps[1:]]
    step = attempts[-1].start.step
    for track, start in resumes:
        is_lost = start.match == "none" and not baseline.edits_weights
        if start.step == 0 and track.optimizer == baseline.lead.optimizer:
            why = "its weights match no earlier step" if is_lost else "it began again at step 0"
            return replace(finding, result="started again", cause=why)
    for track, start in resumes:
        why = ""
        if start.step == 0 and baseline.has_stepped(track, step):
            count = len({track.optimizer for track in trial})
            why = f"the weights of optimizer {track.optimizer + 1} of {count} were not restored"
        elif start.match == "near" and not baseline.edits_weights:
            why = "the weights were not restored exactly; are they saved in a smaller type?"
        if why:
            return replace(finding, result="diverged", first_different_step=step + 1, cause=why)
    lost_states = {track: start.step + 1 for track, start in resumes if start.match == "weights"}
    result, differs_at, cause = _compare(_calls(trial), baseline, lost_states)
    if result != "diverged" and baseline.has_fixed_length and last_step(trial) != baseline.steps:
        result, differs_at = "diverged", min(last_step(trial), baseline.steps) + 1
        cause = f"the step count was not restored: it made {last_step(trial)}, not {baseline.steps}"
    return replace(finding, result=result, first_different_step=differs_at, cause=cause)


def _calls(trial: Trial) -> Calls:
    """Collect a trial's calls. Of a step that was done more than once, the last time counts."""
    calls: Calls = {}
    for track, attempts in trial.items():
        for index, attempt in enumerate(attempts):
            until = min((later.start.step for later in attempts[index + 1 :]), default=math.inf)
            calls |= {(call.step, track): call for call in attempt.calls if call.step <= until}
    return calls


def _seconds_lost(attempts: Sequence[Attempt], baseline: Baseline) -> float | None:
    """Measure from the fault until the run is a step further, and take off that step's time."""
    last = attempts[0].calls[-1]
    later = [call for attempt in attempts[1:] for call in attempt.calls]
    if not later:
        return None
    caught_up = next((call for call in later if call.step > last.step), later[-1])
    return max(caught_up.at - last.at - median(baseline.gaps_s), 0.0)


def _compare(
    calls: Calls, baseline: Baseline, lost_states: Mapping[Track, int]
) -> tuple[Verdict, int | None, str | None]:
    """Return the result, the first step that differs from the baseline, and the cause."""
    turns: dict[tuple[int, int], list[tuple[int, Call, Call]]] = {}
    in_both = calls.keys() & baseline.calls.keys()
    for step, track in sorted(in_both, key=lambda key: baseline.calls[key].at):
        pair = track.rank, calls[step, track], baseline.calls[step, track]
        turns.setdefault((step, track.optimizer), []).append(pair)
    is_comparable, rounds_from = baseline.differs_at is None, None
    for (step, optimizer), pairs in turns.items():
        if is_comparable and all(ours.weights == theirs.weights for _, ours, theirs in pairs):
            continue
        pairs.sort(key=lambda pair: pair[0])
        is_first = is_comparable and rounds_from is None
        state_is_lost = any(step >= at for t, at in lost_states.items() if t.optimizer == optimizer)
        if evidence := list(_evidence(pairs, baseline, is_first, state_is_lost)):
            also = f"; also, {evidence[1]}" if evidence[1:] else ""
            return "diverged", step, evidence[0] + also
        if not is_first:
            continue
        for rank, ours, theirs in pairs:
            before = baseline.calls.get((step - 1, Track(rank, optimizer)))
            if not _is_rounding(ours, theirs, before):
                why = "other state was not restored: data and generators agree, gradients do not"
                return "diverged", step, why
            rounds_from = step
    if not is_comparable:
        return "consistent", None, None
    return ("identical", None, None) if rounds_from is None else ("rounding", rounds_from, None)


def _evidence(
    pairs: Sequence[tuple[int, Call, Call]], baseline: Baseline, is_first: bool, state_is_lost: bool
) -> Iterator[str]:
    """Yield causes, the likeliest first. `is_first` says that no earlier step has differed."""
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
    other_data = [(rank, a) for rank, a, b in pairs if a.data != b.data]
    if other_data and baseline.repeats["data"]:
        rank, call = other_data[0]
        if call.from_loader or not generators:  # Other data may be drawn from that generator.
            yield f"the data order was not restored{_on(rank, pairs)}"
    yield from generators[:1]


def _on(rank: int, pairs: Sequence[object]) -> str:
    return f" on rank {rank}" if len(pairs) > 1 else ""


def _is_rounding(ours: Call, theirs: Call, before: Call | None) -> bool:
    update = distance(theirs.sample, before.sample) if before else 0.0
    noise = _ROUNDINGS * theirs.epsilon * math.hypot(*theirs.sample)
    if distance(ours.sample, theirs.sample) > _SHARE_OF_AN_UPDATE * update + noise:
        return False
    # In a 16-bit type that noise is more than a whole update, so check the gradients too.
    allowed = max(_SHARE_OF_AN_UPDATE, 2 * theirs.epsilon) * math.hypot(*theirs.gradient_sample)
    return distance(ours.gradient_sample, theirs.gradient_sample) <= allowed
