"""Find the GPU that this rank trains on. It imports nothing, and starts no CUDA context."""

import os
import sys
from contextlib import suppress
from typing import Any

_found: list[int] = []


def own_gpu() -> int | None:
    """Return its index in torch, or None while CUDA is not in use.

    Many scripts say `.to(local_rank)` and never call `set_device`, so the current device stays 0.
    """
    cuda: Any = sys.modules.get("torch.cuda")
    if not (cuda and cuda.is_initialized()):
        return None
    if not _found:
        local_rank = os.environ.get("LOCAL_RANK")
        held = {index: cuda.memory_reserved(index) for index in range(cuda.device_count())}
        in_use = [index for index, size in held.items() if size]
        # Another rank's GPU may hold a stray tensor, as after a careless `torch.load`.
        in_use.sort(key=lambda index: (str(index) != local_rank, -held[index]))
        _found.extend(in_use[:1])
    return _found[0] if _found else int(cuda.current_device())


def own_gpu_uuid() -> str | None:
    """NVML numbers the GPUs otherwise than torch does, but knows them by the same UUIDs."""
    with suppress(RuntimeError, AssertionError):  # This is also asked after CUDA has failed.
        if (index := own_gpu()) is not None:
            return f"GPU-{sys.modules['torch.cuda'].get_device_properties(index).uuid}"
    return None


def mark_stream(*, with_time: bool = False) -> Any:
    """Return an event that is done when the work queued so far is, or None without a GPU."""
    if (index := own_gpu()) is None:
        return None
    cuda = sys.modules["torch.cuda"]
    return cuda.current_stream(index).record_event(cuda.Event(enable_timing=with_time))


def is_capturing() -> bool:
    """Whether a CUDA graph is being recorded, in which case nothing may be read."""
    cuda: Any = sys.modules.get("torch.cuda")
    return bool(cuda and cuda.is_initialized() and cuda.is_current_stream_capturing())
