"""This rank's GPU, which runs behind the script. This imports no torch, and starts no CUDA."""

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


def own_device(kind: str) -> str:
    """A stored tensor has only its kind of device, and torch would take "cuda" for GPU 0."""
    return f"cuda:{index}" if kind == "cuda" and (index := own_gpu()) is not None else kind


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


def send_to_host(tensor: Any) -> Any:
    """Return a copy on the CPU, and do not wait. It has arrived once a later `mark_stream` has."""
    if tensor.is_cuda:  # An event on this rank's GPU says nothing about a copy from another.
        tensor = tensor.to(own_device("cuda"))
    return tensor.to("cpu", non_blocking=tensor.is_cuda or tensor.is_cpu, copy=True)


def wait_for_the_step() -> None:
    """Wait for the work that is queued, and raise if the weights may be wrong after it."""
    if queued := mark_stream():
        queued.synchronize()
    raise_if_failed()


def raise_if_failed() -> None:
    """A kernel's error surfaces at any later call, so one in resil's code may be the script's."""
    if not (queued := mark_stream()):
        return
    queued.query()
    if error := nccl_error():
        raise sys.modules["torch.distributed"].DistBackendError(
            f"NCCL communicator was aborted ({error}), so the latest step is not kept"
        )


def nccl_error() -> str | None:
    """Return the kind of error that any NCCL group has had.

    torch may then abort the collective, and the update that is queued behind it runs on gradients
    that were never reduced. Its watchdog records the error before that.
    """
    errors = (backend.get_error().name for backend in _nccl_backends())
    return next((error for error in errors if error != "SUCCESS"), None)


def _nccl_backends() -> list[Any]:
    """torch has no public list of the groups, and no public way to a group's backend."""
    dist = sys.modules["torch"].distributed
    if not (dist.is_available() and dist.is_nccl_available()):
        return []
    cuda = sys.modules["torch"].device("cuda")
    groups = list(dist.distributed_c10d._world.pg_map)  # noqa: SLF001
    backends = (group._get_backend(cuda) for group in groups if cuda in group._device_types)  # noqa: SLF001
    unwrapped = (getattr(one, "wrapped_pg", one) for one in backends)  # A debug mode wraps them.
    return [backend for backend in unwrapped if isinstance(backend, dist.ProcessGroupNCCL)]
