"""Compare the ranks' latest collectives, which torch's flight recorder has numbered.

NCCL returns before a collective is done, so a rank's stack may be far from what it waits for.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from resil.launch._policy.names import name_list

_EQUAL_SHAPES = ("all_reduce", "broadcast")


class Collective(NamedTuple):
    group: str
    number: int
    operation: str
    shapes: str
    is_pending: bool

    @property
    def call(self) -> str:
        """All ranks must make the same call under one number."""
        if self.operation in _EQUAL_SHAPES:
            return f"{self.operation} of {self.shapes}"
        return self.operation


class Lag(NamedTuple):
    culprit: str
    text: str


def find_lag(records: Mapping[str, Sequence[Collective]]) -> Lag | None:
    """A rank that waits in one group is behind in another through no fault of its own."""
    groups = sorted(
        {
            collective.group
            for row in records.values()
            for collective in row
            if collective.is_pending
        }
    )
    lags = (lag for group in groups for lag in _lags_in(group, records))
    return min(lags, key=lambda lag: any(c.is_pending for c in records[lag.culprit]), default=None)


def _lags_in(group: str, records: Mapping[str, Sequence[Collective]]) -> Iterator[Lag]:
    rows = {name: [c for c in row if c.group == group] for name, row in records.items()}
    is_default = group.endswith(" 0")  # A rank belongs to that even if it has never used it.
    members = {name: row for name, row in rows.items() if row or is_default}
    number = min(c.number for row in members.values() for c in row if c.is_pending)
    callers = defaultdict(list)
    for name, row in members.items():
        for call in {c.call for c in row if c.number == number}:
            callers[call].append(name)
    calls = sorted(callers, key=lambda call: -len(callers[call]))
    where = f"collective {number} of {group}"
    if len(calls) > 1:
        made = "; ".join(f"{name_list(callers[call])} called {call}" for call in calls)
        yield Lag(callers[calls[-1]][0], f"The ranks disagree on {where}: {made}.")
    behind = [name for name, row in members.items() if all(c.number < number for c in row)]
    for name in behind:
        verb = "has" if len(behind) == 1 else "have"
        waiting = f"{name_list(callers[calls[0]])} called {calls[0]} as {where}"
        yield Lag(
            name,
            f"{waiting[0].upper()}{waiting[1:]}, which {name_list(behind)} {verb} not reached.",
        )
