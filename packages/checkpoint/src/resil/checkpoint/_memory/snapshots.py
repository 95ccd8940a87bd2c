"""Snapshots as all ranks see them: when to take one, and which to restore."""

import logging
import time
from typing import Any, NamedTuple

import torch

from resil.checkpoint._memory import pace
from resil.checkpoint._memory.arena import Layout
from resil.checkpoint._memory.snapshot_memory import FILES, NoRoomError, SnapshotMemory
from resil.checkpoint._peers import Peers
from resil.checkpoint._state.state import Capture, State
from resil.checkpoint._state.tree import local_part
from resil.core.ipc.link import launcher_link

_log = logging.getLogger("resil.checkpoint")


class Snapshot(NamedTuple):
    name: str  # The name is the same on every rank, and is never used twice.
    step: int
    saved_since: bool  # If so, a checkpoint of the same step is newer than this snapshot.


class Snapshots:
    """Takes and restores snapshots, if `resil launch` is there. All ranks make the same calls."""

    def __init__(
        self, state: State, peers: Peers, directory_id: str, session: str, overhead: float
    ) -> None:
        self._state = state
        self._peers = peers
        self._session = session
        self._overhead = overhead
        self._memory: SnapshotMemory | None = None
        self._link = link = launcher_link()
        if link and overhead and (fds := link.snapshot_memory(directory_id, FILES)):
            self._memory = SnapshotMemory(fds, owner=f"{peers.rank}/{peers.size}")
        self._enabled = peers.agree(lambda: self._memory is not None, all)
        self._trouble: str | None = None
        self._calls = self._next_plan_call = self._snapshot_call = 0
        self._take_until_next_plan = False
        self._size, self._cost_s, self._taken_at = 0, 0.0, time.monotonic()

    def close(self, saved_step: int | None) -> None:
        """Free the snapshots, unless one is newer than the last save: the script may yet crash."""
        if memory := self._memory:
            if saved_step is not None and saved_step >= max(memory.steps.values(), default=0):
                memory.free()
            memory.close()

    def choose(self) -> Snapshot | None:
        """Return the newest snapshot that every rank has."""
        if not (self._enabled and self._memory):
            return None
        memory = self._memory
        chosen = self._peers.agree(lambda: memory.steps, _newest_in_common)
        if not chosen:
            return None
        name, step = chosen
        saved_since = self._peers.agree(lambda: name in memory.index.get("before_save", ()), any)
        return Snapshot(name, step, saved_since)

    def note_save(self) -> None:
        if self._memory:
            self._memory.note(before_save=list(self._memory.steps))

    def restore(self, snapshot: Snapshot) -> None:
        assert self._memory
        structure, offsets = self._memory.describe(snapshot.name)
        restoration = self._state.prepare(structure)
        self._memory.fill(snapshot.name, offsets, restoration)
        self._state.apply(restoration)

    def carry_on_from(self, snapshot: Snapshot | None) -> None:
        if self._memory:
            self._memory.keep_only(snapshot.name if snapshot else None)
        if snapshot:
            self._show_launcher(snapshot.step)

    def offer(self, step: int) -> bool:
        """Take a snapshot if one is due, and return whether one was taken."""
        if not (self._enabled and self._memory):
            return False
        self._calls += 1
        self._show_launcher(step)
        must_plan = self._calls >= self._next_plan_call
        is_due = self._plan(self._memory) if must_plan else self._take_until_next_plan
        if is_due and not self._trouble:
            try:
                self._take(self._memory, step)
                return True
            except (NoRoomError, OSError) as error:
                self._trouble = str(error)  # The other ranks hear of it when they next plan.
                self._memory.free()
        return False

    def _show_launcher(self, step: int) -> None:
        """The launcher discards the snapshots if one exception comes twice after the same step."""
        if self._link:
            self._link.counters.note_snapshot_step(step)

    def _plan(self, memory: SnapshotMemory) -> bool:
        """Agree with the other ranks on a new plan, and return whether a snapshot is due now."""

        def report() -> tuple[pace.Figures, str | None]:
            if not self._snapshot_call:  # Check before any rank allocates, or that counts twice.
                try:
                    memory.require_room(self._capture()[2].size)
                except NoRoomError as error:
                    self._trouble = str(error)
            figures = pace.Figures(self._size, self._cost_s, time.monotonic() - self._taken_at)
            return figures, self._trouble

        def decide(reports: list[Any]) -> pace.Plan | None:
            if trouble := next((trouble for _, trouble in reports if trouble), None):
                _log.warning("%s; carrying on with the checkpoints on disk alone", trouble)
                return None
            figures = pace.slowest([pace.Figures(*figures) for figures, _ in reports])
            calls_since_snapshot = self._calls - self._snapshot_call
            return pace.plan(figures, self._overhead, self._calls, calls_since_snapshot)

        answer = self._peers.agree(report, decide)
        if answer is None:
            self._enabled = False
            memory.free()
            return False
        plan = pace.Plan(*answer)
        self._next_plan_call = self._calls + plan.calls_to_next_plan
        self._take_until_next_plan = plan.take_until_then
        return plan.take_now

    def _capture(self) -> tuple[Capture, list[torch.Tensor], Layout]:
        capture = self._state.capture()
        with torch.no_grad():
            tensors = list(map(local_part, capture.tensors.values()))
        return capture, tensors, Layout(tensors)

    def _take(self, memory: SnapshotMemory, step: int) -> None:
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.synchronize()  # Otherwise the queued steps count as the snapshot's cost.
        began = time.monotonic()
        capture, tensors, layout = self._capture()
        captured = time.monotonic()
        if self._snapshot_call:
            memory.require_room(layout.size)
        memory.reserve(layout.size)
        began += time.monotonic() - captured  # Allocating happens once, so it is not counted.
        with torch.no_grad():
            memory.put(f"{self._session}-{self._calls}", step, capture, tensors, layout)
        self._snapshot_call, self._taken_at = self._calls, time.monotonic()
        self._size, self._cost_s = layout.size, self._taken_at - began


def _newest_in_common(ranks: list[dict[str, int]]) -> tuple[str, int] | None:
    """Of two snapshots of one step, the later one has the higher number in its name."""
    common = [each for each in ranks[0].items() if all(each[0] in steps for steps in ranks)]
    return max(common, key=lambda each: (each[1], len(each[0]), each[0]), default=None)
