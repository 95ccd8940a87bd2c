"""One outermost loop with the loops inside it, and the state of the script at their tops."""

from __future__ import annotations

import argparse
import time
import types
import weakref
import zlib
from typing import Any

import torch

from resil.checkpoint.internal import as_bytes, as_tensor, global_states, pack, unpack
from resil.resume._source.liveness import Moment
from resil.resume._source.loops import Loop, Site
from resil.resume._training.loop_frames import Json, LoopFrame
from resil.resume._values.baseline import LONG, Baseline, other_roots, variables_in
from resil.resume._values.changes import Captured, Changes
from resil.resume._values.scopes import Scope, scopes_around

# The state at the top of an outer loop serves only to run the code between the loops again.
_MOST_BYTES_AT_A_TOP = 4_000_000
_SECONDS_FOR_BASELINES = 0.1

training_sites: set[Site] = set()  # Each of these has had a safe point, or a loop that had.
_seconds_on_baselines: weakref.WeakKeyDictionary[Site, list[float]] = weakref.WeakKeyDictionary()


class LoopStack:
    def __init__(self) -> None:
        self.levels: list[LoopFrame] = []
        self.baseline = Baseline()
        self.changes = Changes(self.baseline)
        self.uncapturable: list[str] = []  # These were found at the top of an outer loop.
        self.limits = 0  # This is a digest of the whole numbers that the loops began with.

    def note_limits(self, scopes: list[Scope]) -> None:
        """A loop's limit may come from anywhere, as a text file. A needless change costs a step."""
        numbers = []
        for scope in scopes:
            for value in scope.live_variables().values():
                is_namespace = type(value) in (argparse.Namespace, types.SimpleNamespace)
                inner = vars(value) if is_namespace else value
                is_config = type(inner) is dict and len(inner) <= LONG
                found = inner.values() if is_config else [value]
                numbers += [hash(number) for number in found if type(number) is int]
        self.limits = zlib.crc32(repr(numbers).encode())

    def scopes(self, moment: Moment = "top") -> list[Scope]:
        return scopes_around(self.levels[-1].loop.frame, moment)

    def enter(self, loop: Loop, *, is_known: bool = False) -> LoopFrame:
        if is_known:
            training_sites.add(loop.site)
        parent = self.levels[-1] if self.levels else None
        level = LoopFrame(loop)
        self.levels.append(level)
        if parent is None or parent.may_add_to_baseline:
            self._add_to_baseline(loop.site, parent)
        if parent is None:
            level.made_before = set()
        elif loop.site in training_sites:
            level.at_entry = as_tensor(pack(global_states()))
        return level

    def leave(self) -> None:
        self.baseline.drop_from(len(self.levels) or 1)
        self.levels.pop()

    def begin_pass(self) -> None:
        level = self.levels[-1]
        level.is_taking = False
        level.builds_a_model = level.may_add_to_baseline = False
        level.weights_at_top = None
        self.baseline.drop_from(len(self.levels))

    def note_carried(self) -> None:
        """Call this at a top, before any pass that may build a model."""
        level = self.levels[-1]
        live = Scope("", level.loop.frame, "top").live_variables()
        level.carried = {name: id(value) for name, value in live.items()}

    def note_training(self) -> bool:
        """Return whether a resume could get here without training the earlier passes again."""
        for level in self.levels:
            level.first_trained_pass = level.first_trained_pass or level.loop.index
            training_sites.add(level.loop.site)
        for level in (outer := self.levels[:-1]):
            level.loop.site.has_inner_training = True
        return all(o.at_top is not None or o.first_trained_pass == o.loop.index for o in outer)

    def record_top(self) -> None:
        """Keep what a resume needs to run this pass again, up to the loop inside it."""
        level = self.levels[-1]
        captured = self._capture("top", most_bytes=_MOST_BYTES_AT_A_TOP)
        self.uncapturable = captured.uncapturable
        top = {"changes": captured.changes, "place": level.place(), "generators": global_states()}
        level.at_top = as_tensor(pack(top))

    def capture(self, moment: Moment) -> tuple[Json, list[str]]:
        """Return the state, and the names of what it lacks."""
        captured = self._capture(moment, most_bytes=float("inf"))
        stale = set().union(*(level.made_inside for level in self.levels))
        lost = [
            name for identity, name in captured.not_reconstructible.items() if identity in stale
        ]
        state: Json = {"changes": captured.changes, "levels": list(map(_saved, self.levels))}
        state["place"] = self.levels[-1].place() if moment == "top" else None
        return state, list(dict.fromkeys([*self.uncapturable, *captured.uncapturable, *lost]))

    def _capture(self, moment: Moment, *, most_bytes: float) -> Captured:
        level = self.levels[-1]
        running = self.levels if moment == "top" else []
        driven = set[int]().union(*(loop_frame.driven() for loop_frame in running))
        scopes = self.scopes(moment)
        captured = self.changes.capture(scopes, driven, most_bytes=most_bytes)
        if level.made_before is None:
            level.made_before = set(captured.not_reconstructible)
        level.made_inside = captured.not_reconstructible.keys() - level.made_before
        return captured

    def _add_to_baseline(self, site: Site, parent: LoopFrame | None) -> None:
        """A loop that is entered often and has never trained is not worth this."""
        spent = _seconds_on_baselines.setdefault(site, [])
        if site not in training_sites and len(spent) > 3 and sum(spent) > _SECONDS_FOR_BASELINES:
            return
        began, scopes = time.monotonic(), self.scopes("during")
        if parent is None:
            self.baseline.add(0, variables_in(scopes), other_roots(scopes))
        else:
            self.baseline.add(len(self.levels) - 1, _assigned_in_this_pass(parent, scopes), {})
        spent.append(time.monotonic() - began)


def _assigned_in_this_pass(parent: LoopFrame, scopes: list[Scope]) -> dict[str, Any]:
    start = next(i for i, scope in enumerate(scopes) if scope.frame is parent.loop.frame)
    own, *inner = scopes[start:]
    found = own.live_variables().items()
    assigned = {own.path_of(n): value for n, value in found if parent.carried.get(n) != id(value)}
    return assigned | variables_in(inner)


def _saved(level: LoopFrame) -> Json:
    loop = level.loop
    names = {"name": loop.site.name, "line": loop.site.line, "occurrence": loop.occurrence}
    records = {"at_entry": level.at_entry, "at_top": level.at_top}
    return {
        **names,
        **records,
        "weights_at_top": level.weights_at_top,
        "numbers": level.numbers(),
        "has_inner_training": loop.site.has_inner_training,
        "passes": loop.index,
        "builds_a_model": level.builds_a_model,
    }


def unpacked(record: torch.Tensor) -> Any:
    return unpack(as_bytes(record))
