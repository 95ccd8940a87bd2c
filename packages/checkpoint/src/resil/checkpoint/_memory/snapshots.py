"""Take a complete snapshot, within a budget of memory. All ranks make the same calls.

See docs/design/snapshots.md.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import NamedTuple

from resil.checkpoint._errors import CheckpointError
from resil.checkpoint._memory.buffer import Header, NoRoomError, SnapshotBuffer
from resil.checkpoint._memory.draft import Draft
from resil.checkpoint._memory.mirror import Mirror, copy_slot
from resil.checkpoint._memory.replicas import set_apart_what_differs
from resil.checkpoint._memory.snapshot_memory import (
    OWN_SLOT,
    SAVE_SLOT,
    SHARED_SLOT,
    SnapshotMemory,
)
from resil.checkpoint._memory.transfer import Transfers
from resil.checkpoint._peers import Peers
from resil.checkpoint._state.allocation import no_collections
from resil.checkpoint._state.state import State
from resil.checkpoint._state.tree import Json
from resil.core.hooks.finite import Position, finite_watch
from resil.core.ipc.remarks import report_unprotected
from resil.core.system.gpu import wait_for_the_step


class _Readiness(NamedTuple):
    """What each rank knows before the copy. Merged, it is what all of them know."""

    step: int
    trouble: str | None
    last_is_whole: bool


class _Findings(NamedTuple):
    """What each rank has found in its state. Merged, it is what all of them have."""

    replicas: int | None = 0  # This is their checksum, or None if the ranks' checksums differ.
    nonfinite: str | None = None
    trouble: str | None = None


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
        self._allocating_s = 0.0  # This happens once, and so is no cost of a snapshot.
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

        The next node spends as much on taking our copy in as this one does on sending it.
        """
        mirror_s = 2 * (self._mirror.cost_s - self._mirror_cost_s)
        return self._blocked_s + self._transfers.held_back_s + mirror_s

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
        wait_for_the_step()
        began, self._mirror_cost_s = time.monotonic(), self._mirror.cost_s
        self._allocating_s = 0.0
        with no_collections():
            findings = self._try(header)
            if findings.replicas is None:
                findings = self._try(header)  # What differs is now each rank's own.
        self._blocked_s = time.monotonic() - began - self._allocating_s
        if findings.trouble:
            self._give_up(findings.trouble)
            self.have_ended = True
            if self._peers.rank == 0:
                problem = f"{findings.trouble}; carrying on with the checkpoints on disk alone"
                report_unprotected(problem)
        elif findings.nonfinite:
            with self._memory.recording() as ledger:
                ledger.save_at_end = True
            finite_watch().found(findings.nonfinite, Position(header.step, 0))
        return not (self._trouble or findings.nonfinite or findings.replicas is None)

    def _try(self, header: Header) -> _Findings:
        """A rank copies its share on behalf of all, so the copy counts only if they all agree."""
        draft, readiness = self._draft_together(header)
        if readiness.trouble:
            return _Findings(trouble=readiness.trouble)
        if not readiness.last_is_whole:
            self._drop_the_last()
        self._last, self._last_is_whole = header.name, False

        def check_and_copy() -> _Findings:
            try:
                buffers = {slot: self._prepare(slot, draft.size_in(slot)) for slot in draft.layouts}
            except (NoRoomError, OSError) as error:
                return _Findings(trouble=str(error))
            return _Findings(*draft.check_and_copy(buffers))

        def finish() -> None:
            draft.describe()
            self._last_is_whole = True
            self._send_own_buffer()

        findings = _Findings(*self._peers.agree(check_and_copy, _merged_findings))
        if findings.replicas is None:
            set_apart_what_differs(self.state, draft.replicated, self._peers)
        elif not (findings.trouble or findings.nonfinite):
            try:
                self._transfers.start(*draft.copies_left(), finish)
            except (NoRoomError, OSError) as error:
                self._give_up(str(error))
        return findings

    def _draft_together(self, header: Header) -> tuple[Draft, _Readiness]:
        drafts: list[Draft] = []

        def capture() -> _Readiness:
            share = self._node.index(self._peers.rank)
            drafts.append(draft := Draft(self.state, header, share, len(self._node)))
            if not self._trouble:  # Check before any rank allocates, or that would count twice.
                try:
                    self._require_room(draft.size_in(OWN_SLOT), draft.size_in(SHARED_SLOT))
                except NoRoomError as error:
                    self._trouble = str(error)
            return _Readiness(header.step, self._trouble, self._last_is_whole)

        readiness = _Readiness(*self._peers.agree(capture, _merged_readiness))
        return drafts[0], readiness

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

    def _prepare(self, slot: str, size: int) -> SnapshotBuffer:
        """Return the buffer to fill. An empty one gets its pages now, while there is room."""
        began = time.monotonic()
        spare, other = self._memory.slot(slot)
        spare.clear()
        for buffer in (spare, other):
            if not buffer.header:
                buffer.reserve(size)
        self._transfers.prepare(spare)
        self._allocating_s += time.monotonic() - began
        return spare

    def _send_own_buffer(self) -> None:
        self._mirror.send(self._memory.slot(OWN_SLOT)[-1])

    def _give_up(self, trouble: str) -> None:
        self._trouble = self._trouble or trouble
        self.close()
        self._memory.free_snapshots()


def _merged_readiness(fields: list[Json]) -> _Readiness:
    ranks = [_Readiness(*rank) for rank in fields]
    for rank, readiness in enumerate(ranks):
        if readiness.step != ranks[0].step:
            raise CheckpointError(
                f"rank 0 is at step {ranks[0].step} and rank {rank} at step {readiness.step}; all "
                "ranks must give snapshot() the same number"
            )
    trouble = next((rank.trouble for rank in ranks if rank.trouble), None)
    return _Readiness(ranks[0].step, trouble, all(rank.last_is_whole for rank in ranks))


def _merged_findings(fields: list[Json]) -> _Findings:
    ranks = [_Findings(*rank) for rank in fields]
    if trouble := next((rank.trouble for rank in ranks if rank.trouble), None):
        return _Findings(trouble=trouble)
    checksums = {rank.replicas for rank in ranks}
    nonfinite = next((rank.nonfinite for rank in ranks if rank.nonfinite), None)
    return _Findings(checksums.pop() if len(checksums) == 1 else None, nonfinite)
