"""Fit one plain training loop to a Session. Its state is found only as the script runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from resil.checkpoint.internal import Entry, State
from resil.core.storage.resumable import ResumePlan
from resil.core.storage.stores import Location
from resil.resume._checks.trace import Trace
from resil.resume._report import MisfitError
from resil.resume._training.weights import Weights
from resil.signals.internal import has_had_notice
from resil.training.internal import Actions, Protection, Restored, Session

LOOP_ENTRY = "resil.loop"


class _LoopEntry(Entry):
    """The loop's place and all that it has changed. It can be read only at a safe point."""

    per_rank = True
    in_place = True  # A resume loads it several times, and so needs room for it only once.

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

    def borrows(self, where: tuple[str | int, ...]) -> bool:
        """The restore copies them into the script's objects, so they need no room of their own."""
        return where[1] in ("blobs", "all_gradients")

    def write(self, state: Any, same_world: bool) -> None:
        self.restored = state


class LoopAdapter:
    """All ranks make the same calls."""

    def __init__(self, folder: Location, plan: ResumePlan) -> None:
        self.folder = folder
        self._entry = _LoopEntry()
        self._entry.offer(lambda: None)
        self.session = Session(folder, Protection().under(plan), way_to_start="add --fresh")
        try:
            self.session.bind(State({LOOP_ENTRY: self._entry}, (), resumes_in_place=True))
            self._peers = self.session.peers
            self.rank, self.ranks = self._peers.rank, self._peers.size
            self.trace = Trace(folder, self.rank)
        except BaseException as error:
            self.session.close(error)
            raise
        self.weights: Weights | None = None
        self.per_rank: list[str] = []
        self._before_step: int | None = None

    def close(self, error: BaseException | None) -> None:
        if self.weights:
            self.weights.gradients.end_probes()
        if isinstance(error, SystemExit):  # A stop has made one more step, to put it on record.
            self.trace.sync(is_last=True)
        try:
            self.trace.close()
        finally:
            self.session.close(error)

    def look(self, before_step: int | None = None) -> tuple[Restored, Any]:
        """Find the state to resume from, and read the loop's part of it.

        Checkpoints from `before_step` on are passed over, now and in `load`.
        """
        self._before_step, self._entry.restored = before_step, None
        # The replay can verify a snapshot only if the step after it is on record.
        recorded = self._peers.agree(self.trace.newest_whole_step, min)
        return self.load(is_final=False, prefer_step=recorded - 1), self._entry.restored

    def load(self, *, is_final: bool, prefer_step: int | None = None) -> Restored:
        self._entry.offer(lambda: self._entry.restored)
        return self.session.resume(
            before_step=self._before_step, prefer_step=prefer_step, is_final=is_final
        )

    def forget_what_was_restored(self) -> None:
        self._entry.restored = None
        self._entry.offer(None)

    def hold(self, weights: Weights, per_rank: list[str] | None = None) -> None:
        """Without `per_rank`, the ranks compare their weights to find out."""
        if self.weights and weights.is_same_as(self.weights):
            self.weights.note_contents()
            return
        if self.weights:
            carried = self.weights.gradients.carried & weights.optimizers.keys()
            weights.gradients.carried.update(carried)
            self.weights.gradients.end_probes()
        if per_rank is None:
            per_rank = self._peers.agree(weights.digests if self.ranks > 1 else dict, _differing)
        self.weights, self.per_rank = weights, [n for n in weights.objects if n in per_rank]
        self._entry.offer(lambda: None)
        entries = {**weights.objects, LOOP_ENTRY: self._entry}
        self.session.bind(State(entries, self.per_rank, resumes_in_place=True))

    @property
    def has_had_notice(self) -> bool:
        return bool(self.session.handler and has_had_notice(self.session.handler))

    def should_stop(self) -> bool:
        return bool(self.session.handler and self.session.handler.should_stop())

    def is_true_anywhere(self, ours: bool) -> bool:
        return bool(self._peers.agree(lambda: ours, any))

    def keep(self, step: int, capture: Callable[[], Any], actions: Actions) -> bool:
        """Return whether a snapshot was taken."""
        self._entry.offer(capture)
        try:
            return self.session.keep(step, actions)
        finally:
            self._entry.offer(None)


def _differing(ranks: list[dict[str, int]]) -> list[str]:
    names = {name for digests in ranks for name in digests}
    return sorted(name for name in names if len({digests.get(name) for digests in ranks}) > 1)
