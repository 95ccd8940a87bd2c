import itertools
from collections.abc import Iterator
from typing import Any

from resil.checkpoint._state.data.position import Position
from resil.checkpoint._state.data.wrappers import is_loader
from resil.core import UsageError


class Epochs:
    """The epochs of a DataLoader. Put this in a Checkpointer's state, not the loader.

    Iterating yields each epoch's number, after calling the sampler's `set_epoch`. A restored run
    carries on in the epoch that it was saved in.

    Args:
        loader: A `DataLoader`, or one that accelerate or Fabric has prepared.
        count: How many epochs to run. By default they never end.
    """

    def __init__(self, loader: Any, count: int | None = None) -> None:
        if not is_loader(loader):
            raise UsageError(f"Epochs needs a DataLoader, and was given a {type(loader).__name__}")
        self.loader = loader
        self.count = count
        self.epoch = 0
        self._position = Position.of(loader)
        self._position.loop_resumes_its_epoch = True
        self._is_counting = False
        self._passes_before = self._position.passes  # Passes that began before this epoch.

    def __iter__(self) -> Iterator[int]:
        if not (self._is_counting or self._position.awaits_its_loop):
            self._passes_before = self._position.passes  # The script may have looked at a batch.
        self._is_counting, self._position.awaits_its_loop = True, False
        while self.count is None or self.epoch < self.count:
            self._position.set_epoch(self.epoch)
            yield self.epoch
            self._position.end_restored_pass()  # The loop may have left the pass unfinished.
            self.epoch, self._passes_before = self.epoch + 1, self._position.passes

    def batches(self) -> Iterator[Any]:
        """Yield the batches of all epochs as one stream, for a loop that counts steps."""
        empty_passes = 0
        for _ in self:
            batches = iter(self.loader)
            first = list(itertools.islice(batches, 1))
            empty_passes = 0 if first else empty_passes + 1
            if empty_passes > 1:  # A single empty pass can be the rest of a restored one.
                raise UsageError("the loader yields no batch; is its dataset smaller than one?")
            while first:
                yield first.pop()
            yield from batches

    @property
    def _is_between_passes(self) -> bool:
        return self._position.passes == self._passes_before or self._position.pass_is_over

    def _state_dict(self) -> dict[str, Any]:
        self._look_for_flaws()
        position = self._position
        has_begun = position.passes > self._passes_before
        is_done = has_begun and position.pass_is_over
        return {
            "epoch": self.epoch + is_done,
            "passes_before": position.passes if is_done else self._passes_before,
            # Until this epoch's pass begins, the loader holds one that the loop may have cut short.
            "position": position.state_dict(end_the_pass=not has_begun),
        }

    def _load_state_dict(self, state: dict[str, Any], *, same_world: bool) -> None:
        self._position.load_state_dict(state["position"], same_world=same_world)
        self.epoch, self._passes_before = state["epoch"], state["passes_before"]
        if not self._position.is_restored:  # On other ranks, the epoch may have to start again.
            self._passes_before = self._position.passes
        self._position.awaits_its_loop = not self._is_counting

    def _look_for_flaws(self) -> None:
        """Call this where a state may be kept. Other passes through the loader do no harm."""
        if self._position.passes > self._passes_before + 1 and self._is_counting:
            self._position.flaws.note_for_this_pass(
                "is gone through more than once in an epoch, and a resume would give the rest of "
                "this pass to the first. Give the other passes a loader of their own"
            )
