"""Each running loop's place: how far it is, and what a resume needs to get it there again."""

from __future__ import annotations

import io
from collections import deque
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import torch
from tqdm import tqdm

from resil.resume._report import MisfitError
from resil.resume._source.loops import Loop
from resil.resume._values.feeds import SkipPlan, TrackedLoader, are_blind, inside, keeps_batches
from resil.resume._values.reach import Existing, Identity
from resil.resume._values.records import Record
from resil.timers import heartbeat

Json = dict[str, Any]

_BAR_DELAY_S = 1.0


@dataclass(eq=False)
class LoopFrame:
    loop: Loop
    counts: tuple[int, int] = (0, 0)  # So many backward passes and steps came before this pass.
    at_entry: torch.Tensor | None = None  # These are the generators.
    at_top: Record | None = None  # This is all that had changed before this pass,
    uncapturable: list[str] = field(default_factory=list)  # but for these.
    lacks_its_top: bool = False  # That record would have cost too much.
    weights_at_top: Record | None = None  # They are kept if this pass has used them itself.
    has_a_baseline: bool = True
    first_trained_pass: int | None = None
    builds_a_model: bool = False  # This pass has made an optimizer for parameters that are new.
    may_add_to_baseline: bool = False
    carried: dict[str, int] = field(default_factory=dict)  # These values came into this pass.
    is_marked: bool = False
    made_before: Existing | tuple[()] = ()  # These objects were there at its first top.
    made_inside: set[Identity] = field(default_factory=set)  # Only its passes could make these.
    autocast: object = None  # It was so at the first top.
    _batches: dict[TrackedLoader, int] = field(default_factory=dict)
    _first_passes: dict[TrackedLoader, int] = field(default_factory=dict)
    _skip_plans: deque[SkipPlan] = field(default_factory=deque)
    is_taking: bool = True  # The loop is evaluating its iterable, or taking an item.

    def note_use(self, tracked: TrackedLoader, has_given: bool) -> None:
        if tracked not in self._first_passes:
            self._first_passes[tracked] = tracked.passes + (tracked.current is None)
            tracked.skip_plan = self._skip_plans.popleft() if self._skip_plans else None
            self._batches[tracked] = 0
        if has_given:
            if not self._batches[tracked] and tracked.current:
                self._first_passes[tracked] = tracked.current.number
            self._batches[tracked] += 1

    def driven(self) -> set[int]:
        """Return the ids of what `go_to` restores."""
        if self.loop.iterator is None:
            return set()
        ours = (self.loop.iterable, *inside(self.loop.iterator))
        loaders = (tracked for tracked, batches in self._batches.items() if batches)
        return set(map(id, (*ours, *loaders)))

    def numbers(self) -> list[int] | None:
        """Return the start and the step of the range that the loop goes through, if it does."""
        numbers = _range_of(self.loop.iterable)
        return None if numbers is None else [numbers.start, numbers.step]

    def pass_length(self) -> tuple[int, int] | None:
        """Return how many items are left and how many there are, if the loop's source tells."""
        numbers = _range_of(self.loop.iterable)
        sources = [loader.loader for loader in self._batches] if numbers is None else [numbers]
        try:
            length = min(map(len, sources))
        except (TypeError, ValueError, OverflowError, NotImplementedError):
            return None  # There is no source, or it is a stream.
        return (length - self.loop.index, length) if length >= self.loop.index else None

    def place(self) -> Json:
        loop, numbers = self.loop, _range_of(self.loop.iterable)
        value = None if numbers is None else numbers.start + loop.index * numbers.step
        return {"index": loop.index, "value": value, "routes": self._saved_skip_plans()}

    def prepare_for(self, place: Json, is_same_world: bool) -> None:
        self._skip_plans.extend(
            SkipPlan(**plan, is_same_world=is_same_world) for plan in place["routes"]
        )

    def go_to(self, place: Json) -> None:
        """Take the items of the passes that are done. Their bodies do not run."""
        loop, count, numbers = self.loop, place["index"], _range_of(self.loop.iterable)
        if numbers is not None and place["value"] is not None:
            # A script with resume code of its own may have begun its range elsewhere.
            count = (place["value"] - numbers.start) // numbers.step
            loop.iterator = chain(range(place["value"], numbers.start, numbers.step), loop.iterator)
        if loop.iterator is not None and count > 0:
            self._skip(count, must_have_all=numbers is None)
        loop.index = place["index"] if numbers is None else count
        for tracked in self._first_passes:
            if tracked.skip_plan:
                tracked.take_over()
        if self._skip_plans:
            raise MisfitError(f"the loop at line {loop.site.line} took its batches from a loader")

    def _skip(self, count: int, *, must_have_all: bool) -> None:
        items, done = islice(self.loop.iterator, count), 0
        is_quiet = torch.distributed.is_initialized() and torch.distributed.get_rank() > 0
        bar: Any = {"delay": _BAR_DELAY_S, "unit": "item", "disable": is_quiet}
        self.is_taking = True
        with redirect_stdout(io.StringIO()):  # A generator may print its progress.
            for _ in tqdm(items, "replaying the data", count, **bar):
                done += 1
                if done % 16 == 0:
                    heartbeat()
        self.is_taking = False
        if done < count and must_have_all:
            line = self.loop.site.line
            raise MisfitError(f"the loop at line {line} had done {count} items, and has {done} now")

    def _saved_skip_plans(self) -> list[Json]:
        """There are none unless each item is one batch of each loader. Then all are replayed."""
        loop, skip_plans = self.loop, []
        if not (self._first_passes and loop.index and loop.iterator is not None):
            return []
        parts = inside(loop.iterator)
        for tracked, first in self._first_passes.items():
            if self._batches[tracked] != loop.index or not tracked.current or keeps_batches(parts):
                return []
            is_blind = are_blind(parts)
            skip_plans.append(
                tracked.state(tracked.current, tracked.current.number - first, is_blind)
            )
        return skip_plans


def _range_of(iterable: Any) -> range | None:
    inner = iterable.iterable if isinstance(iterable, tqdm) else iterable
    return inner if type(inner) is range else None
