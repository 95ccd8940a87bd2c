"""The mechanism: one folder of checkpoints, and the snapshots in memory that go with it.

It decides nothing. When to take a snapshot or save, and what to resume from, is the `Session`'s.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import asdict

from resil.checkpoint._disk.committing import Terms, write_newest_snapshot
from resil.checkpoint._disk.opening import directory_at, lock
from resil.checkpoint._disk.saver import OUTAGE_SHARE, Saver
from resil.checkpoint._memory.buffer import Header
from resil.checkpoint._memory.mirror import Mirror
from resil.checkpoint._memory.sharing import ranks_on_our_node
from resil.checkpoint._memory.snapshot_memory import SAVE_SLOT, SnapshotMemory
from resil.checkpoint._memory.snapshots import Snapshots
from resil.checkpoint._peers import Peers
from resil.checkpoint._restoring import Found, Restorer, Source
from resil.checkpoint._state.state import State
from resil.checkpoint._state.tree import Json
from resil.core.ipc.headers import RestoreDirectives
from resil.core.ipc.link import launcher_link
from resil.core.storage.stores import Location, Url
from resil.core.storage.stores.requests import waiting_out_outages
from resil.timers import section


class Engine:
    """All ranks make the same calls."""

    def __init__(
        self, folder: Location, state: State, peers: Peers, *, keep: int, wants_snapshots: bool
    ) -> None:
        """Lock the folder, and take over the memory that earlier workers have left for it."""
        self.state, self._peers, self._timeout_s = state, peers, peers.timeout_s
        self._end_watch: Callable[[], None] = lambda: None
        with ExitStack() as undo:
            directory = directory_at(folder)
            undo.callback(directory.unlock)
            (folder_id, fence), self._session = peers.from_rank_0(
                lambda: (lock(directory, self._timeout_s * OUTAGE_SHARE), os.urandom(4).hex())
            )
            self._terms = Terms(directory, keep)

            self.memory, ours = SnapshotMemory.from_launcher(str(folder), folder_id)
            undo.callback(self.memory.close)
            with self.memory.recording() as ledger:
                ledger.keep, ledger.timeout_s, ledger.fence = keep, self._timeout_s, fence
            self._serial, is_held, agreed = peers.agree(
                lambda: (self.memory.last_serial, ours and asdict(ours)), _merged_directives
            )
            self.directives = RestoreDirectives(**agreed)

            self._wants_snapshots: bool = wants_snapshots and is_held
            node = ranks_on_our_node(peers) if is_held and peers.size > 1 else [peers.rank]
            address = ours.address if ours and self._wants_snapshots else None
            mirror = Mirror(self.memory, peers, address)
            self._snapshots = Snapshots(state, self.memory, peers, node, mirror)
            undo.callback(self._leave_snapshots)
            self._restorer = Restorer(self.memory, peers, node, self._terms)

            writers = Peers(self._timeout_s)  # The writer thread runs beside the loop's own calls.
            undo.callback(writers.close)
            make_room = self._snapshots.make_room_for_save
            self.saver = Saver(state, self.memory, writers, self._terms, make_room)
            undo.callback(lambda: self._end_watch())
            self.bind(state)
            self._undo = undo.pop_all()

    @property
    def takes_snapshots(self) -> bool:
        """It does not if no launcher holds the memory, or if that has run out."""
        return self._wants_snapshots and not self._snapshots.have_ended

    @property
    def snapshot_cost_s(self) -> float:
        return self._snapshots.cost_s

    def bind(self, state: State) -> None:
        """The snapshots of an earlier state stay until those of this one replace them."""
        self._end_watch()
        self.state = self.saver.state = self._snapshots.state = state
        state.note_masks()
        self._end_watch = state.watch()

    def find(self, prefer_step: int | None = None) -> Found:
        self._snapshots.wait()
        with self._patiently():
            return self._restorer.find(prefer_step)

    def checkpoints(self) -> list[Source]:
        with self._patiently():
            return self._restorer.checkpoints()

    def load(self, source: Source, *, is_final: bool, must_be_finite: bool = True) -> None:
        """Raises DamageError, after which another source may still be loaded."""
        self._snapshots.wait()
        with self._patiently():
            self._restorer.load(
                source, self.state, is_final=is_final, must_be_finite=must_be_finite
            )
        self.state.settings.finish_restore()
        if source.kind == "memory":
            self._snapshots.after_restore()

    def go_on_from_disk(self, step: int) -> None:
        """The snapshots are of a past that the run has left. With -1, it begins anew."""
        self._peers.agree(lambda: self.memory.keep_only(None))
        with self.memory.recording() as ledger:
            ledger.saved_step = step

    def set_aside_after(self, step: int) -> None:
        with self._patiently():
            self._peers.from_rank_0(lambda: self._terms.directory.set_aside_after(step))

    def require_savable(self) -> None:
        self._peers.agree(lambda: bool(self.state.capture()))

    def snapshot(self, step: int) -> bool:
        """Return whether it was taken."""
        if not self.takes_snapshots:
            return False
        began = time.monotonic()
        with section("snapshot", self._timeout_s):
            is_taken = self._snapshots.take(self._next_header(step))
        if link := launcher_link():
            link.counters.count_snapshot(time.monotonic() - began)
        return is_taken

    def save(self, step: int, began: float, *, ranks_are_together: bool) -> None:
        """Copy the state, and write the copy in the background. The last save must have ended.

        Unless the `ranks_are_together`, a rank waits for the others only briefly.
        """
        with section("save", self._timeout_s):
            self.saver.start(self._next_header(step), began, ranks_are_together=ranks_are_together)

    def save_snapshot_before(self, step: int) -> None:
        """Write the newest snapshot of an earlier step, unless the disk has one as new."""
        self._snapshots.wait()
        with section("save", self._timeout_s), self._patiently():
            directory = self._terms.directory
            on_disk = self._peers.from_rank_0(lambda: directory.newest_good_step(before=step))
            steps = range(on_disk + 1, step)
            written = write_newest_snapshot(self.memory.buffers, self._peers, self._terms, steps)
        with self.memory.recording() as ledger:
            ledger.owns_folder |= bool(written)

    def wait(self) -> None:
        """Wait until the last save is stored. Raises CheckpointError if it failed."""
        with section("save", self._timeout_s):
            self.saver.wait()

    def can_wait_after(self, error: BaseException | None) -> bool:
        """Whether a script that is ending with this error should wait for its last save."""
        if not isinstance(error, Exception):
            return True
        is_uploading = isinstance(self._terms.directory.path, Url) and launcher_link()
        if is_uploading and not self.saver.ends_soon():
            return False  # The launcher has the copy, and should hear of the exception now.
        return self.saver.has_all_ranks()

    def close(self) -> None:
        """Call this only when no save is being written, as that needs the memory and the lock."""
        self._undo.close()

    def _next_header(self, step: int) -> Header:
        self._serial += 1
        return Header(self._session, self._serial, step, self._peers.rank, self._peers.size)

    def _patiently(self) -> AbstractContextManager[None]:
        return waiting_out_outages(self._timeout_s * OUTAGE_SHARE)

    def _leave_snapshots(self) -> None:
        """Free the snapshots, unless one is newer than the last save: the script may yet crash."""
        self._snapshots.close()
        (copy,) = self.memory.slot(SAVE_SLOT)
        if not copy.header:  # Otherwise the save was cut off, and may yet be finished.
            copy.free()
        if not self.memory.ledger.has_unsaved(self.memory.steps):
            self.memory.free_snapshots()


def _merged_directives(ranks: list[Json]) -> Json:
    """A node that has only just joined has not heard what the others have."""
    serials, all_fields = zip(*ranks, strict=True)
    heard = [RestoreDirectives(**fields) for fields in all_fields if fields]
    merged = max(heard, key=lambda directives: directives.running_s, default=RestoreDirectives())
    merged.distrust = any(directives.distrust for directives in heard)
    merged.skips = max((directives.skips for directives in heard), key=len, default=[])
    return max(serials), len(heard) == len(ranks), asdict(merged)
