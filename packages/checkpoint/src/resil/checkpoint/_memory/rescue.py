"""Take a large state's snapshot at the moment of a fault. See docs/design/snapshots.md.

The weights stay as they were at the last `snapshot` call until an optimizer begins its update.
So each step records only the light state, and the weights are copied if a fault comes.
"""

from __future__ import annotations

import atexit
import os
import signal
import threading
import time
from contextlib import ExitStack, closing, suppress
from typing import Any, TypedDict

import torch
from torch.utils.hooks import unserializable_hook

from resil.checkpoint._memory.mirror import Mirror
from resil.checkpoint._memory.pace import bytes_for
from resil.checkpoint._memory.part import Header, Layout, texts_of
from resil.checkpoint._memory.records import Record, Recorder
from resil.checkpoint._memory.snapshot_memory import SnapshotMemory
from resil.checkpoint._memory.stillness import Stillness
from resil.checkpoint._memory.transfer import Transfers
from resil.checkpoint._state.entries import ModuleEntry
from resil.checkpoint._state.optimizers import OptimizerEntry
from resil.checkpoint._state.state import State
from resil.core.hooks.steps import before_each_update
from resil.core.ipc.channel import Channel
from resil.core.ipc.link import Link

_LEAST_UPDATE_WAIT_S = 1.0
_DEATH_WAIT_S = 120.0  # The launcher ends a rescued worker long before this.
_rescues: list[Rescue] = []


class Marks(TypedDict):
    """What `choice.borrow` needs to know of a light part. The dicts have digests by entry."""

    now: dict[str, int]
    early: dict[str, int]  # These are from just before this step's gradients left.
    before: dict[str, int]  # These are from the end of the step before,
    after: int | None  # whose serial this is.
    unsettled: list[str]  # These entries have at some time changed after the gradients had left.
    differing: list[str]  # These have at some time differed between ranks.


class Rescue:
    def __init__(
        self, state: State, memory: SnapshotMemory, mirror: Mirror, transfers: Transfers, link: Link
    ) -> None:
        self._transfers = transfers
        self._state, self._memory, self._mirror = state, memory, mirror
        self.copying = threading.Condition()  # While it is held, no update can begin.
        self.is_replicated = False
        self.unsettled: set[str] = set(memory.notes.get("unsettled", ()))
        self.differing: set[str] = set()
        self.digests: dict[str, int] = {}
        self._early: dict[str, int] = {}
        self._boundary: Header | None = None
        self._recorder, self._record = Recorder(state), Record({})
        self._stillness = Stillness(state)
        self._is_updating = self._is_doomed = False
        self._update_began, self._longest_update_s = 0.0, 0.0
        self._pid = os.getpid()
        self._gradient_hooks = ExitStack()
        self._undo = ExitStack()
        self._undo.callback(self._gradient_hooks.close)
        self._undo.callback(before_each_update(self._before_update))
        self._listen(link)

    def close(self) -> None:
        with self.copying:
            self._boundary = None
        self._undo.close()

    def review(self) -> None:
        """Call this now and then, at the end of a step, as the script may change what it trains."""
        entries = self._state.entries.values()
        with self.copying:
            self._stillness.review()
        self._gradient_hooks.close()
        for optimizer in (each for each in entries if isinstance(each, OptimizerEntry)):
            # No rank can finish the step without this gradient, which is usually the first.
            for last in [each for each in optimizer.trained() if each.requires_grad][-1:]:
                hook = unserializable_hook(lambda _: self._record_early())  # type: ignore[no-untyped-call]
                self._gradient_hooks.callback(last.register_hook(hook).remove)  # type: ignore[no-untyped-call]

    def record(self, header: Header) -> None:
        """Call this at the end of each step."""
        with self.copying:
            if self._is_updating:
                took_s = time.monotonic() - self._update_began
                self._longest_update_s = max(self._longest_update_s, took_s)
            record = self._recorder.capture(with_common=True)
            digests = self._put("step", header._replace(is_complete=False), record)
            self._note_changes_since_early(digests)
            self._boundary, self.digests, self._early = header, digests, {}
            self._record = record
            self._stillness.mark()
            self._is_updating = False
            self.copying.notify_all()

    @property
    def record_size(self) -> int:
        """It counts as a plan does, which leaves out the text of modules and optimizers."""
        entries, kinds = self._record.entries, self._state.entries
        texts = (each.text for name, each in entries.items() if not kinds[name].has_weights)
        return bytes_for(texts) + sum(len(c) for each in entries.values() for c in each.chunks)

    def forget(self) -> None:
        """The state is about to be replaced."""
        with self.copying:
            self._boundary, self._early = None, {}
            self._stillness.forget()

    def take(self) -> None:
        """Copy the weights, if they are still those of the last recorded step."""
        if os.getpid() != self._pid:
            return
        # This runs while the script fails, and whatever goes wrong here must not hide that.
        with self.copying, suppress(Exception):
            if self._is_updating and self._early:
                self._recheck_early()
            elif self._boundary and not self._is_updating:
                self._copy_weights(self._boundary)

    def _copy_weights(self, boundary: Header) -> None:
        self._transfers.wait()  # It may be filling the part that would be used here.
        newest = self._memory.lane("heavy")[-1].header
        if newest and newest.serial >= boundary.serial:
            return
        with ExitStack() as stack:
            if device := self._stillness.device:  # Its usual stream may be stuck in a collective.
                stack.enter_context(torch.cuda.stream(torch.cuda.Stream(device)))  # type: ignore[no-untyped-call]
            if not self._stillness.holds():
                return
            structure, tensors = self._state.capture_heavy()
            if self._state.first_nonfinite(tensors) or self._has_new_buffers():
                return
            (part := self._memory.spare_heavy()).copy_in(layout := Layout(tensors), self._state)
            if self._stillness.holds():  # The loop's thread has been running all the while.
                header = boundary._replace(kind="heavy", is_replicated=self.is_replicated)
                part.describe(header, layout.size, texts_of(structure))

    def _has_new_buffers(self) -> bool:
        """The step's light part would lack them, and they may have changed since."""
        modules = ((n, e) for n, e in self._state.entries.items() if isinstance(e, ModuleEntry))
        then = self._record.entries
        return any(list(e.read_light()) != _keys(then[name].structure) for name, e in modules)

    def _before_update(self, optimizer: object) -> None:
        with self.copying:
            if self._is_doomed:  # Two more steps would replace the light part that is needed.
                self.copying.wait_for(lambda: False, _DEATH_WAIT_S)
            self._stillness.before_update()
            if not self._is_updating:
                self._is_updating, self._update_began = True, time.monotonic()

    def _record_early(self) -> None:
        with self.copying:
            if self._boundary and self.is_replicated:
                header = self._boundary._replace(kind="early", is_complete=False)
                try:
                    record = self._recorder.capture(with_common=False)
                    self._early = self._put("early", header, record)
                except Exception:  # Some state can be read only between steps.
                    self._early = {}
                    self._memory.lane("early")[0].clear()

    def _recheck_early(self) -> None:
        """This rank lives, and so can tell whether its early part still holds."""
        (early,) = self._memory.lane("early")
        assert early.header
        header, marks = early.header, early.text()["marks"]
        self._note_changes_since_early(self._recorder.capture(with_common=False).digests)
        early.amend(header, marks=marks | {"unsettled": sorted(self.unsettled)})
        self._mirror.send("early", early)

    def _note_changes_since_early(self, digests: dict[str, int]) -> None:
        if (
            changed := {n for n, each in self._early.items() if digests.get(n) != each}
            - self.unsettled
        ):
            self.unsettled |= changed
            self._memory.note(unsettled=sorted(self.unsettled))

    def _put(self, lane: str, header: Header, record: Record) -> dict[str, int]:
        part = self._memory.lane(lane)[0]
        marks = Marks(
            now=record.digests,
            early=self._early if lane == "step" else {},
            before=self.digests,
            after=self._boundary.serial if self._boundary else None,
            unsettled=list(self.unsettled),
            differing=list(self.differing),
        )
        self._recorder.store(record, part, header, marks)
        if self.is_replicated:  # Otherwise the light part is of no use without its own weights.
            self._mirror.send(lane, part)
        return marks["now"]

    def _listen(self, link: Link) -> None:
        """The loop's own thread may never return from a collective, so another one listens."""
        requests, theirs = Channel.pair()
        link.send("rescuer", [theirs])
        os.close(theirs)
        threading.Thread(
            target=self._serve, args=[requests], name="resil-rescue", daemon=True
        ).start()
        self._undo.callback(requests.hang_up)
        atexit.register(self.take)
        self._undo.callback(atexit.unregister, self.take)
        _rescues.append(self)
        self._undo.callback(_rescues.remove, self)
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, _on_sigterm)
            self._undo.callback(_give_back_sigterm)

    def _serve(self, requests: Channel) -> None:
        with closing(requests), suppress(EOFError, OSError):
            while request := requests.receive(None):
                if request["kind"] == "precaution":
                    self.take()
                # A script that handles the signal takes its snapshot as it closes the Checkpointer.
                elif request["will_kill"] or signal.getsignal(signal.SIGTERM) is _on_sigterm:
                    requests.send("began")
                    self.take_the_last()
                    requests.send("reply", is_done=True)
                else:
                    requests.send("reply", is_done=False)

    def take_the_last(self) -> None:
        """Let an update end, take the snapshot, and let no other update begin."""
        with self.copying:
            self._is_doomed = True
            wait_s = max(2 * self._longest_update_s, _LEAST_UPDATE_WAIT_S)
            self.copying.wait_for(lambda: not self._is_updating, wait_s)
            self.take()


def _on_sigterm(signum: int, frame: object) -> None:
    """Slurm signals the workers itself, and one with no handler would die with its weights."""

    def rescue_and_die() -> None:
        for rescue in list(_rescues):
            rescue.take_the_last()
        os._exit(128 + signum)

    threading.Thread(target=rescue_and_die, name="resil-rescue").start()


def _give_back_sigterm() -> None:
    with suppress(ValueError):  # Only the main thread may, and the handler still ends the process.
        if signal.getsignal(signal.SIGTERM) is _on_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


os.register_at_fork(after_in_child=_give_back_sigterm)


def _keys(structure: Any) -> list[Any]:
    return [key for pairs in structure.values() for key, _ in pairs]
