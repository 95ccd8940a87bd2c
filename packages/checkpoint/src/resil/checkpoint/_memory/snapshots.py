"""Snapshots as all ranks see them: when to take one, and which to restore."""

import logging
import time
from typing import Any, NamedTuple

import torch

from resil.checkpoint._memory import pace
from resil.checkpoint._memory.arena import Layout
from resil.checkpoint._memory.snapshot_memory import FILES, NoRoomError, Shelf
from resil.checkpoint._peers import Peers
from resil.checkpoint._state.state import Capture, State, local_part
from resil.core.ipc.link import launcher_link

_log = logging.getLogger("resil.checkpoint")


class Snapshot(NamedTuple):
    name: str  # the same on every rank, and never used twice
    step: int
    saved_since: bool  # so that, of the two for this step, the disk has the later


class Snapshots:
    """All ranks make the same calls. Without `resil launch` they do nothing."""

    def __init__(
        self, state: State, peers: Peers, *, directory_id: str, session: str, overhead: float
    ) -> None:
        self._state = state
        self._peers = peers
        self._session = session
        self._overhead = overhead
        self._shelf: Shelf | None = None
        self._link = link = launcher_link()
        if link and overhead and (fds := link.snapshot_memory(directory_id, FILES)):
            self._shelf = Shelf(fds, owner=f"{peers.rank}/{peers.size}")
        self._enabled = peers.agree(lambda: self._shelf is not None, all)
        self._trouble: str | None = None
        self._calls = self._meeting_call = self._snapshot_call = 0
        self._take_between_meetings = False
        self._size, self._cost_s, self._taken_at = 0, 0.0, time.monotonic()

    def close(self, saved_step: int | None) -> None:
        """A snapshot that is newer than the disk stays, for a crash after the loop."""
        if shelf := self._shelf:
            if saved_step is not None and saved_step >= max(shelf.steps.values(), default=0):
                shelf.free()
            shelf.close()

    def choose(self) -> Snapshot | None:
        """The newest snapshot that every rank has."""
        if not (self._enabled and self._shelf):
            return None
        shelf = self._shelf
        chosen = self._peers.agree(lambda: shelf.steps, _newest_in_common)
        if not chosen:
            return None
        name, step = chosen
        saved_since = self._peers.agree(lambda: name in shelf.index.get("before_save", ()), any)
        return Snapshot(name, step, saved_since)

    def note_save(self) -> None:
        if self._shelf:
            self._shelf.note(before_save=list(self._shelf.steps))

    def restore(self, snapshot: Snapshot) -> None:
        assert self._shelf
        structure, offsets = self._shelf.describe(snapshot.name)
        restoration = self._state.prepare(structure)
        self._shelf.fill(snapshot.name, offsets, restoration)
        self._state.apply(restoration)

    def carry_on_from(self, snapshot: Snapshot | None) -> None:
        if self._shelf:
            self._shelf.keep_only(snapshot.name if snapshot else None)
        if snapshot:
            self._show_launcher(snapshot.step)

    def offer(self, step: int) -> bool:
        """Whether it was taken."""
        if not (self._enabled and self._shelf):
            return False
        self._calls += 1
        self._show_launcher(step)
        is_due = (
            self._meet(self._shelf)
            if self._calls >= self._meeting_call
            else self._take_between_meetings
        )
        if is_due and not self._trouble:
            try:
                self._take(self._shelf, step)
                return True
            except (NoRoomError, OSError) as error:
                self._trouble = str(error)  # the others hear of it at the next meeting
                self._shelf.free()
        return False

    def _show_launcher(self, step: int) -> None:
        """The launcher discards the snapshots if one exception comes twice after the same step."""
        if self._link:
            self._link.counters.note_snapshot_step(step)

    def _meet(self, shelf: Shelf) -> bool:
        def report() -> tuple[pace.Figures, str | None]:
            if not self._snapshot_call:  # before any rank has allocated, or it would count twice
                try:
                    shelf.make_room(self._capture()[2].size)
                except NoRoomError as error:
                    self._trouble = str(error)
            figures = pace.Figures(self._size, self._cost_s, time.monotonic() - self._taken_at)
            return figures, self._trouble

        def decide(reports: list[Any]) -> pace.Plan | None:
            if trouble := next((trouble for _, trouble in reports if trouble), None):
                _log.warning("%s; carrying on with the checkpoints on disk alone", trouble)
                return None
            figures = pace.slowest([pace.Figures(*figures) for figures, _ in reports])
            return pace.plan(
                figures, self._overhead, self._calls, self._calls - self._snapshot_call
            )

        answer = self._peers.agree(report, decide)
        if answer is None:
            self._enabled = False
            shelf.free()
            return False
        plan = pace.Plan(*answer)
        self._meeting_call = self._calls + plan.calls_to_meeting
        self._take_between_meetings = plan.take_until_then
        return plan.take_now

    def _capture(self) -> tuple[Capture, list[torch.Tensor], Layout]:
        capture = self._state.capture()
        with torch.no_grad():
            tensors = list(map(local_part, capture.tensors.values()))
        return capture, tensors, Layout(tensors)

    def _take(self, shelf: Shelf, step: int) -> None:
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.synchronize()  # or the queued steps would count as our cost
        began = time.monotonic()
        capture, tensors, layout = self._capture()
        captured = time.monotonic()
        if self._snapshot_call:
            shelf.make_room(layout.size)
        shelf.reserve(layout.size)
        began += time.monotonic() - captured  # allocating is paid once
        with torch.no_grad():
            shelf.put(f"{self._session}-{self._calls}", step, capture, tensors, layout)
        self._snapshot_call, self._taken_at = self._calls, time.monotonic()
        self._size, self._cost_s = layout.size, self._taken_at - began


def _newest_in_common(ranks: list[dict[str, int]]) -> tuple[str, int] | None:
    """Of two snapshots of one step, the later one has the higher number in its name."""
    common = [each for each in ranks[0].items() if all(each[0] in steps for steps in ranks)]
    return max(common, key=lambda each: (each[1], len(each[0]), each[0]), default=None)
