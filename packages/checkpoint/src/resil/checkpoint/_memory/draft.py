"""One rank's part of a snapshot, from the capture of the state until its buffers are whole."""

from __future__ import annotations

import torch

from resil.checkpoint._memory.buffer import Header, Layout, SnapshotBuffer
from resil.checkpoint._memory.replicas import checksum_with_names
from resil.checkpoint._memory.sharing import share_of
from resil.checkpoint._memory.side_stream import Copies
from resil.checkpoint._memory.snapshot_memory import OWN_SLOT, SHARED_SLOT
from resil.checkpoint._memory.sweep import Sweep
from resil.checkpoint._state.state import State


class Draft:
    def __init__(self, state: State, header: Header, share: int, share_count: int) -> None:
        """The rank copies this share of the tensors that all ranks have."""
        self._state, self._header = state, header
        self._structure, tensors = state.capture()
        self.replicated = state.replicated(tensors) if header.world_size > 1 else {}
        own = {where: tensor for where, tensor in tensors.items() if where not in self.replicated}
        self.layouts = {OWN_SLOT: Layout(own)}
        if self.replicated:
            self.layouts[SHARED_SLOT] = Layout(share_of(self.replicated, share, share_count))
            self._header = header._replace(share=share, share_count=share_count)
        self._buffers: dict[str, SnapshotBuffer] = {}
        self._sweep = Sweep(())
        self._text = ""

    def size_in(self, slot: str) -> int:
        return self.layouts[slot].size if slot in self.layouts else 0

    def check_and_copy(self, buffers: dict[str, SnapshotBuffer]) -> tuple[int, str | None]:
        """Return the replicas' checksum, and the first tensor that is not finite, if any.

        What is not copied on the way to those is in `copies_left`.
        """
        state, self._buffers = self._state, buffers
        self._text = SnapshotBuffer.text_of(self._structure)
        by_slot = (buffers[slot].copies_for(layout, state) for slot, layout in self.layouts.items())
        self._sweep = sweep = Sweep(copy for copies in by_slot for copy in copies)
        with torch.no_grad():
            replicas = checksum_with_names(self.replicated, sweep.passing)
            sweep.copy_the_rest()
            in_doubt = (sweep.in_doubt(layout.tensors) for layout in self.layouts.values())
            return replicas, next(filter(None, map(state.first_nonfinite, in_doubt)), None)

    def copies_left(self) -> tuple[Copies, Copies]:
        """Return those to be made at once, and the weights'. Only an optimizer's step changes a
        weight, so its copy may overlap the next pass."""
        at_once, weights = [], []
        for where, target, source in self._sweep.other_copies:
            if self._state.entry_at(where).is_weight(where, source):
                weights.append((target, source))
            else:
                at_once.append((target, source))
        return at_once, weights

    def describe(self) -> None:
        """Call this once all is copied. The rank's own buffer comes last, and vouches for both."""
        if self.replicated:
            header = self._header._replace(kind="shared")
            self._buffers[SHARED_SLOT].describe(header, self.layouts[SHARED_SLOT], "{}")
        self._buffers[OWN_SLOT].describe(self._header, self.layouts[OWN_SLOT], self._text)
