"""What a trial's workers write down, and how their lives join into one run."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

TRIAL_VARIABLE = "RESIL_DRILL"  # the trial's folder
PLAN, LAUNCHER, FIRED = "plan.json", "launcher.pid", "fired"
FAULTS = ("kill", "exception", "preempt", "hang", "kill-during-save")

_NEAR = 0.01


class Plan(NamedTuple):
    fault: str | None = None
    rank: int = 0
    step: int = 0
    last_step: int | None = None  # --steps
    unbroken: str | None = None  # the folder of such a run


class Track(NamedTuple):
    """Each optimizer counts its own steps: one may step less often than another."""

    rank: int
    optimizer: int  # in the order of their making


class Call(NamedTuple):
    """One call of `optimizer.step`."""

    step: int
    at: float
    weights_before: int  # a script may clamp them between two steps
    weights: int
    state: int
    rates: list[float]
    gradients: int
    data: int
    from_loader: bool
    generators: dict[str, int]
    sample: list[float]  # of the weights
    gradient_sample: list[float]
    epsilon: float  # of their type


class Start(NamedTuple):
    """Where an optimizer stood before its first step in a worker."""

    step: int
    match: Literal["exact", "weights", "near", "none"]  # with an earlier step
    weights: int
    state: int
    sample: list[float]


@dataclass
class Life:
    start: Start
    calls: list[Call] = field(default_factory=list)
    saves: list[int] = field(default_factory=list)  # after which steps

    @property
    def last_step(self) -> int:
        return self.calls[-1].step if self.calls else self.start.step


def trace_file(folder: Path, track: Track) -> Path:
    return folder / f"trace-{track.rank}-{track.optimizer}.jsonl"


def tracks_in(folder: Path) -> list[Track]:
    return sorted(Track(*map(int, file.stem.split("-")[1:])) for file in folder.glob("trace-*"))


def read_lives(file: Path) -> list[Life]:
    lives: list[Life] = []
    for line in file.read_text().split("\n")[:-1] if file.exists() else ():
        kind, fields = json.loads(line)
        if kind == "start":
            lives.append(Life(Start(*fields)))
        elif kind == "call":
            lives[-1].calls.append(Call(*fields))
        else:
            lives[-1].saves.append(fields)
    return lives


def read_trial(folder: Path) -> dict[Track, list[Life]]:
    found = {track: read_lives(trace_file(folder, track)) for track in tracks_in(folder)}
    return {track: lives for track, lives in found.items() if lives and lives[0].calls}


def locate(start: Start, earlier: Sequence[Life], unbroken: Sequence[Life]) -> Start:
    """A script does not say which step it resumes from, but its weights do."""
    if not earlier:
        return start
    past = [earlier[0].start]
    for life in (*unbroken, *earlier):
        state = life.start.state
        for call in life.calls:
            past.append(Start(call.step - 1, "exact", call.weights_before, state, []))
            past.append(Start(call.step, "exact", call.weights, state := call.state, call.sample))
    same = [each for each in past if each.weights == start.weights]
    if exact := [each for each in same if each.state == start.state]:
        return start._replace(step=0 if exact[0] is past[0] else exact[-1].step, match="exact")
    if same:
        return start._replace(step=same[0].step, match="weights")
    nearest = min(past, key=lambda each: distance(each.sample, start.sample))
    if distance(nearest.sample, start.sample) <= _NEAR * math.hypot(*start.sample):
        return start._replace(step=nearest.step, match="near")
    return start._replace(match="none")


def distance(one: Sequence[float], other: Sequence[float]) -> float:
    gap = math.dist(one, other) if len(one) == len(other) else math.inf
    return math.inf if math.isnan(gap) else gap
