"""Take snapshots: when, of what, and within how much memory. All ranks make the same calls."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import cache
from typing import Any, NamedTuple

from torch.distributed.tensor import DTensor

from resil.checkpoint._errors import CheckpointError
from resil.checkpoint._memory import pace
from resil.checkpoint._memory.frozen import FrozenWeights
from resil.checkpoint._memory.mirror import Mirror
from resil.checkpoint._memory.part import Header, Layout, NoRoomError, texts_of
from resil.checkpoint._memory.rescue import Rescue
from resil.checkpoint._memory.snapshot_memory import SAVE_LANE, SnapshotMemory
from resil.checkpoint._memory.transfer import Transfers
from resil.checkpoint._peers import Peers
from resil.checkpoint._state.allocation import no_collections
from resil.checkpoint._state.state import State, Tensors
from resil.checkpoint._state.tree import Json, Where, digests_by_entry, sample_of
from resil.core.hooks.finite import Position, finite_watch
from resil.core.ipc.link import launcher_link
from resil.core.system.gpu import mark_stream

_log = logging.getLogger("resil.checkpoint")


class _Report(NamedTuple):
    """What a rank brings to a plan."""

    figures: pace.Figures
    light_size: int
    trouble: str | None
    samples: dict[str, int] | None  # These are of the weights, or None if they are the rank's own.
    digests: dict[str, int]  # These are of the light entries.


class _Capture(NamedTuple):
    texts: dict[str, str]  # These are the entries' structures.
    light: Layout
    heavy: Layout
    took_s: float


class Snapshots:
    def __init__(
        self, state: State, memory: SnapshotMemory, peers: Peers, overhead: float, mirror: Mirror
    ) -> None:
        """With an `overhead` of 0 it takes none."""
        self._state, self._memory, self._peers, self._mirror = state, memory, peers, mirror
        self._overhead = overhead
        self._frozen = FrozenWeights(state)
        self._finite_signs: dict[Where, Any] = {}  # These frozen weights have been found finite.
        self._transfers = Transfers(peers.timeout_s)
        self._rescue: Rescue | None = None
        self._trouble: str | None = None
        self._is_replicated = True
        self._calls = self._next_plan_call = self._snapshot_call = 0
        self._take_until_next_plan = False
        self._cost_s, self._taken_at, self._mirror_cost_s = 0.0, time.monotonic(), 0.0

    def close(self) -> None:
        self._transfers.close()
        self._end_rescue()
        self._mirror.close()

    def replace_state(self, state: State) -> None:
        """The snapshots of the old state stay until those of the new one replace them."""
        self._end_rescue()
        self._state, self._frozen, self._finite_signs = state, FrozenWeights(state), {}
        self._is_replicated, self._next_plan_call = True, 0

    def rescue(self) -> None:
        """The loop has ended. Copy the last step's weights, if they are still there."""
        with suppress(CheckpointError):  # The script may be failing, because the GPU has.
            self._transfers.wait()
        if self._rescue:
            self._rescue.take()

    def before_restore(self) -> None:
        self._transfers.wait()
        self._next_plan_call = 0
        if self._rescue:
            self._rescue.forget()

    def mirror(self, lane: str) -> None:
        """Send the lane's newest part to the next node, unless every node has it anyway."""
        part = self._memory.lane(lane)[-1]
        if part.header and not part.header.is_replicated:
            self._mirror.send(lane, part)

    def make_room_for_save(self, size: int) -> None:
        """The save comes first. The other ranks hear of it when they next plan."""
        try:
            self._memory.require_room({SAVE_LANE: size}, "the copies for a save")
        except NoRoomError as error:
            self._give_up(str(error))

    def offer(self, header: Header) -> bool:
        """Take a snapshot if one is due, and return whether one was taken."""
        if not self._overhead:
            return False
        self._calls += 1
        try:
            if self._rescue:  # This comes first, as a plan waits for the other ranks.
                self._rescue.record(header)
            if self._rescue and self._rescue.record_size > 2 * pace.SMALL_STATE_BYTES:
                self._end_rescue()  # It has grown far past the size at which a plan would begin it.
        except (NoRoomError, OSError) as error:
            self._give_up(str(error))
        must_plan = self._calls >= self._next_plan_call
        if not (must_plan or self._take_until_next_plan):
            return False
        # A copy beside training counts in full, as an optimizer may have had to wait for it.
        self._cost_s += self._transfers.wait()
        with no_collections():
            capture = cache(self._capture)  # The plan and the snapshot share it.
            return (not must_plan or self._plan(header, capture)) and self._take(header, capture)

    def _plan(self, header: Header, capture: Callable[[], _Capture]) -> bool:
        """Agree with the other ranks on a new plan, and return whether a snapshot is due now."""
        answer = self._peers.agree(lambda: self._report(capture()), self._decide)
        if answer is None:
            self._give_up("another rank has no room")
            self._overhead = 0
            return False
        fields, self._is_replicated, wants_rescue, differing = answer
        plan = pace.Plan(*fields)
        self._cost_s += capture().took_s  # With very many tensors, plans cost much too.
        self._next_plan_call = self._calls + plan.calls_to_next_plan
        self._take_until_next_plan = plan.take_until_then
        is_new = wants_rescue and not self._rescue
        if is_new and (link := launcher_link()):
            self._rescue = Rescue(self._state, self._memory, self._mirror, self._transfers, link)
        if self._rescue:
            self._rescue.is_replicated = self._is_replicated
            self._rescue.differing.update(differing)
            began = time.monotonic()
            self._rescue.review()
            self._cost_s += 2 * (time.monotonic() - began)  # The next update checks as much again.
            if is_new:
                self._rescue.record(header)
        return plan.take_now

    def _report(self, capture: _Capture) -> _Report:
        texts, light, heavy, _ = capture
        names, kinds = {where[0] for where in heavy.tensors}, set(map(type, heavy.tensors.values()))
        is_sharded = any(issubclass(kind, DTensor) for kind in kinds)
        is_own = is_sharded or any(self._state.entries[str(name)].per_rank for name in names)
        self._is_replicated &= not is_own
        if not self._trouble:  # Check before any rank allocates, or that would count twice.
            try:
                self._require_room(light.size, heavy.size)
            except NoRoomError as error:
                self._trouble = str(error)
        # The other node spends as much on taking the copies in as this one does on sending them.
        cost_s = self._cost_s + 2 * (self._mirror.cost_s - self._mirror_cost_s)
        light_texts = (text for n, text in texts.items() if not self._state.entries[n].has_weights)
        size = light.size + heavy.size + pace.bytes_for(texts.values())
        light_size = light.size + pace.bytes_for(light_texts)
        figures = pace.Figures(size, cost_s, time.monotonic() - self._taken_at)
        compared = heavy.tensors if self._peers.size > 1 else {}
        samples = digests_by_entry(compared, sample_of) if self._is_replicated else None
        digests = self._rescue.digests if self._rescue else {}
        return _Report(figures, light_size, self._trouble, samples, digests)

    def _decide(self, fields: list[Any]) -> Json:
        reports = [_Report(*each) for each in fields]
        if trouble := next((each.trouble for each in reports if each.trouble), None):
            _log.warning("%s; carrying on with the checkpoints on disk alone", trouble)
            return None
        figures, ours = pace.slowest([pace.Figures(*each.figures) for each in reports]), reports[0]
        plan = pace.plan(figures, self._overhead, self._calls, self._calls - self._snapshot_call)
        is_replicated = all(r.samples is not None and r.samples == ours.samples for r in reports)
        wants_rescue = max(r.light_size for r in reports) < pace.SMALL_STATE_BYTES <= figures.size
        differing = {n for r in reports for n in r.digests if r.digests[n] != ours.digests.get(n)}
        return plan, is_replicated, wants_rescue, list(differing)

    def _require_room(self, light: int, heavy: int) -> None:
        """One budget covers this rank's snapshots, the copies that it keeps, and its next save."""
        own = {"light": light, "step": light, "early": light} if heavy > light else {"light": light}
        copied = own if self._is_replicated else {**own, "heavy": heavy}
        share = heavy // self._peers.size if self._is_replicated else heavy
        sizes = {**own, "heavy": heavy, SAVE_LANE: light + share}
        for sender in range(self._mirror.senders):
            sizes |= {f"copy{sender}-{lane}": size for lane, size in copied.items()}
        self._memory.require_room(sizes, "the snapshots and the next save")

    def _end_rescue(self) -> None:
        if self._rescue:
            self._rescue.close()
        self._rescue = None

    def _give_up(self, trouble: str) -> None:
        self._trouble = self._trouble or trouble
        self.close()
        self._memory.free_snapshots()

    def _capture(self) -> _Capture:
        began = time.monotonic()
        structure, tensors = self._state.capture()
        light, heavy = map(Layout, self._state.divide(tensors))
        return _Capture(texts_of(structure), light, heavy, time.monotonic() - began)

    def _take(self, header: Header, get_capture: Callable[[], _Capture]) -> bool:
        if step_done := mark_stream():
            step_done.synchronize()  # Otherwise the queued steps count as the snapshot's cost.
        capture = get_capture()
        began = time.monotonic() - capture.took_s
        signs = self._frozen.signs(capture.heavy.tensors)
        known = {where for where, sign in signs.items() if self._finite_signs.get(where) == sign}
        heavy = {where: each for where, each in capture.heavy.tensors.items() if where not in known}
        is_finite = self._is_finite(header, {**heavy, **capture.light.tensors})
        self._finite_signs = signs if is_finite else {}
        is_taken = is_finite and not self._trouble
        try:
            with self._rescue.copying if self._rescue else nullcontext():
                began += self._put(header, capture, signs) if is_taken else 0.0
        except (NoRoomError, OSError) as error:
            self._give_up(str(error))  # The other ranks hear of it when they next plan.
            is_taken = False
        self._snapshot_call, self._taken_at = self._calls, time.monotonic()
        self._cost_s, self._mirror_cost_s = self._taken_at - began, self._mirror.cost_s
        return is_taken

    def _is_finite(self, header: Header, tensors: Tensors) -> bool:
        bad = self._state.first_nonfinite(tensors)
        if bad:
            finite_watch().found(bad, Position(header.step, 0))
        if not self._is_replicated:  # A rank whose shard is fine must keep the last snapshot too.
            bad = self._peers.agree(lambda: bad, any)
        if bad:
            self._memory.note(save_at_end=True)
        return not bad

    def _put(self, header: Header, capture: _Capture, signs: dict[Where, Any]) -> float:
        """Return the time spent on allocating, which happens once and so is not a cost."""
        texts, light, heavy, _ = capture
        light_lane, heavy_lane = self._memory.lane("light"), self._memory.lane("heavy")
        spare = self._memory.spare_heavy()
        heavy_lane.sort(key=lambda part: part is not spare)
        for lane in (light_lane, heavy_lane):
            lane[0].clear()  # This waits if the part is still being sent, which is a cost.
        began = time.monotonic()
        if heavy.size > heavy_lane[0].allocated > 0 or light.size > light_lane[0].allocated > 0:
            self._require_room(light.size, heavy.size)
        for lane, layout in ((light_lane, light), (heavy_lane, heavy)):
            for part in lane:
                if not part.header:  # A part in use keeps its present size.
                    part.reserve(layout.size)
        is_large = not self._take_until_next_plan  # A small one is over before it could overlap.
        if is_large:
            self._transfers.prepare(spare)
        allocating_s = time.monotonic() - began
        light_lane[0].copy_in(light, self._state)
        light_lane[0].describe(header, light.size, texts)
        self.mirror("light")
        held = self._frozen.held_by(spare, signs, heavy.tensors)
        copies, entries = spare.copies_for(heavy, self._state, held), self._state.entries
        # With this text, a part that only the steps have recorded can be completed.
        texts = {n: t for n, t in texts.items() if self._rescue and entries[n].has_weights}
        heavy_header = header._replace(kind="heavy", is_replicated=self._is_replicated)

        def finish() -> None:
            spare.signs = signs
            spare.describe(heavy_header, heavy.size, texts)
            self.mirror("heavy")

        self._transfers.start(copies, finish, may_overlap=is_large)
        return allocating_s
