"""Decide whether the job has hung, and on which rank, from what each of its nodes sees."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from resil.core.text import Place
from resil.launch._policy.collectives import Collective, find_lag
from resil.launch._policy.stacks import Stack, describe, odd_one_out
from resil.launch._spec.status import Hang

ConcernKind = Literal["startup", "step", "teardown", "section", "timer", "peer_timeout"]


@dataclass(frozen=True, kw_only=True)
class Concern:
    kind: ConcernKind
    reason: str
    fatal: bool = True  # A concern that is not fatal earns only a warning.
    container: str | None = None  # The section or timer belongs to this container.
    silent_s: float = 0.0

    @property
    def is_mere_silence(self) -> bool:
        """Silence is no hang while any rank moves, as the others may be waiting for that one."""
        return self.kind in ("startup", "step", "teardown")


@dataclass(frozen=True, kw_only=True)
class Observation:
    """What one node sees of its own workers when it looks for a hang."""

    concern: Concern | None = None
    busy: bool = False
    debugged: bool = False  # A rank has been in the debugger at some time in this attempt.
    # A stack goes between nodes as an array, whose length is fixed, so its collectives go apart.
    stacks: dict[str, tuple[tuple[Place, ...], bool, bool, str]] = field(default_factory=dict)
    collectives: dict[str, tuple[Collective, ...] | None] = field(default_factory=dict)

    def with_stacks(self, stacks: Mapping[str, Stack]) -> "Observation":
        collectives = {name: stack.collectives for name, stack in stacks.items()}
        return replace(self, stacks={n: s[:4] for n, s in stacks.items()}, collectives=collectives)


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    culprit: str
    concern: Concern
    hang: Hang


def diagnose(observations: Sequence[Observation]) -> Diagnosis | None:
    concerns = [observation.concern for observation in observations if observation.concern]
    stacks = {
        name: Stack(*stack[:4], observation.collectives.get(name))
        for observation in observations
        for name, stack in observation.stacks.items()
    }
    if not concerns or not stacks:
        return None
    concern = min(concerns, key=lambda concern: (not concern.fatal, concern.is_mere_silence))
    if concern.is_mere_silence and any(observation.busy for observation in observations):
        return None
    records = {name: s.collectives for name, s in stacks.items() if s.collectives is not None}
    lag = find_lag(records)
    if concern.kind == "peer_timeout":
        if not lag and all(stack.in_collective for stack in stacks.values()):
            return None
    elif any(stack.in_debugger for stack in stacks.values()):
        return None
    if concern.kind == "timer":
        if any(observation.debugged for observation in observations):
            return None
    elif len(stacks) > 1 and all(stack.stopped for stack in stacks.values()):
        return None  # The whole job was suspended.
    culprit = concern.container
    if culprit is None or culprit not in stacks or stacks[culprit].in_collective:
        culprit = odd_one_out(stacks)
        # A rank that is stopped or holds the GIL has no record, and is the likelier cause.
        if lag and (culprit in records or stacks[culprit].in_collective):
            culprit = lag.culprit
    hang = Hang(
        at=0.0,  # The culprit's node fills in the time.
        reason=concern.reason,
        place=stacks[culprit].place,
        stacks=(f"{lag.text}\n" if lag else "") + describe(stacks, culprit),
        at_teardown=concern.kind == "teardown",
        all_waiting=stacks[culprit].in_collective and len(stacks) > 1,
    )
    return Diagnosis(culprit=culprit, concern=concern, hang=hang)
