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


class Call(NamedTuple):
    """One call of `optimizer.step`. The first optimizer's calls count the steps."""

    pid: int
    step: int
    turn: int  # within the step
    at: float
    weights: int
    state: int
    rates: list[float]
    gradients: int
    data: int
    from_loader: bool
    generators: dict[str, int]
    sample: list[float]  # of the weights
    epsilon: float  # of their type


class Start(NamedTuple):
    """Where a worker stood before its first step."""

    pid: int
    step: int
    match: Literal["exact", "weights", "near", "none"]  # with the trial's own past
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


def trace_file(folder: Path, rank: int) -> Path:
    return folder / f"trace-{rank}.jsonl"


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


def read_trial(folder: Path) -> dict[int, list[Life]]:
    files = {int(file.stem.removeprefix("trace-")): file for file in folder.glob("trace-*.jsonl")}
    return {rank: lives for rank in sorted(files) if (lives := read_lives(files[rank]))}


def locate(start: Start, earlier: Sequence[Life]) -> Start:
    """A script does not say which step it resumes from, but its weights do."""
    if not earlier:
        return start
    past: list[Start | Call] = [earlier[0].start]
    past += [call for life in earlier for call in life.calls if call.turn == 0]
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
