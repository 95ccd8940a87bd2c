"""What torchrun's rendezvous and plumbing options mean for a job on one node."""

import ipaddress
import logging
import re
import signal

from resil.cli import _values
from resil.core import UsageError

_log = logging.getLogger("resil.cli")

_LOOPBACK = "127.0.0.1"
_DEFAULT_PORT = 29500


def require_one_node(nnodes: str, node_rank: int) -> None:
    counts = re.fullmatch(r"(\d{1,9})(?::(\d{1,9}))?", nnodes)
    if not counts or not 0 < int(counts[1]) <= int(counts[2] or counts[1]):
        raise UsageError(f"--nnodes takes N or MIN:MAX, from 1 up, not {nnodes!r}")
    if int(counts[2] or counts[1]) > 1:
        raise UsageError(f"--nnodes {nnodes}: this version runs on one node; use --nnodes 1")
    if node_rank != 0:
        raise UsageError(f"--node-rank {node_rank}: the only node has rank 0; leave it out")


def store_endpoint(
    *,
    standalone: bool,
    backend: str,
    endpoint: str | None,
    master_addr: str | None,
    master_port: int | None,
    local_addr: str | None,
) -> tuple[str, int]:
    """Where the workers' store listens. Port 0 is any free one."""
    host, port = master_addr or local_addr, master_port
    if standalone or backend != "static":
        why = "--standalone picks a free port" if standalone else "one node needs no rendezvous"
        ignore(why, rdzv_endpoint=endpoint, master_addr=master_addr, master_port=master_port)
        ignore(why, rdzv_backend=backend not in ("static", "c10d"))
        host, port = local_addr, None
    elif endpoint:
        parts = re.fullmatch(r"(\[.+\]|[^:]+)(?::(\d{1,5}))?", endpoint.strip())
        if not parts:
            raise UsageError(f"--rdzv-endpoint takes HOST:PORT or [IPV6]:PORT, not {endpoint!r}")
        ignore("--rdzv-endpoint is given", master_addr=master_addr, master_port=master_port)
        host, port = parts[1], int(parts[2] or _DEFAULT_PORT)
    return _loopback_address(host), port or 0


def ignore(why: str, **given: object) -> None:
    """Say once that these options, where they were given, change nothing."""
    for name, value in given.items():
        if value:
            _log.warning("--%s has no effect: %s", name.replace("_", "-"), why)


def _loopback_address(host: str | None) -> str:
    if host in (None, "localhost"):
        return _LOOPBACK
    try:
        address = ipaddress.ip_address(str(host).strip("[]"))
        if address.is_loopback:
            return str(address)
    except ValueError:
        pass
    _log.warning("using %s, not %s: a job on one node listens on loopback alone", _LOOPBACK, host)
    return _LOOPBACK


def stop_signals(text: str | None) -> list[int]:
    signals = _values.signals("--signals-to-handle", text)
    usual = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
    if left_out := [each.name for each in usual if signals and each not in signals]:
        _log.warning("--signals-to-handle only adds: resil still handles %s", ", ".join(left_out))
    return signals
