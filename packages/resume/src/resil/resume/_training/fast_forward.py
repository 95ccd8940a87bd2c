"""Lead a script that has started again down its loops, to the place where its state was saved."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from resil.checkpoint.internal import Generators, set_global_states
from resil.resume._report import MisfitError
from resil.resume._source.loops import Loop
from resil.resume._training.adapter import LoopAdapter
from resil.resume._training.loop_frames import Json, LoopFrame
from resil.resume._training.loop_stack import LoopStack, unpacked
from resil.resume._training.weights import Weights
from resil.resume._values.decoding import Decoder
from resil.resume._values.scopes import Scope


class FastForward:
    """Its methods raise MisfitError."""

    def __init__(self, saved: Json, stack: LoopStack, adapter: LoopAdapter) -> None:
        self.saved, self._stack, self._adapter = saved, stack, adapter
        self._is_same_world: bool = saved["ranks"] == adapter.ranks
        self._found: list[LoopFrame] = []  # These loops are on the way,
        self._placed = 0  # and so many of them are in the right pass.

    def leads_into(self, loop: Loop) -> bool:
        depth, levels = len(self._found), self.saved["levels"]
        if depth == len(levels) or self._placed < depth:
            return False
        is_inside = loop.parent is (self._found[-1].loop if depth else None)
        is_named = (loop.site.name, loop.occurrence) == (
            levels[depth]["name"],
            levels[depth]["occurrence"],
        )
        return is_inside and (is_named or not depth)

    def entered(self, level: LoopFrame) -> None:
        self._found.append(level)
        saved = self.saved["levels"][len(self._found) - 1]
        level.loop.site.has_inner_training |= saved["has_inner_training"]
        if saved["at_entry"] is not None:
            level.at_entry = saved["at_entry"]
            set_global_states(unpacked(saved["at_entry"]))
        if len(self._found) == 1 and not self._is_at_the_last:
            self._load_weights_early()
        if self._is_at_the_last:
            place = self.saved["place"]
        else:
            place = saved["at_top"] is not None and unpacked(saved["at_top"])["place"]
        if place:
            level.prepare_for(place, self._is_same_world)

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
        if saved["at_top"] is not None:
            top, level.at_top = unpacked(saved["at_top"]), saved["at_top"]
            self._go_to(level, top["place"], top["changes"], self._stack.scopes())
            self._apply(top["changes"], self._stack.scopes(), moves_iterators=False)
            set_global_states(top["generators"])
            level.weights_at_top = saved["weights_at_top"]
            if self._adapter.weights and level.weights_at_top is not None:
                self._adapter.weights.load_copy(level.weights_at_top)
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

    def _load_weights_early(self) -> None:
        """The code between the loops runs again, and may validate the model or save it."""
        levels = self.saved["levels"][:-1]
        if all(level["at_top"] is not None and not level["builds_a_model"] for level in levels):
            with suppress(MisfitError), Generators({}).preserved():
                weights = Weights.named(
                    self.saved["weights"], self._stack.scopes(), self._stack.baseline
                )
                if self.saved["were_built_before"]:
                    self._hold(weights)
                    self._adapter.load(is_final=False)

    def _arrive(self, level: LoopFrame) -> None:
        saved, stack = self.saved, self._stack
        scopes = stack.scopes("top" if saved["place"] else "after")
        self._go_to(level, saved["place"], saved["changes"], scopes)
        weights = Weights.named(saved["weights"], scopes, stack.baseline)
        self._hold(weights)
        self._adapter.load(is_final=True)
        weights.set_gradients(saved["gradients"])
        weights.set_trained(saved["trained"])
        self._apply(saved["changes"], scopes, moves_iterators=False)

    def _go_to(
        self, level: LoopFrame, place: Json | None, changes: Any, scopes: list[Scope]
    ) -> None:
        """A replay needs the state of the pass's start. A wrapper of a loader may print meters."""
        is_replayed = bool(place and not place["routes"])
        if place and is_replayed:
            level.go_to(place)
        self._apply(changes, scopes, moves_iterators=True)
        if place and not is_replayed:
            level.go_to(place)

    def _hold(self, weights: Weights) -> None:
        self._adapter.hold(weights, self.saved["per_rank"])
        self._stack.changes.leave_out(weights.contents())

    def _apply(self, changes: Any, scopes: list[Scope], *, moves_iterators: bool) -> None:
        decoder = Decoder(self._stack.baseline, moves_iterators, self._is_same_world)
        # At an outer top, a model that this pass will replace may be missing.
        self._stack.changes.apply(changes, scopes, decoder, is_lenient=not self._is_at_the_last)
