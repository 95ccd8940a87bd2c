"""Copy the weights from a GPU while the next forward and backward passes run.

An optimizer waits for the copy, but other code can change the weights unseen. So the GPU sums
their bits at the moment of the snapshot, and the copy counts only if its own bits give those sums.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from functools import partial

import torch

from resil.checkpoint._errors import CheckpointError
from resil.checkpoint._memory import side_stream
from resil.checkpoint._memory.buffer import SnapshotBuffer
from resil.checkpoint._memory.side_stream import Copies, SideStream
from resil.checkpoint._state.checksums import bit_sums, has_plain_bits
from resil.core.hooks.graphs import before_each_capture
from resil.core.hooks.steps import before_each_update, has_hidden_steps
from resil.core.system.gpu import send_to_host
from resil.core.text import format_duration

_log = logging.getLogger("resil.checkpoint")


class Transfers:
    """It makes one at a time. Without a GPU, or once one has failed, it copies at once."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._stream: SideStream | None = None
        self._is_off = False
        self._thread: threading.Thread | None = None
        self._is_under_way = False
        self._unhook: list[Callable[[], None]] = []
        self._held_back_s = 0.0

    @property
    def held_back_s(self) -> float:
        """An update has waited so long for the latest copy that has ended."""
        if self._stream and (seconds := self._stream.held_back_s()) is not None:
            self._held_back_s = seconds
        return self._held_back_s

    def prepare(self, buffer: SnapshotBuffer) -> None:
        """Call this once the buffer has its size. Pinning is slow, but happens only once."""
        if not (self._stream or self._is_off):
            self._stream = side_stream.open_side_stream()
        if self._stream and not self._is_off and not buffer.pin(self._stream.pin):
            self._give_up("CUDA could not pin the memory for snapshots")

    def start(self, at_once: Copies, weights: Copies, finish: Callable[[], None]) -> None:
        """Make the copies, and then call `finish` if they are right."""
        stream = None if self._is_off else self._stream
        later = []
        with torch.no_grad():
            for target, source in at_once:
                target.copy_(source)
            for target, source in weights:
                if stream and has_plain_bits(source) and source.device == stream.device:
                    later.append((target, source))
                else:
                    target.copy_(source)
            if not (stream and later):
                finish()
                return
            expected = send_to_host(bit_sums(source for _, source in later))
            self._held_back_s = self.held_back_s  # The stream is about to forget it.
            stream.copy(later)
        self._is_under_way = True
        if has_hidden_steps():  # No hook will come before the update.
            stream.hold_back_training()
        # Another thread's wait for the GPU would spoil a graph's capture.
        self._unhook = self._unhook or [
            before_each_update(self._before_update),
            before_each_capture(self.wait),
        ]
        # The thread also keeps the sources alive until the GPU has read them.
        verify = partial(self._verify, stream, later, expected, finish)
        self._thread = threading.Thread(target=verify, name="resil-transfer", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        if thread := self._thread:
            thread.join(self._timeout_s)
            if thread.is_alive():
                waited = format_duration(self._timeout_s)
                raise CheckpointError(f"waited {waited} (timeout=) for a copy from the GPU")

    def close(self) -> None:
        while self._unhook:
            self._unhook.pop()()
        self.wait()

    def _before_update(self, optimizer: object) -> None:
        if self._stream and self._is_under_way:
            self._stream.hold_back_training()

    def _verify(
        self, stream: SideStream, copies: Copies, expected: torch.Tensor, finish: Callable[[], None]
    ) -> None:
        try:
            stream.wait()
            self._is_under_way = False
            if bit_sums(target for target, _ in copies).equal(expected):
                finish()
            else:
                self._give_up("the weights changed outside the optimizer while they were copied")
        except Exception as error:
            self._give_up(f"a snapshot could not be copied from the GPU ({error})")

    def _give_up(self, reason: str) -> None:
        self._is_off, self._is_under_way = True, False
        _log.warning("%s; training will wait for each snapshot from now on", reason)
