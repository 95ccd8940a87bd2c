"""Small collectives. They import torch only when called."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    import torch
    from torch.distributed import ProcessGroup

Scalar = TypeVar("Scalar", bool, int, float)


def has_process_group() -> bool:
    dist = sys.modules.get("torch.distributed")
    # The lookup has a default, because another thread may still be importing the module.
    return bool(getattr(dist, "is_initialized", bool)())


def get_device(local_rank: int | None = None) -> torch.device:
    """Return the device that collectives need on the current backend, or the CPU without one.

    A backend that serves both, such as `cpu:gloo,cuda:nccl`, gets the CPU, which needs no sync.
    """
    return _device_for(None, local_rank)


def all_gather_item(
    item: Scalar,
    dtype: torch.dtype,
    group: ProcessGroup | None = None,
    async_op: bool = False,
    local_rank: int | None = None,
) -> list[Scalar]:
    """Return one scalar from each rank of the group, in rank order. It always waits for them."""
    if not has_process_group():
        return [item]
    import torch
    import torch.distributed as dist

    ours = torch.tensor([item], dtype=dtype, device=_device_for(group, local_rank))
    gathered = [torch.empty_like(ours) for _ in range(dist.get_world_size(group))]
    if work := dist.all_gather(gathered, ours, group=group, async_op=async_op):
        work.wait()
    return torch.cat(gathered).tolist()


def _device_for(group: ProcessGroup | None, local_rank: int | None) -> torch.device:
    import torch
    import torch.distributed as dist

    if not has_process_group():
        return torch.device("cpu")
    # Unlike get_backend, this also resolves a group that was made with no backend named.
    served = dist.get_backend_config(group).split(",")
    if "cpu:gloo" in served:
        return torch.device("cpu")
    if "cuda:nccl" in served or "cuda:gloo" in served:
        return torch.device("cuda" if local_rank is None else f"cuda:{local_rank}")
    names = ", ".join(sorted({pair.rpartition(":")[2] for pair in served}))
    raise RuntimeError(f"the backend {names} is not supported; use gloo or nccl")
