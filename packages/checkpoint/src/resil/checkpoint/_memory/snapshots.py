"""Take a complete snapshot, within a budget of memory. All ranks make the same calls.

See docs/design/snapshots.md.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import NamedTuple

import torch

from resil.checkpoint._errors import CheckpointError
from resil.checkpoint._memory.buffer import Header, Layout, NoRoomError, SnapshotBuffer
from resil.checkpoint._memory.mirror import Mirror, copy_slot
from resil.checkpoint._memory.sharing import share_of
from resil.checkpoint._memory.snapshot_memory import (
    OWN_SLOT,
    SAVE_SLOT,
    SHARED_SLOT,
    SnapshotMemory,
)
from resil.checkpoint._memory.transfer import Transfers
from resil.checkpoint._peers import Peers
from resil.checkpoint._state.allocation import no_collections
from resil.checkpoint._state.replicas import checksum_with_names, set_apart_what_differs
from resil.checkpoint._state.state import State, Tensors
from resil.checkpoint._state.tree import Json
from resil.core.hooks.finite import Position, finite_watch
from resil.core.ipc.remarks import report_unprotected
from resil.core.system.gpu import mark_stream


class _Capture(NamedTuple):
    structure: Json
    own: Layout
    share: Layout | None  # This is this rank's share of the tensors that all ranks have.
    replicated: Tensors


class _Report(NamedTuple):
    """What each rank knows before the copy. Merged, it is what all of them know."""

    step: int
    replicas: int | None  # This is their checksum, or None if the ranks' checksums differ.
    nonfinite: str | None
    trouble: str | None
    last_is_whole: bool


class Snapshots:
    def __init__(
        self,
        state: State,
        memory: SnapshotMemory,
        peers: Peers,
        node: Sequence[int],
        mirror: Mirror,
    ) -> None:
        """`node` has the ranks that keep one copy of the replicated state between them."""
        self.state, self._memory, self._peers = state, memory, peers
        self._node, self._mirror = node, mirror
        self._transfers = Transfers(peers.timeout_s)
        self._trouble: str | None = None
        self._last: tuple[str, int] | None = None  # This snapshot was begun last,
        self._last_is_whole = True  # and this rank's part of it has arrived.
        self._blocked_s = self._mirror_cost_s = 0.0
        self.have_ended = False  # Some rank has run out of memory, and all know it.

    def close(self) -> None:
        self._transfers.close()
        self._mirror.close()

    def wait(self) -> None:
        """Let the last snapshot's copy from a GPU end."""
        self._transfers.wait()

    def after_restore(self) -> None:
        self._last = None
        self._send_own_buffer()

    @property
    def cost_s(self) -> float:
        """All that the last snapshot has taken from training so far.

        A copy beside training counts in full, as an optimizer may have had to wait for it. The
        next node spends as much on taking our copy in as this one does on sending it.
        """
        mirror_s = 2 * (self._mirror.cost_s - self._mirror_cost_s)
        return self._blocked_s + self._transfers.took_s + mirror_s

    def make_room_for_save(self, size: int) -> None:
        """The save comes first. The other ranks hear of it at the next snapshot."""
        try:
            self._memory.require_room({SAVE_SLOT: size}, "the copies for a save")
        except NoRoomError as error:
            self._give_up(str(error))

    def take(self, header: Header) -> bool:
        """Return whether it was taken. It is not if the state is not finite, or has no room."""
        self._transfers.wait()
        self._mirror.wait()
        if step_done := mark_stream():
            step_done.synchronize()  # Otherwise the queued steps count as the snapshot's cost.
        began, self._mirror_cost_s = time.monotonic(), self._mirror.cost_s
        with no_collections():
            capture, report = self._capture_together(header.step)
            allocating_s = 0.0
            if not (report.trouble or report.nonfinite):
                if not report.last_is_whole:
                    self._drop_the_last()
                try:
                    allocating_s = self._copy(header, capture)
                except (NoRoomError, OSError) as error:
                    self._give_up(str(error))
        self._blocked_s = time.monotonic() - began - allocating_s
        if report.trouble:
            self._give_up(report.trouble)
            self.have_ended = True
            if self._peers.rank == 0:
                problem = f"{report.trouble}; carrying on with the checkpoints on disk alone"
                report_unprotected(problem)
        elif report.nonfinite:
            with self._memory.recording() as ledger:
                ledger.save_at_end = True
            finite_watch().found(report.nonfinite, Position(header.step, 0))
        return not (self._trouble or report.nonfinite)

    def _capture_together(self, step: int) -> tuple[_Capture, _Report]:
        """A rank copies its share on behalf of all, so first they make sure that they agree."""
        captures: list[_Capture] = []

        def capture_and_check() -> _Report:
            captures.append(self._capture())
            return self._check(captures[-1], step)

        report = _Report(*self._peers.agree(capture_and_check, _merged))
        if report.replicas is None:
            set_apart_what_differs(self.state, captures[-1].replicated, self._peers)
            report = _Report(*self._peers.agree(capture_and_check, _merged))
        return captures[-1], report

    def _capture(self) -> _Capture:
        structure, tensors = self.state.capture()
        replicated = self.state.replicated(tensors) if self._peers.size > 1 else {}
        own = Layout(
            {where: tensor for where, tensor in tensors.items() if where not in replicated}
        )
        if not replicated:
            return _Capture(structure, own, None, {})
        share = share_of(replicated, self._node.index(self._peers.rank), len(self._node))
        return _Capture(structure, own, Layout(share), replicated)

    def _check(self, capture: _Capture, step: int) -> _Report:
        own, share = capture.own, capture.share
        if not self._trouble:  # Check before any rank allocates, or that would count twice.
            try:
                self._require_room(own.size, share.size if share else 0)
            except NoRoomError as error:
                self._trouble = str(error)
        return _Report(
            step=step,
            replicas=checksum_with_names(capture.replicated),
            nonfinite=self.state.first_nonfinite(own.tensors | (share.tensors if share else {})),
            trouble=self._trouble,
            last_is_whole=self._last_is_whole,
        )

    def _require_room(self, own: int, share: int) -> None:
        """One budget covers this rank's snapshots, the copies that it keeps, and its next save."""
        share_to_save = share * len(self._node) // self._peers.size
        sizes = {OWN_SLOT: own, SHARED_SLOT: share, SAVE_SLOT: own + share_to_save}
        sizes |= {copy_slot(sender): own for sender in range(self._mirror.senders)}
        self._memory.require_room(sizes, "the snapshots and the next save")

    def _drop_the_last(self) -> None:
        """Some rank lacks its part of it, so the snapshot before it is the one to keep."""
        for buffer in list(self._memory.buffers.values()):
            if buffer.is_part_of(self._last):
                buffer.clear()

    def _copy(self, header: Header, capture: _Capture) -> float:
        """Return the time spent on allocating, which happens once and so is not a cost."""
        self._last, self._last_is_whole = header.name, False
        layouts = {OWN_SLOT: capture.own}
        if capture.share:
            layouts[SHARED_SLOT] = capture.share
            share = self._node.index(self._peers.rank)
            header = header._replace(share=share, share_count=len(self._node))
        began = time.monotonic()
        buffers = {slot: self._prepare(slot, layout.size) for slot, layout in layouts.items()}
        allocating_s = time.monotonic() - began
        now: list[tuple[torch.Tensor, torch.Tensor]] = []
        later: list[tuple[torch.Tensor, torch.Tensor]] = []
        for slot, layout in layouts.items():
            for where, target, source in buffers[slot].copies_for(layout, self.state):
                # Only an optimizer's step changes a weight, so its copy may overlap the next pass.
                is_weight = self.state.entry_at(where).is_weight(where, source)
                (later if is_weight else now).append((target, source))
        text = SnapshotBuffer.text_of(capture.structure)

        def finish() -> None:
            if capture.share:
                buffers[SHARED_SLOT].describe(header._replace(kind="shared"), capture.share, "{}")
            buffers[OWN_SLOT].describe(header, capture.own, text)
            self._last_is_whole = True
            self._send_own_buffer()

        self._transfers.start(now, later, finish)
        return allocating_s

    def _prepare(self, slot: str, size: int) -> SnapshotBuffer:
        """Return the buffer to fill. An empty one gets its pages now, while there is room."""
        spare, other = self._memory.slot(slot)
        spare.clear()
        for buffer in (spare, other):
            if not buffer.header:
                buffer.reserve(size)
        self._transfers.prepare(spare)
        return spare

    def _send_own_buffer(self) -> None:
        self._mirror.send(self._memory.slot(OWN_SLOT)[-1])

    def _give_up(self, trouble: str) -> None:
        self._trouble = self._trouble or trouble
        self.close()
        self._memory.free_snapshots()


def _merged(fields: list[Json]) -> _Report:
    reports = [_Report(*rank) for rank in fields]
    checksums = {report.replicas for report in reports}
    for rank, report in enumerate(reports):
        if report.step != reports[0].step:
            raise CheckpointError(
                f"rank 0 is at step {reports[0].step} and rank {rank} at step {report.step}; all "
                "ranks must give snapshot() the same number"
            )
    return _Report(
        step=reports[0].step,
        replicas=checksums.pop() if len(checksums) == 1 else None,
        nonfinite=next((report.nonfinite for report in reports if report.nonfinite), None),
        trouble=next((report.trouble for report in reports if report.trouble), None),
        last_is_whole=all(report.last_is_whole for report in reports),
    )
