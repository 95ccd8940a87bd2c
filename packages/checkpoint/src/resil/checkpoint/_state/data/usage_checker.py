"""Follow how a Checkpointer's script uses a loader, where a resume depends on that."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from resil.checkpoint._state import generators
from resil.checkpoint._state.data.cut_passes import CutPasses
from resil.checkpoint._state.data.epochs import Epochs
from resil.checkpoint._state.data.outside_loaders import OutsideLoaders
from resil.checkpoint._state.data.position import Position
from resil.checkpoint._state.data.prefetching import Prefetching
from resil.core.hooks.steps import before_each_update

_EXAMPLE = (
    "has given the script an example batch after restore(), which has used up the restored pass. "
    "Take it before restore(), or count the epochs with Epochs"
)


class LoaderUsageChecker:
    """It compares one loader's progress with the optimizers' updates."""

    def __init__(self, position: Position, epochs: Epochs | None, *, follows_epochs: bool) -> None:
        self._position, self._follows_epochs = position, follows_epochs
        # With a cycle through the loader, its processes would be stopped late, at 5 s for each.
        self._epochs = weakref.ref(epochs) if epochs else None
        self._prefetching, self._cuts = Prefetching(position.flaws), CutPasses(position.flaws)
        self._outside = OutsideLoaders()
        self._has_updated = False
        self._pass = self._done = 0  # The latest update found the loader here.
        self._done_at_step = 0  # The latest end of a step found it here, in the same pass.
        self._is_trained_on = False  # A run's first update has come in a pass of this loader.
        self._is_held_at_updates = False  # Some update has.
        self._has_looked_between_passes: bool | None = None  # It is None in the first pass.
        self._has_just_looked = False
        # These hold from a restore until the first update.
        self._restored: dict[str, Any] | None = None
        self._generators_at_restore: dict[str, Any] | None = None
        self._is_same_world = True
        self._taken_before = 0  # Add this to the present pass's count to get all since then.

    def watch(self) -> Callable[[], None]:
        """Return a function that ends the watch."""
        self._position.before_pass = self._before_pass
        return before_each_update(self._note_update)

    @property
    def has_abandoned_its_pass(self) -> bool:
        """A training loop that has been left goes on after a resume. A validation does not."""
        return self._has_updated and not self._is_held_at_updates and self._position.is_left

    def state(self) -> dict[str, Any]:
        return {
            "is_trained_on": self._is_trained_on,
            "is_held_at_updates": self._is_held_at_updates,
            "has_looked_between_passes": self._has_looked_between_passes,
            "prefetching": self._prefetching.state(),
            "cuts": self._cuts.state(),
            "outside": self._outside.state(),
        }

    def note_restore(self, state: dict[str, Any], *, same_world: bool) -> None:
        """`state` is that of the whole entry. Earlier releases stored no usage in it."""
        usage, place = state.get("usage", {}), state.get("position", state)
        is_in_a_pass = bool(place["loader"]) and not place.get("is_over") and same_world
        done = place.get("done", 0) if is_in_a_pass else 0
        self._has_updated, self._pass, self._done_at_step = False, 0, 0
        self._is_trained_on = usage.get("is_trained_on", False)
        self._is_held_at_updates = usage.get("is_held_at_updates", True)
        self._has_looked_between_passes = usage.get("has_looked_between_passes")
        self._restored, self._generators_at_restore = place, None
        self._is_same_world, self._taken_before = same_world, -done
        self._prefetching.restore(usage.get("prefetching"), is_in_a_pass=is_in_a_pass)
        self._cuts.restore(usage.get("cuts") if same_world else None, done)
        self._outside.restore(usage.get("outside"))

    def check_end_of_step(self) -> None:
        position = self._position
        position.flaws.repeat_refusal()
        if not (self._has_updated or self._is_trained_on):  # A scaler skips the first updates.
            self._is_trained_on = position.batches_done > 0 and not position.is_left
        self._restored = None
        self._done_at_step = position.batches_done if position.passes == self._pass else 0
        if self._epochs and (epochs := self._epochs()):
            epochs._look_for_flaws()  # noqa: SLF001 - hidden from users

    def _note_update(self, optimizer: object) -> None:
        position = self._position
        now, done = position.passes, position.batches_done
        if not self._has_updated:
            self._note_first_update()
        elif now != self._pass:
            if self._is_trained_on and not position.is_at_the_end:
                self._prefetching.note_first_update(done)
            if self._is_trained_on and not self._has_looked_between_passes:
                self._has_looked_between_passes = self._has_just_looked
        elif done <= self._done:
            return
        elif self._is_trained_on:
            # The last update of a pass may get fewer batches. Asking for the length is slow.
            if done - self._done == self._prefetching.take or not position.is_at_the_end:
                self._prefetching.note_later_update(done - self._done)
            if done == self._done_at_step and not position.is_at_the_end:
                self._prefetching.note_batch_from_before_the_step()
        if 0 < self._cuts.limit < done:
            self._cuts.refuse(self._cuts.limit)
        if not self._is_held_at_updates:
            self._is_held_at_updates = bool(done) and not position.is_left
        self._pass, self._done, self._has_just_looked = now, done, False

    def _note_first_update(self) -> None:
        position, restored = self._position, self._restored
        self._has_updated, self._restored = True, None
        self._outside.search()
        if position.is_restored or position.is_left or not position.batches_done:
            return
        self._is_trained_on = True
        if restored and not restored.get("is_over") and position.open_passes > 1:
            position.flaws.refuse(_EXAMPLE)  # The script still holds the example's iterator.
        if not position.is_at_the_end:
            self._prefetching.note_first_update(position.batches_done + self._taken_before)

    def _before_pass(self) -> None:
        position = self._position
        if self._restored and not self._generators_at_restore:
            self._generators_at_restore = generators.global_states()
        if not (position.is_restored or position.has_nested_pass):
            self._note_end_of_pass()
        self._prefetching.before_pass()
        self._done_at_step = 0

    def _note_end_of_pass(self) -> None:
        position = self._position
        is_unfinished = position.has_unfinished_pass
        if self._has_updated and self._pass == position.passes:
            # `zip` drops its other loaders when the first runs out, and `Epochs` shows when.
            if self._is_trained_on and not self._follows_epochs:
                self._cuts.note_end(position.batches_done, is_cut=is_unfinished)
        elif self._restored and self._is_trained_on and self._was_an_example():
            self._give_the_pass_back(self._restored)
        else:
            self._has_just_looked = is_unfinished
            self._cuts.forget_the_resume()
            is_used_up = self._restored and not is_unfinished
            self._taken_before = self._taken_before + position.batches_done if is_used_up else 0

    def _was_an_example(self) -> bool:
        """`Epochs` keeps the restored pass for its loop, and a loader beside it follows that."""
        position = self._position
        is_dropped = position.batches_done > 0 and not position.pass_is_over
        return is_dropped and not (self._epochs or self._follows_epochs)

    def _give_the_pass_back(self, restored: dict[str, Any]) -> None:
        """The saved run took its example long ago, so this one must leave no trace."""
        has_moved_on = restored.get("is_over") or self._position.passes != restored["passes"]
        if has_moved_on and self._has_looked_between_passes:
            return  # The script looks before every pass, and would have done so here.
        if has_moved_on and self._has_looked_between_passes is None:
            self._position.flaws.refuse(_EXAMPLE)  # Nothing shows yet which of the two it is.
        self._position.load_state_dict(restored, same_world=self._is_same_world)
        if self._generators_at_restore:
            generators.set_global_states(self._generators_at_restore)
