"""Lead a script that has started again down its loops, to the place where its state was saved."""

from __future__ import annotations

from contextlib import suppress

from resil.checkpoint.internal import Generators, UnfitError, as_bytes, set_global_states, unpack
from resil.resume._report import MisfitError
from resil.resume._script_state import Restoration
from resil.resume._source.loops import Loop
from resil.resume._training.adapter import LoopAdapter
from resil.resume._training.loop_frames import Json, LoopFrame
from resil.resume._training.loop_stack import LoopStack
from resil.resume._training.stored import StoredLoop
from resil.resume._training.weights import Weights
from resil.resume._values.decoding import Terms
from resil.resume._values.scopes import Scope


class FastForward:
    """Its methods raise MisfitError."""

    def __init__(
        self, saved: Json, stack: LoopStack, adapter: LoopAdapter, terms: Terms, *, anyway: bool
    ) -> None:
        self.saved, self._stored = saved, StoredLoop(saved)
        self._stack, self._adapter, self._terms, self._anyway = stack, adapter, terms, anyway
        self._found: list[LoopFrame] = []  # These loops are on the way,
        self._placed = 0  # and so many of them are in the right pass.
        self._top: Restoration | None = None
        self.checks_passed: list[str] = []
        stack.baseline.pin()

    def saved_level_for(self, loop: Loop) -> Json | None:
        """Return None if the loop is not on the way."""
        depth, levels = len(self._found), self.saved["levels"]
        if depth == len(levels) or self._placed < depth:
            return None
        level: Json = levels[depth]
        is_inside = loop.parent is (self._found[-1].loop if depth else None)
        is_named = (loop.site.name, loop.occurrence) == (level["name"], level["occurrence"])
        return level if is_inside and (is_named or not depth) else None

    def entered(self, level: LoopFrame) -> None:
        self._found.append(level)
        saved = self.saved["levels"][len(self._found) - 1]
        level.loop.site.has_inner_training |= saved["has_inner_training"]
        if saved["at_entry"] is not None:
            level.at_entry = saved["at_entry"]
            set_global_states(unpack(as_bytes(saved["at_entry"])))
        place, self._top = self.saved["place"], None
        if not self._is_at_the_last:
            place = None
            if top := self._stored.record(saved["at_top"]):
                # A large record is not worth a copy if the next pass is near.
                level.lacks_its_top = bool(saved.get("has_short_passes") and top.blobs)
                level.at_top = None if level.lacks_its_top else top.copied({})
                self._top = Restoration(self._stack.state, top.read, self._terms)
                place = self._top.saved["place"]
        if place:
            level.prepare_for(place, self._terms.is_same_world)

    def at_top(self, level: LoopFrame) -> bool:
        """Return whether the script has arrived."""
        if level not in self._found:
            return False
        self.require_it_to_go_on(level)
        saved = self.saved["levels"][len(self._found) - 1]
        if self._is_at_the_last:
            self._arrive(level)
            level.first_trained_pass = -1  # It was an earlier one.
            return True
        if self._top:
            self._go_to_the_top(level, self._top, saved)
        elif saved["numbers"] and saved["numbers"] != level.numbers():
            start, step = saved["numbers"]
            passes = saved["passes"] - 1
            level.go_to({"index": passes, "value": start + passes * step})
        elif level.loop.index + 1 < saved["passes"]:
            return False  # These passes came before the first step, and are made again.
        self._placed += 1
        level.builds_a_model = level.may_add_to_baseline = saved["builds_a_model"]
        return False

    def require_it_to_go_on(self, level: LoopFrame, *, is_leaving: bool = False) -> None:
        if level in (self._found if is_leaving else self._found[: self._placed]):
            line = self.saved["levels"][self._placed]["line"]
            raise MisfitError(f"the script does not come to the loop that was at line {line}")

    @property
    def _is_at_the_last(self) -> bool:
        return len(self._found) == len(self.saved["levels"])

    def _go_to_the_top(self, level: LoopFrame, top: Restoration, saved: Json) -> None:
        self._go_to(level, top.saved["place"], top, self._stack.scopes())
        if len(self._found) == 1:
            self._load_weights_early()
        top.apply(self._stack.scopes(), moves_iterators=False, is_lenient=True)
        set_global_states(top.saved["generators"])
        if copy := self._stored.record(saved["weights_at_top"]):
            level.weights_at_top = None if level.lacks_its_top else copy.copied({})
            if self._adapter.weights:
                self._adapter.weights.load_copy(copy)

    def _load_weights_early(self) -> None:
        """The code between the loops runs again, and may validate the model or save it.

        They do not fit yet if that code changes the model's structure.
        """
        levels = self.saved["levels"][:-1]
        if all(level["at_top"] is not None and not level["builds_a_model"] for level in levels):
            with suppress(MisfitError, UnfitError), Generators({}).preserved():
                self._hold(self._stack.scopes())
                self._adapter.load(is_final=False)

    def _arrive(self, level: LoopFrame) -> None:
        saved, stack = self.saved, self._stack
        restoration = Restoration(stack.state, self._stored.reader(), self._terms)
        scopes = stack.scopes("top" if saved["place"] else "after")
        self._go_to(level, saved["place"], restoration, scopes)
        weights = self._hold(scopes)
        self._adapter.load(is_final=True)
        restoration.apply(scopes, moves_iterators=False, is_lenient=False)
        weights.set_trained(saved["trained"])
        weights.gradients.restore(saved["gradients"], saved.get("all_gradients"))
        self.checks_passed = restoration.check(scopes, anyway=self._anyway)

    def _go_to(
        self, level: LoopFrame, place: Json | None, restoration: Restoration, scopes: list[Scope]
    ) -> None:
        """A replay needs the state of the pass's start. A wrapper of a loader may print meters."""
        is_replayed = bool(place and not place["routes"])
        if place and is_replayed:
            level.go_to(place)
        # At an outer top, a model that this pass will replace may be missing.
        restoration.apply(scopes, moves_iterators=True, is_lenient=not self._is_at_the_last)
        if place and not is_replayed:
            level.go_to(place)

    def _hold(self, scopes: list[Scope]) -> Weights:
        names = self.saved["weights"], self.saved.get("optimizers", ())
        self._adapter.hold(
            Weights.named(*names, scopes, self._stack.baseline), self.saved["per_rank"]
        )
        weights = self._adapter.weights
        assert weights
        self._stack.held = weights.held
        return weights
