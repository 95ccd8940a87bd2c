"""One outermost loop with the loops inside it, and the state of the script at their tops."""

from __future__ import annotations

import argparse
import time
import types
import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from resil.checkpoint.internal import as_tensor, global_states, pack
from resil.resume._activity import first_settings
from resil.resume._script_state import ScriptState, Taken
from resil.resume._source.liveness import Moment
from resil.resume._source.loops import Loop, Site
from resil.resume._training import stored
from resil.resume._training.loop_frames import Json, LoopFrame
from resil.resume._training.top_budget import TopBudget
from resil.resume._values.baseline import other_roots, variables_in
from resil.resume._values.plain import LONG
from resil.resume._values.process import autocast_modes
from resil.resume._values.reach import Existing
from resil.resume._values.scopes import Scope, scopes_around
from resil.resume._values.walk import Elsewhere

_SECONDS_FOR_ONE_LOOP = 0.1
_SECONDS_FOR_THE_SET_UP = 1.0

training_sites: set[Site] = set()  # Each of these has had a safe point, or a loop that had.
_entered: set[Site] = set()
_seconds_on_baselines: weakref.WeakKeyDictionary[Site, list[float]] = weakref.WeakKeyDictionary()


class LoopStack:
    def __init__(self) -> None:
        self.levels: list[LoopFrame] = []
        self.state = ScriptState()
        self.state.elsewhere = self._elsewhere
        self.baseline = self.state.baseline
        self.held: Callable[[], Elsewhere] = Elsewhere  # It says what the Checkpointer has.
        self.budgets: defaultdict[Site, TopBudget] = defaultdict(TopBudget)
        self._spent_in_vain = TopBudget()  # This is for the loops that have not trained yet.
        self.limits = 0  # This is a digest of the whole numbers that the loops began with.
        self._has_ended = False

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
        self._has_ended = moment == "after"
        return scopes_around(self.levels[-1].loop.frame, moment)

    def enter(self, loop: Loop, *, had_a_baseline: bool | None = None) -> LoopFrame:
        """A resume knows whether the loop `had_a_baseline`, and does as the first start did."""
        if had_a_baseline is not None:
            training_sites.add(loop.site)
        parent = self.levels[-1] if self.levels else None
        level = LoopFrame(loop)
        self.levels.append(level)
        if parent is None or parent.may_add_to_baseline:
            level.has_a_baseline = _is_worth_a_baseline(loop.site) and had_a_baseline is not False
            if level.has_a_baseline:
                self._add_to_baseline(loop.site, parent)
        if parent and loop.site in training_sites and not parent.lacks_its_top:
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
        if not level.loop.index:
            level.autocast = autocast_modes()
            if budget := self._budget_for_an_entry():
                with budget.charged():
                    scopes = self.scopes("during")
                    roots = variables_in(scopes) | other_roots(scopes)
                    level.made_before = Existing([*roots.values(), level.loop.iterator])

    def _budget_for_an_entry(self) -> TopBudget | None:
        """Return None unless this is an inner loop that may have a snapshot taken in it."""
        *outer, level = self.levels
        if not (outer and outer[0].has_a_baseline):
            return None
        site, parent = level.loop.site, outer[-1]
        if site in training_sites:
            return None if parent.lacks_its_top else self.budgets[parent.loop.site]
        is_new, has_time = site not in _entered, not self._spent_in_vain.is_spent
        _entered.add(site)
        if site.may_be_let_go:
            return self._spent_in_vain if is_new and has_time else None
        is_warming_up = parent.loop.site not in training_sites
        return self._spent_in_vain if is_new or (is_warming_up and has_time) else None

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
        return all(
            o.at_top or o.lacks_its_top or o.first_trained_pass == o.loop.index for o in outer
        )

    @property
    def has_all_tops(self) -> bool:
        return not any(level.lacks_its_top for level in self.levels[:-1])

    def record_top(self, *, is_needed: bool) -> bool:
        """Keep what a resume needs to run this pass again, up to the loop inside it.

        Return whether it was kept.
        """
        level = self.levels[-1]
        budget, earlier = self.budgets[level.loop.site], level.at_top
        level.at_top, level.lacks_its_top = None, not (budget.allows_a_record() or is_needed)
        if not level.lacks_its_top:
            with budget.charged():
                beside = {"place": level.place(), "generators": global_states()}
                taken = self._take("top", with_checks=False, beside=beside)
                level.uncapturable = taken.uncapturable
                level.at_top = taken.record.copied(earlier.blobs if earlier else {})
        return not level.lacks_its_top

    def capture(self, moment: Moment) -> tuple[Json, list[str], list[str]]:
        """Return the state, the names of what it has, and the names of what it lacks."""
        taken = self._take(moment, with_checks=True)
        stale = set().union(*(level.made_inside for level in self.levels))
        lost = [name for identity, name in taken.not_reconstructible.items() if identity in stale]
        outer = self.levels[:-1]
        records = [taken.record, *(r for o in outer for r in (o.at_top, o.weights_at_top))]
        state: Json = {
            "version": stored.VERSION,
            "changes": stored.text_of(taken.record),
            "levels": [
                _saved(level, is_outer=level in outer)
                | {"has_short_passes": self.budgets[level.loop.site].is_spent}
                for level in self.levels
            ],
            "place": self.levels[-1].place() if moment == "top" else None,
            **stored.blobs_of(records),
        }
        at_tops = (name for level in outer for name in level.uncapturable)
        return state, taken.names, list(dict.fromkeys([*at_tops, *taken.uncapturable, *lost]))

    def _take(self, moment: Moment, *, with_checks: bool, beside: Json | None = None) -> Taken:
        level = self.levels[-1]
        taken = self.state.take(self.scopes(moment), with_checks=with_checks, beside=beside)
        if self.has_all_tops:  # Otherwise nothing of this pass is saved.
            level.made_inside = {i for i in taken.not_reconstructible if i not in level.made_before}
        if level.autocast != autocast_modes():
            taken.uncapturable.append("autocast (a block that one pass enters for later ones)")
        return taken

    def _elsewhere(self) -> Elsewhere:
        running = [] if self._has_ended else self.levels
        return replace(self.held(), driven=set[int]().union(*(level.driven() for level in running)))

    def _add_to_baseline(self, site: Site, parent: LoopFrame | None) -> None:
        began, scopes = time.monotonic(), self.scopes("during")
        if parent is None:
            self.baseline.add(0, variables_in(scopes), other_roots(scopes))
        else:
            self.baseline.add(len(self.levels) - 1, _assigned_in_this_pass(parent, scopes), {})
        _seconds_on_baselines.setdefault(site, []).append(time.monotonic() - began)


def _is_worth_a_baseline(site: Site) -> bool:
    """Most loops never train. One that does so without a baseline has all its objects saved."""
    if site in training_sites:
        return True
    spent = _seconds_on_baselines.get(site, [])
    if len(spent) > 3 and sum(spent) > _SECONDS_FOR_ONE_LOOP:
        return False
    in_vain = (sum(s) for other, s in _seconds_on_baselines.items() if other not in training_sites)
    is_of_the_set_up = site.may_be_let_go and not first_settings
    return not (is_of_the_set_up and sum(in_vain) > _SECONDS_FOR_THE_SET_UP)


def _assigned_in_this_pass(parent: LoopFrame, scopes: list[Scope]) -> dict[str, Any]:
    start = next(i for i, scope in enumerate(scopes) if scope.frame is parent.loop.frame)
    own, *inner = scopes[start:]
    found = own.live_variables().items()
    assigned = {own.path_of(n): value for n, value in found if parent.carried.get(n) != id(value)}
    return assigned | variables_in(inner)


def _saved(level: LoopFrame, *, is_outer: bool) -> Json:
    loop = level.loop
    return {
        "name": loop.site.name,
        "line": loop.site.line,
        "occurrence": loop.occurrence,
        "at_entry": level.at_entry,
        "at_top": stored.text_of(level.at_top if is_outer else None),
        "weights_at_top": stored.text_of(level.weights_at_top if is_outer else None),
        "numbers": level.numbers(),
        "has_inner_training": loop.site.has_inner_training,
        "has_a_baseline": level.has_a_baseline,
        "passes": loop.index,
        "builds_a_model": level.builds_a_model,
    }
