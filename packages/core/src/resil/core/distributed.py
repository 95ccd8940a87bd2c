"""Small collectives, and the ways to the other ranks. They import torch only when called."""

from __future__ import annotations

import ipaddress
import os
import socket
import sys
from contextlib import suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

from resil.core.system.environment import LAUNCH_VARIABLE

if TYPE_CHECKING:
    import torch
    from torch.distributed import ProcessGroup, ProcessGroupGloo, Store

Scalar = TypeVar("Scalar", bool, int, float)


def has_process_group() -> bool:
    dist = sys.modules.get("torch.distributed")
    # The lookup has a default, because another thread may still be importing the module.
    return bool(getattr(dist, "is_initialized", bool)())


def default_store() -> Store:
    """This is private, but torch 2.8 has no public way to the default group's store."""
    from torch.distributed import distributed_c10d

    return distributed_c10d._get_default_store()  # noqa: SLF001


def side_group(store: Store, timeout_s: float) -> ProcessGroupGloo:
    """Join all ranks over gloo, on loopback or on the interface that leads to MASTER_ADDR.

    gloo's own choice is the one that the host name resolves to. A job on NCCL has never used that,
    and it may lead nowhere. No public interface takes an address.
    """
    import torch.distributed as dist

    kind = dist.ProcessGroupGloo
    rank = dist.get_rank()
    size = dist.get_world_size()
    timeout = timedelta(seconds=timeout_s)
    ours = _loopback_if_local(size) or _address_for_other_nodes()
    if not ours:
        return kind(store, rank, size, timeout)
    options: Any = kind._Options()  # type: ignore[attr-defined]  # noqa: SLF001
    options._devices = [kind.create_device(hostname=ours)]  # noqa: SLF001
    options._timeout = timeout  # noqa: SLF001
    return kind(store, rank, size, options)


def _loopback_if_local(world_size: int) -> str | None:
    master = os.environ.get("MASTER_ADDR", "")
    with suppress(ValueError):
        # resil gives all nodes the same address. By hand, the first alone may be given loopback.
        if LAUNCH_VARIABLE in os.environ and ipaddress.ip_address(master).is_loopback:
            return master
    return "127.0.0.1" if os.environ.get("LOCAL_WORLD_SIZE") == str(world_size) else None


def _address_for_other_nodes() -> str | None:
    if "MASTER_ADDR" not in os.environ or "GLOO_SOCKET_IFNAME" in os.environ:
        return None
    ours = address_facing(os.environ["MASTER_ADDR"], 9)
    # Debian gives a machine's own name a loopback address, which the other nodes cannot use.
    return ours if ours and not ipaddress.ip_address(ours).is_loopback else None


def address_facing(host: str, port: int) -> str | None:
    """Return the address from which this machine reaches the host."""
    with suppress(OSError, UnicodeError):
        for family, kind, _, _, address in socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(address)  # Connecting a datagram socket sends nothing.
                return str(probe.getsockname()[0])
    return None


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
