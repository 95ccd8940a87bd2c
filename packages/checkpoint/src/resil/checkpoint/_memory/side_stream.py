"""The calls into CUDA that a copy beside training needs. Tests put a stand-in in their place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch

from resil.core.system.gpu import own_gpu

Copies = Sequence[tuple[torch.Tensor, torch.Tensor]]  # Each has a target and a source.

_PORTABLE = 1  # This is cudaHostRegisterPortable, which torch's own checkpoint staging uses.
_cuda: Any = torch.cuda


class SideStream:
    def __init__(self, index: int) -> None:
        self.device = torch.device("cuda", index)
        self._stream = _cuda.Stream(self.device)
        self._copied: Any = None  # This event is at the end of the last copies,
        self._needed: Any = None  # and this is where training had to wait for that.

    def pin(self, address: int, size: int) -> Callable[[], object] | None:
        """Lock memory for the GPU, and return a function that undoes that, or None if it fails."""
        # Each call names the device, or a script that never sets one would get a context on GPU 0.
        with _cuda.device(self.device):
            if int(_cuda.cudart().cudaHostRegister(address, size, _PORTABLE)):
                with suppress(RuntimeError):  # CUDA keeps the error, and the next kernel raises it.
                    torch.ones(1, device=self.device)
                return None

        def unpin() -> None:
            with suppress(RuntimeError), _cuda.device(self.device):
                _cuda.cudart().cudaHostUnregister(address)

        return unpin

    def copy(self, copies: Copies) -> None:
        """Queue the copies behind the work that is queued so far."""
        with _cuda.device(self.device):
            self._stream.wait_stream(_cuda.current_stream())
            with _cuda.stream(self._stream):
                for target, source in copies:
                    target.copy_(source, non_blocking=True)
            self._copied = self._stream.record_event(_cuda.Event(enable_timing=True, blocking=True))
        self._needed = None

    def wait(self) -> None:
        self._copied.synchronize()

    def hold_back_training(self) -> None:
        """The GPU waits for the copies, and the script's thread does not."""
        training = _cuda.current_stream(self.device)
        self._needed = self._needed or training.record_event(_cuda.Event(enable_timing=True))
        training.wait_event(self._copied)

    def held_back_s(self) -> float | None:
        """Return for how long the last copies have held training back, if that is known yet."""
        if not (self._copied and self._copied.query()):
            return None
        if not (self._needed and self._needed.query()):  # Training has not caught up with them.
            return 0.0
        return max(float(self._needed.elapsed_time(self._copied)) / 1000, 0.0)


def open_side_stream() -> SideStream | None:
    return None if (index := own_gpu()) is None else SideStream(index)
