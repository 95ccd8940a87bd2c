"""The traces that a trial's workers write, and how their attempts join into one run."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

TRIAL_VARIABLE = "RESIL_DRILL"  # This variable gives the workers their trial's folder.
PLAN, LAUNCHER, FIRED = "plan.json", "launcher.pid", "fired"
USUAL_FAULTS = ("kill", "exception", "preempt", "hang", "kill-during-save")
FAULTS = (*USUAL_FAULTS, "nan", "notice-during-restart", "node-lost")

_NEAR = 0.01


class FaultPlan(NamedTuple):
    fault: str | None = None
    rank: int = 0
    step: int = 0
    last_step: int | None = None  # `--steps` cuts the trial short here.
    unbroken: str | None = None  # This is the folder of an unbroken trial.


class Track(NamedTuple):
    """One optimizer on one rank. Each counts its own steps, as some step less often than others."""

    rank: int
    optimizer: int  # Optimizers are numbered in the order in which the script makes them.


class Call(NamedTuple):
    """One call of `optimizer.step`. The weights, state, gradients and data are hashes."""

    step: int
    at: float
    weights_before: int  # A script may change the weights between two steps, as by clamping.
    weights: int
    state: int
    rates: list[float]
    gradients: int
    data: int
    from_loader: bool
    generators: dict[str, int]
    sample: list[float]  # These are a few values of the weights.
    gradient_sample: list[float]
    epsilon: float  # This is the precision of the weights' type.


class Start(NamedTuple):
    """Where an optimizer stood before its first step in a worker."""

    step: int
    match: Literal["exact", "weights", "near", "none"]  # How well it matches an earlier step.
    weights: int
    state: int
    sample: list[float]


@dataclass
class Attempt:
    """The trace of one track in one attempt."""

    start: Start
    calls: list[Call] = field(default_factory=list)
    saves: list[int] = field(default_factory=list)  # The script saved after these steps.

    @property
    def last_step(self) -> int:
        return self.calls[-1].step if self.calls else self.start.step


def trace_file(folder: Path, track: Track) -> Path:
    return folder / f"trace-{track.rank}-{track.optimizer}.jsonl"


def tracks_in(folder: Path) -> list[Track]:
    return sorted(Track(*map(int, file.stem.split("-")[1:])) for file in folder.glob("trace-*"))


def read_attempts(file: Path) -> list[Attempt]:
    if not file.exists():
        return []
    attempts: list[Attempt] = []
    *whole_lines, _ = file.read_text().split("\n")
    for line in whole_lines:
        kind, fields = json.loads(line)
        if kind == "start":
            attempts.append(Attempt(Start(*fields)))
        elif kind == "call":
            attempts[-1].calls.append(Call(*fields))
        else:
            attempts[-1].saves.append(fields)
    return attempts


def read_trial(folder: Path) -> dict[Track, list[Attempt]]:
    found = {track: read_attempts(trace_file(folder, track)) for track in tracks_in(folder)}
    return {track: attempts for track, attempts in found.items() if attempts and attempts[0].calls}


def locate(start: Start, earlier: Sequence[Attempt], unbroken: Sequence[Attempt]) -> Start:
    """Work out from its weights which step an attempt resumed from, as the script does not say."""
    if not earlier:
        return start
    past = [earlier[0].start]
    for attempt in (*unbroken, *earlier):
        state = attempt.start.state
        for call in attempt.calls:
            past.append(Start(call.step - 1, "exact", call.weights_before, state, []))
            past.append(Start(call.step, "exact", call.weights, state := call.state, call.sample))
    same = [earlier for earlier in past if earlier.weights == start.weights]
    if exact := [candidate for candidate in same if candidate.state == start.state]:
        return start._replace(step=0 if exact[0] is past[0] else exact[-1].step, match="exact")
    if same:
        return start._replace(step=same[0].step, match="weights")
    nearest = min(past, key=lambda candidate: distance(candidate.sample, start.sample))
    if distance(nearest.sample, start.sample) <= _NEAR * math.hypot(*start.sample):
        return start._replace(step=nearest.step, match="near")
    return start._replace(match="none")


def distance(one: Sequence[float], other: Sequence[float]) -> float:
    gap = math.dist(one, other) if len(one) == len(other) else math.inf
    return math.inf if math.isnan(gap) else gap
