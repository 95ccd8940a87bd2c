"""Keep one training loop's state: in snapshots, on a timer, and at an agreed stop."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from resil.checkpoint._restoring import Restored
from resil.checkpoint._state.entries import Entry
from resil.core.storage.resumable import Plan
from resil.core.storage.stores import Location
from resil.resume._report import MisfitError
from resil.resume._training.trace import Trace
from resil.resume._training.weights import Weights
from resil.signals import DistributedSignalHandler
from resil.training._checkpointer import Checkpointer
from resil.training._save_timer import SaveTimer

LOOP_ENTRY = "resil.loop"
_RETRY_S = 30.0  # A save that has failed is tried again this soon.


class _LoopEntry(Entry):
    """The loop's place and all that it has changed. It can be read only at a safe point."""

    per_rank = True

    def __init__(self) -> None:
        self.capture: Callable[[], Any] | None = None
        self.restored: Any = None
        self._captured: list[Any] = []

    def offer(self, capture: Callable[[], Any] | None) -> None:
        self.capture, self._captured = capture, []

    def read(self) -> Any:
        if not self.capture:
            raise MisfitError("the loop is in the middle of a step")
        self._captured = self._captured or [self.capture()]
        return self._captured[0]

    def write(self, state: Any, same_world: bool) -> None:
        self.restored = state


class LoopCheckpointer(Checkpointer):
    """A Checkpointer of any other class is the script's own."""


class LoopAdapter:
    """All ranks make the same calls."""

    def __init__(self, folder: Location, plan: Plan) -> None:
        self.folder = folder
        self._entry = _LoopEntry()
        self._entry.offer(lambda: None)
        self._checkpointer = LoopCheckpointer(folder, {LOOP_ENTRY: self._entry}, keep=2)
        self._handler: DistributedSignalHandler | None = None
        with ExitStack() as undo:
            undo.enter_context(self._checkpointer)
            self._peers = self._checkpointer._peers
            self.rank, self.ranks = self._peers.rank, self._peers.size
            self.trace = Trace(folder, self.rank)
            undo.callback(self.trace.close)
            self._undo = undo.pop_all()
        self.weights: Weights | None = None
        self.per_rank: list[str] = []
        self._hurry = max(plan.save_every_s / _RETRY_S, 1.0)
        self._timer = SaveTimer(plan.save_every_s, self._agree_on_time, folder)
        self._before_step: int | None = None

    def close(self, error: BaseException | None) -> None:
        if self.weights:
            self.weights.end_probes()
        if isinstance(error, SystemExit):  # A stop has made one more step, to put it on record.
            self.trace.sync(is_last=True)
        self._undo.__exit__(type(error) if error else None, error, None)

    def look(self, before_step: int | None = None) -> tuple[Restored, Any]:
        """Find the state to resume from, and read the loop's part of it.

        Checkpoints from `before_step` on are passed over, now and in `load`.
        """
        self._before_step, self._entry.restored = before_step, None
        recorded = self._peers.agree(self.trace.newest_with_loss, min)
        return self._load(is_final=False, rather=recorded - 1), self._entry.restored

    def load(self, *, is_final: bool) -> None:
        self._load(is_final=is_final, rather=None)

    def hold(self, weights: Weights, per_rank: list[str] | None = None) -> None:
        """Without `per_rank`, the ranks compare their weights to find out."""
        if weights.is_same_as(self.weights):
            return
        if self.weights:
            self.weights.end_probes()
        if per_rank is None:
            per_rank = self._peers.agree(weights.digests if self.ranks > 1 else dict, _differing)
        self.weights, self.per_rank = weights, [n for n in weights.objects if n in per_rank]
        self._entry.offer(lambda: None)
        state = {**weights.objects, LOOP_ENTRY: self._entry}
        self._checkpointer._saver.forget_failure()
        self._checkpointer._replace_state(state, self.per_rank)

    def listen(self) -> None:
        """It takes the place of the script's own handler, which would end the loop for good."""
        if not self._handler:
            self._handler = self._undo.enter_context(DistributedSignalHandler())

    @property
    def has_had_notice(self) -> bool:
        return bool(self._handler and self._handler._noticed)

    def should_stop(self) -> bool:
        return bool(self._handler and self._handler.should_stop())

    def is_true_anywhere(self, ours: bool) -> bool:
        return bool(self._peers.agree(lambda: ours, any))

    def is_save_due(self) -> bool:
        return self._timer.is_due()

    def keep(self, step: int, capture: Callable[[], Any], *, snapshot: bool, save: bool) -> bool:
        """Return whether a whole snapshot was taken."""
        self._entry.offer(capture)
        try:
            is_taken = snapshot and self._checkpointer.snapshot(step)
            if save:
                self._save(step)
                self._timer.restart()
        finally:
            self._entry.offer(None)
        return is_taken

    def save_last_safe_point(self, before_step: int) -> None:
        """The state at a loop's end cannot be trained on, should the loop be made longer."""
        self._checkpointer._save_snapshot_before(before_step)

    def _save(self, step: int) -> None:
        """The writer has reported its own failure, which must not keep this save from trying."""
        self._checkpointer._saver.forget_failure()
        self._checkpointer.save(step)

    def _agree_on_time(self, share: float) -> Any:
        """Return rank 0's share of the wait for the next save."""
        has_failed = self._checkpointer._saver.has_failed
        return self._peers.from_rank_0(lambda: share * self._hurry if has_failed else share)

    def save_at_the_end(self) -> None:
        """Have the launcher write the last snapshot, even if the job finishes."""
        self._checkpointer._memory.note(save_at_end=True)

    def _load(self, *, is_final: bool, rather: int | None) -> Restored:
        if not self._entry.capture or not is_final:
            self._entry.offer(lambda: None)
        return self._checkpointer._restore_quietly(
            is_final=is_final, rather=rather, before_step=self._before_step
        )


def _differing(ranks: list[dict[str, int]]) -> list[str]:
    names = {name for each in ranks for name in each}
    return sorted(name for name in names if len({each.get(name) for each in ranks}) > 1)
