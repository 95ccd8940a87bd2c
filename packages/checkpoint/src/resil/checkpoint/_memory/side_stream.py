"""The calls into CUDA that a copy beside training needs. Tests put a stand-in in their place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch

from resil.core.system.gpu import is_capturing, own_gpu

Copies = Sequence[tuple[torch.Tensor, torch.Tensor]]  # Each has a target and a source.

_PORTABLE = 1  # This is cudaHostRegisterPortable, which torch's own checkpoint staging uses.
_cuda: Any = torch.cuda


class SideStream:
    def __init__(self, index: int) -> None:
        self.device = torch.device("cuda", index)
        self._stream = _cuda.Stream(self.device)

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

    def copy(self, copies: Copies) -> Any:
        """Queue the copies behind the work that is queued so far. Return an event for their end."""
        with _cuda.device(self.device):
            self._stream.wait_stream(_cuda.current_stream())
            with _cuda.stream(self._stream):
                for target, source in copies:
                    target.copy_(source, non_blocking=True)
            return self._stream.record_event(_cuda.Event(blocking=True))

    def hold_back_training(self, event: Any) -> None:
        """The GPU waits, and the script's thread does not."""
        if not is_capturing():  # A graph cannot wait for an event from outside.
            _cuda.current_stream(self.device).wait_event(event)


def open_side_stream() -> SideStream | None:
    return None if (index := own_gpu()) is None else SideStream(index)
