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
import zlib
from contextlib import ExitStack, closing, suppress
from typing import Any, TypedDict

import torch
from torch.utils.hooks import unserializable_hook

from resil.checkpoint._memory.choice import TENSORS
from resil.checkpoint._memory.mirror import Mirror
from resil.checkpoint._memory.part import Header, Layout, Part
from resil.checkpoint._memory.snapshot_memory import SnapshotMemory
from resil.checkpoint._state.entries import ModuleEntry, OptimizerEntry
from resil.checkpoint._state.state import Capture, State
from resil.checkpoint._state.tree import sample_of
from resil.core.files import anonymous_file
from resil.core.ipc.channel import Channel
from resil.core.ipc.link import Link
from resil.core.steps import before_each_update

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
    def __init__(self, state: State, memory: SnapshotMemory, mirror: Mirror, link: Link) -> None:
        self._state, self._memory, self._mirror = state, memory, mirror
        self.copying = threading.Condition()  # While it is held, no update can begin.
        self.is_replicated = False
        self.unsettled: set[str] = set(memory.notes.get("unsettled", ()))
        self.differing: set[str] = set()
        self.digests: dict[str, int] = {}
        self._early: dict[str, int] = {}
        self._boundary: Header | None = None
        self._light: dict[str, Any] = {}
        self._weights: list[torch.Tensor] = []
        self._versions: list[int] = []
        self._samples: object = None
        self._step_done: Any = None
        self._is_updating = self._is_doomed = self._is_unreliable = self._sees_updates = False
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
        """Look at the parameters anew, and check that the next step leaves them alone."""
        entries = self._state.entries.values()
        modules = (each for each in entries if isinstance(each, ModuleEntry))
        self._weights = [p for module in modules for p in module.parameters().values()]
        self._versions = _versions(self._weights)
        self._samples = self._sample()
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
            capture = self._state.capture_light()
            digests = self._put("step", header._replace(is_complete=False), capture)
            self._note_changes_since_early(digests)
            self._boundary, self.digests, self._early = header, digests, {}
            self._light = capture.structure
            self._versions, self._is_updating = _versions(self._weights), False
            if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
                self._step_done = torch.cuda.current_stream().record_event()
            self.copying.notify_all()

    def forget(self) -> None:
        """The state is about to be replaced."""
        with self.copying:
            self._boundary, self._early, self._samples = None, {}, None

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
        older, newer = self._memory.lane("heavy")
        is_taken = newer.header and newer.header.serial >= boundary.serial
        if is_taken or not self._weights_stand_still():
            return
        with ExitStack() as stack:
            if self._step_done:  # The usual stream may be stuck behind a collective.
                stack.enter_context(torch.cuda.stream(torch.cuda.Stream(self._step_done.device)))  # type: ignore[no-untyped-call]
            structure, tensors = self._state.capture_heavy()
            if self._state.first_nonfinite(tensors) or self._has_new_buffers():
                return
            older.copy_in(layout := Layout(tensors), self._state)
        if self._weights_stand_still():
            header = boundary._replace(kind="heavy", is_replicated=self.is_replicated)
            older.describe(header, layout.size, structure=structure)

    def _weights_stand_still(self) -> bool:
        # A GPU runs behind, and may not have reached the step that the versions belong to.
        has_arrived = self._step_done is None or self._step_done.query()
        is_seen = self._sees_updates and not self._is_unreliable
        return bool(is_seen and has_arrived and _versions(self._weights) == self._versions)

    def _has_new_buffers(self) -> bool:
        """The step's light part would lack them, and they may have changed since."""
        modules = ((n, e) for n, e in self._state.entries.items() if isinstance(e, ModuleEntry))
        return any(list(each.read_light()) != _keys(self._light[name]) for name, each in modules)

    def _before_update(self, optimizer: object) -> None:
        with self.copying:
            if self._is_doomed:  # Two more steps would replace the light part that is needed.
                self.copying.wait_for(lambda: False, _DEATH_WAIT_S)
            if self._samples is not None and _versions(self._weights) == self._versions:
                # A change through `.data` leaves no trace in the versions.
                self._is_unreliable |= self._samples != self._sample()
            if not self._is_updating:
                self._update_began = time.monotonic()
            self._samples, self._is_updating, self._sees_updates = None, True, True

    def _sample(self) -> str:
        return repr(list(map(sample_of, self._weights)))

    def _record_early(self) -> None:
        with self.copying:
            if self._boundary and self.is_replicated:
                header = self._boundary._replace(kind="early", is_complete=False)
                try:
                    capture = self._state.capture_light(with_common=False)
                    self._early = self._put("early", header, capture)
                except Exception:  # Some state can be read only between steps.
                    self._early = {}
                    self._memory.lane("early")[0].clear()

    def _recheck_early(self) -> None:
        """This rank lives, and so can tell whether its early part still holds."""
        (early,) = self._memory.lane("early")
        assert early.header
        header, marks = early.header, early.text()["marks"]
        with closing(Part(anonymous_file("resil-scratch"))) as scratch:
            capture = self._state.capture_light(with_common=False)
            scratch.copy_in(layout := Layout(capture.tensors), self._state)
            self._note_changes_since_early(_digests(scratch, capture, layout))
        early.amend(header, marks=marks | {"unsettled": sorted(self.unsettled)})
        self._mirror.send("early", early)

    def _note_changes_since_early(self, digests: dict[str, int]) -> None:
        if (
            changed := {n for n, each in self._early.items() if digests.get(n) != each}
            - self.unsettled
        ):
            self.unsettled |= changed
            self._memory.note(unsettled=sorted(self.unsettled))

    def _put(self, lane: str, header: Header, capture: Capture) -> dict[str, int]:
        part = self._memory.lane(lane)[0]
        part.copy_in(layout := Layout(capture.tensors), self._state)
        marks = Marks(
            now=_digests(part, capture, layout),
            early=self._early if lane == "step" else {},
            before=self.digests,
            after=self._boundary.serial if self._boundary else None,
            unsettled=list(self.unsettled),
            differing=list(self.differing),
        )
        part.describe(header, layout.size, structure=capture.structure, marks=marks)
        if self.is_replicated:  # Otherwise the light part is of no use without its own weights.
            self._mirror.send(lane, part)
        return marks["now"]

    def _listen(self, link: Link) -> None:
        """The loop's own thread may never return from a collective, so another one listens."""
        requests, theirs = Channel.pair()
        link.tell("rescuer", [theirs])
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


def _versions(tensors: list[torch.Tensor]) -> list[int]:
    """The counter is private, but torch has no other sign of a change in place."""
    return [each._version for each in tensors]


def _keys(structure: Any) -> list[Any]:
    return [key for pairs in structure.values() for key, _ in pairs]


def _digests(part: Part, capture: Capture, layout: Layout) -> dict[str, int]:
    digests = {name: zlib.crc32(repr(each).encode()) for name, each in capture.structure.items()}
    memory = part.span(0, layout.size)
    for where, at, tensor in zip(capture.tensors, layout.offsets, layout.sources, strict=True):
        name = f"{where[0]}{TENSORS}"
        digests[name] = zlib.crc32(memory[at : at + tensor.nbytes], digests.get(name, 0))
    return digests
