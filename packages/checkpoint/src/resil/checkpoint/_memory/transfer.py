"""Copy the weights from a GPU while the next forward and backward passes run.

An optimizer waits for the copy, but other code can change the weights unseen. So the GPU sums
their bits at the moment of the snapshot, and the copy counts only if its own bits give those sums.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from resil.checkpoint._errors import CheckpointError
from resil.checkpoint._memory import side_stream
from resil.checkpoint._memory.part import Part
from resil.checkpoint._memory.side_stream import Copies, SideStream
from resil.core.hooks.steps import before_each_update
from resil.core.text import format_duration

_log = logging.getLogger("resil.checkpoint")

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SAMPLE_GAP, _MODULUS = 509, 2**31 - 1  # Both are primes, as sizes and scales are powers of two.


class Transfers:
    """It makes one at a time. Without a GPU, or once one has failed, it copies at once."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._stream: SideStream | None = None
        self._is_off = False
        self._thread: threading.Thread | None = None
        self._under_way: Any = None  # This is the event at the copy's end.
        self._unhook: Callable[[], None] | None = None
        self._took_s = 0.0

    def prepare(self, part: Part) -> None:
        """Call this once the part has its size. Pinning is slow, but happens only once."""
        if not (self._stream or self._is_off):
            self._stream = side_stream.open_side_stream()
        if self._stream and not self._is_off and not part.pin(self._stream.pin):
            self._give_up("CUDA could not pin the memory for snapshots")

    def start(self, copies: Copies, finish: Callable[[], None], *, may_overlap: bool) -> None:
        """Make the copies, and then call `finish` if they are right."""
        stream, later = self._stream if may_overlap and not self._is_off else None, []
        with torch.no_grad():
            for target, source in copies:
                if stream and _is_plain(source) and source.device == stream.device:
                    later.append((target, source))
                else:
                    target.copy_(source)
            if not (stream and later):
                finish()
                return
            sums = torch.stack([_checksums(source) for _, source in later])
            expected = sums.to("cpu", non_blocking=True)
            self._under_way = stream.copy(later)
        self._unhook = self._unhook or before_each_update(self._before_update)
        # The thread also keeps the sources alive until the GPU has read them.
        verify = partial(self._verify, later, expected, finish)
        self._thread = threading.Thread(target=verify, name="resil-transfer", daemon=True)
        self._thread.start()

    def wait(self) -> float:
        """Let the transfer end, and return how long it took, or 0 if that was told before."""
        if thread := self._thread:
            thread.join(self._timeout_s)
            if thread.is_alive():
                waited = format_duration(self._timeout_s)
                raise CheckpointError(f"waited {waited} (timeout=) for a copy from the GPU")
        took_s, self._took_s = self._took_s, 0.0
        return took_s

    def close(self) -> None:
        if unhook := self._unhook:
            self._unhook = None
            unhook()
        self.wait()

    def _before_update(self, optimizer: object) -> None:
        if self._stream and (event := self._under_way):
            self._stream.hold_back_training(event)

    def _verify(self, copies: Copies, expected: torch.Tensor, finish: Callable[[], None]) -> None:
        began = time.monotonic()
        try:
            self._under_way.synchronize()
            self._under_way, self._took_s = None, time.monotonic() - began
            if [_checksums(target).tolist() for target, _ in copies] == expected.tolist():
                finish()
            else:
                self._give_up("the weights changed outside the optimizer while they were copied")
        except Exception as error:
            self._give_up(f"a snapshot could not be copied from the GPU ({error})")

    def _give_up(self, reason: str) -> None:
        self._is_off, self._under_way = True, None
        _log.warning("%s; training will wait for each snapshot from now on", reason)


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_dense and tensor.is_floating_point() and not tensor.is_neg()


def _checksums(tensor: torch.Tensor) -> torch.Tensor:
    """Integers give the same sums on every device, in whatever order it adds them.

    The sum of all wraps around, as a wider type would need a copy. That can hide a scaling, and it
    does not see the order, so a sample has a sum of its own.
    """
    bits = tensor.detach().view(_INTEGERS[tensor.element_size()])
    sample = bits.flatten()[::_SAMPLE_GAP].long() % _MODULUS
    return torch.stack([bits.sum(dtype=bits.dtype).long(), sample.sum()])
