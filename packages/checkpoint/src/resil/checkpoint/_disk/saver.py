"""Save a checkpoint: training waits while the state is copied, and a thread writes the copy."""

import atexit
import concurrent.futures.thread  # noqa: F401 - its exit hook must be older than ours
import logging
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from weakref import WeakSet

import torch

from resil.checkpoint._disk.committing import Terms, write_buffers
from resil.checkpoint._disk.directory import Directory
from resil.checkpoint._disk.meeting import Meeting
from resil.checkpoint._errors import CheckpointError, OutageError, PeerError, StuckError
from resil.checkpoint._memory.buffer import Header, Layout, SnapshotBuffer
from resil.checkpoint._memory.replicas import (
    checksum_with_names,
    checksums_by_entry,
    set_apart_what_differs,
)
from resil.checkpoint._memory.sharing import share_of
from resil.checkpoint._memory.snapshot_memory import SAVE_SLOT, SnapshotMemory
from resil.checkpoint._peers import Peers
from resil.checkpoint._state.allocation import no_collections
from resil.checkpoint._state.checksums import checksum
from resil.checkpoint._state.state import Capture, State
from resil.checkpoint._state.tree import Json
from resil.core import NonFiniteError
from resil.core.hooks.finite import Position, finite_watch
from resil.core.ipc.link import launcher_link, record_event
from resil.core.ipc.remarks import report_unprotected
from resil.core.storage.stores.requests import waiting_out_outages
from resil.core.text import format_duration, short_path

_log = logging.getLogger("resil.checkpoint")

# The writer starts after this pause, or it would hold the GIL while training waits to go on.
_HEAD_START_S = 0.002
JOIN_WAIT_S = 5.0
_REPORT_MARGIN_S = 2.0  # This lets a writer time out first, and say which rank it waited for.
OUTAGE_SHARE = 0.9  # A rank gives up on a store before the others give up on that rank.


class Saver:
    """The copy is in snapshot memory, so a save that a crash cuts off can be finished later."""

    def __init__(
        self,
        state: State,
        memory: SnapshotMemory,
        peers: Peers,
        terms: Terms,
        make_room: Callable[[int], None],
    ) -> None:
        self.state, self._memory, self._peers, self._terms = state, memory, peers, terms
        self._make_room = make_room
        self._thread: threading.Thread | None = None
        self._is_stuck = self._was_left_alone = False
        self._failure: CheckpointError | None = None
        self._meeting: Meeting | None = None
        self._steps_made, self._join_by = 0, 0.0
        self._joined, self._is_outdated = threading.Event(), threading.Event()

    def start(self, header: Header, began: float, *, ranks_are_together: bool) -> None:
        """Copy the state and start the writer. The caller must `wait` for the last save first."""
        can_compare = self._peers.size > 1 and (ranks_are_together or self._meet())
        remark: Json | Exception
        try:
            with no_collections():
                remark = self._copy(header, can_compare)
        except NonFiniteError:
            raise
        except Exception as error:
            remark = error  # The other ranks must hear of it, or they would wait for this one.
        blocked_s = time.monotonic() - began
        # Ranks that have met still need time to copy. One that did not come has had its time.
        has_waited_in_vain = self._peers.size > 1 and not can_compare
        self._join_by = time.monotonic() + (0 if has_waited_in_vain else JOIN_WAIT_S)
        self._steps_made = link.counters.steps if (link := launcher_link()) else 0
        with self._memory.recording() as ledger:
            ledger.steps_copied = self._steps_made
        self._was_left_alone = False
        self._joined.clear()
        self._is_outdated.clear()
        self._thread = threading.Timer(_HEAD_START_S, self._run, (header, remark, blocked_s))
        self._thread.name, self._thread.daemon = "resil-save", True
        _savers.add(self)
        self._thread.start()

    def has_all_ranks(self) -> bool:
        """Return whether all ranks have joined the save. One stuck in a collective never does."""
        have_joined = not self._thread or self._joined.wait(self._join_by - time.monotonic())
        if not (have_joined or self._was_left_alone):
            _log.warning("the other ranks have not joined the last save; not waiting for it")
        self._was_left_alone = not have_joined
        return have_joined

    def ends_soon(self) -> bool:
        """Have the last save give up if there is an outage, and wait for it only briefly."""
        self._is_outdated.set()
        if self._thread:
            self._thread.join(JOIN_WAIT_S)
        return not (self._thread and self._thread.is_alive())

    def make_way(self) -> None:
        """Wait for the last save, unless an outage holds it up: the next then takes its place."""
        self._is_outdated.set()
        with suppress(OutageError):
            self.wait()

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def wait(self) -> None:
        if self._thread:
            # A second wait, as in `close`, would use up the time that the launcher has to save.
            self._thread.join(0 if self._is_stuck else self._peers.timeout_s + _REPORT_MARGIN_S)
            self._is_stuck = self._thread.is_alive()
            if self._is_stuck:
                folder = short_path(self._terms.directory.path)
                raise StuckError(
                    f"waited {format_duration(self._peers.timeout_s)} (timeout=) for a save to be "
                    f"written to {folder}; is its file system stuck?"
                )
        failure, self._thread, self._failure = self._failure, None, None
        if failure and self._peers.is_broken:
            raise PeerError(str(failure)) from failure.__cause__
        if failure:
            raise failure

    def wait_at_exit(self) -> None:
        """A script that never calls `close` still gets its last save, unless that is stuck."""
        has_uncaught_exception = hasattr(sys, "last_value")
        if (has_uncaught_exception or self._was_left_alone) and not self.has_all_ranks():
            return  # The others may wait in a collective, which only this rank's exit will end.
        was_stuck = self._is_stuck
        try:
            self.wait()
        except CheckpointError as error:
            if self._is_stuck and not was_stuck:  # Any other failure has been told already.
                _log.error("%s", error)

    def _meet(self) -> bool:
        self._wait_for_the_meeting()  # An exception may have kept the last save from its writer.
        self._meeting = Meeting(self._peers)
        return self._meeting.wait_for_all(JOIN_WAIT_S)

    def _wait_for_the_meeting(self) -> None:
        if self._meeting:
            self._meeting.wait_for_its_end()

    def _capture_together(self) -> Capture:
        """Each rank copies its share on behalf of all, so first they compare their replicas."""
        state, captures = self.state, list[Capture]()

        def capture_and_sum() -> int:
            captures.append(state.capture())
            return checksum_with_names(state.replicated(captures[0].tensors))

        if self._peers.agree(capture_and_sum, lambda checksums: len(set(checksums)) > 1):
            set_apart_what_differs(state, state.replicated(captures[0].tensors), self._peers)
        return captures[0]

    def _copy(self, header: Header, can_compare: bool) -> Json:
        """Return the step, and the checksums of the replicas that are still to be compared."""
        state, watch = self.state, finite_watch()
        structure, tensors = self._capture_together() if can_compare else state.capture()
        if watch.action != "warn" and (bad := state.first_nonfinite(tensors)):
            watch.found(bad, Position(header.step, 0))
        replicated = state.replicated(tensors)
        share = share_of(replicated, self._peers.rank, self._peers.size)
        layout = Layout({w: t for w, t in tensors.items() if w in share or w not in replicated})
        self._make_room(layout.size)
        (buffer,) = self._memory.slot(SAVE_SLOT)
        with torch.no_grad():
            for _, target, source in buffer.copies_for(layout, state):
                target.copy_(source)
        is_checked_later = self._peers.size > 1 and not can_compare
        checksums = checksums_by_entry(replicated) if is_checked_later else {}
        header = header._replace(kind="save", replicas=checksum((), checksums))
        buffer.describe(header, layout, SnapshotBuffer.text_of(structure))
        return header.step, checksums

    def _run(self, header: Header, remark: Json | Exception, blocked_s: float) -> None:
        began = time.monotonic()
        step, buffers = header.step, self._memory.slot(SAVE_SLOT)

        def gather() -> tuple[dict[int, list[SnapshotBuffer]], Json]:
            self._wait_for_the_meeting()
            self._peers.agree(lambda: None)
            self._joined.set()
            if isinstance(remark, Exception):
                raise remark
            return {self._peers.rank: buffers}, remark

        try:
            with waiting_out_outages(self._peers.timeout_s * OUTAGE_SHARE, self._is_outdated):
                bad = write_buffers(step, gather, self._peers, self._terms, self._check)
        except OutageError as error:
            self._failure = error  # The copy stays, as the launcher may yet be able to write it.
            if self._peers.rank == 0 and not self._is_outdated.is_set():
                report_unprotected(str(error))
            return
        except CheckpointError as error:
            self._failure = error
            if not self._peers.is_broken:  # The save was refused, and not cut off.
                buffers[0].clear()
            if self._peers.rank == 0:  # Tell of the failure now, as only the next call raises it.
                report_unprotected(str(error))
            return
        finally:
            self._joined.set()
        record_saved(self._memory, header, bad)
        if bad:
            finite_watch().found(bad, Position(step, 0), may_raise=False)
        else:
            with self._memory.recording() as ledger:
                ledger.steps_saved = self._steps_made
        if self._peers.rank == 0:
            write_s, path = time.monotonic() - began, str(self._terms.directory.path)
            record_event("save", step=step, blocked_s=blocked_s, write_s=write_s, path=path)

    def _check(self, remarks: list[Json]) -> None:
        step, checksums = remarks[0]
        for rank, (their_step, theirs) in enumerate(remarks):
            if their_step != step:
                raise CheckpointError(f"rank {rank} is saving step {their_step} instead")
            if name := _first_difference(checksums, theirs):
                raise CheckpointError(
                    f"{name!r} differs between ranks, which came to save() more than "
                    f"{format_duration(JOIN_WAIT_S)} apart and so copied only one of each tensor; "
                    "name it in per_rank, or call dist.barrier() before save()"
                )
        refuse_another_runs_folder(self._terms.directory, self._memory.ledger.owns_folder)


def record_saved(memory: SnapshotMemory, header: Header, nonfinite: str | None) -> None:
    memory.slot(SAVE_SLOT)[0].clear()
    with memory.recording() as ledger:
        ledger.owns_folder = True
        if nonfinite:  # The last finite snapshot is then worth more than this checkpoint.
            ledger.save_at_end = True
        else:
            ledger.saved_step, ledger.saved_serial = header.step, header.serial


def refuse_another_runs_folder(directory: Directory, is_ours: bool) -> None:
    """Until `restore` has run, the checkpoints on disk are another run's."""
    if not is_ours and (there := directory.checkpoints()):
        raise CheckpointError(
            f"{short_path(there[-1].path)} is from an earlier run; call restore() first "
            "to carry on from it, or use another directory"
        )


def _first_difference(ours: Mapping[str, int], theirs: Mapping[str, int]) -> str | None:
    return next((name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)), None)


_savers = WeakSet[Saver]()


@atexit.register  # A thread of the script's may have saved since the hook below ran.
def _finish_saves() -> None:
    for saver in list(_savers):
        saver.wait_at_exit()


# Python closes all executors before it waits for threads, and a store's library needs one to look
# up a host. Only this private hook runs earlier.
threading._register_atexit(_finish_saves)  # type: ignore[attr-defined]
