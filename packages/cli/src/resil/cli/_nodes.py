"""From the many ways to say where a job's nodes meet, to one."""

import logging
import os
import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from resil.cli import _values
from resil.cli._torchrun_options import ignore
from resil.core import UsageError
from resil.core.environment import Step, slurm_step

if TYPE_CHECKING:
    from resil.launch import RendezvousOptions

_log = logging.getLogger("resil.cli")

_LOOPBACK = "127.0.0.1"
_STATIC_PORT = 29500
_SLURM_REJOIN_S = 30.0  # Slurm replaces no node within a job

_DURATION_KEYS = [
    "join_timeout",
    "rejoin_timeout",
    "last_call_timeout",
    "read_timeout",
    "close_timeout",
    "keep_alive_interval",
]
_TEXT_KEYS = ["protocol", "ca_cert", "ssl_cert", "ssl_cert_key", "etcd_prefix"]
_OLDER_KEYS = {
    "timeout": "join_timeout",
    "cacert": "ca_cert",
    "cert": "ssl_cert",
    "key": "ssl_cert_key",
}


class Place(NamedTuple):
    rendezvous: "RendezvousOptions | None"
    run_id: str | None
    store_address: str = _LOOPBACK  # for a job on one node
    store_port: int = 0


@dataclass(frozen=True, kw_only=True)
class NodeFlags:
    nnodes: str | None
    node_rank: int | None
    standalone: bool
    master: str | None
    master_addr: str | None
    master_port: int | None
    local_addr: str | None
    rdzv_backend: str
    rdzv_endpoint: str | None
    rdzv_id: str | None
    job_id: str | None
    rdzv_conf: str | None

    def place(self, in_allocation: bool) -> Place:
        """`in_allocation` supposes one, for checking the options of a job that is yet to start."""
        flags = self._with_short_forms_spelt_out()
        step = Step("slurm", 2, 2, 0, "first") if in_allocation else slurm_step()
        step = None if flags.standalone else step
        if step and flags.nnodes is None and step.nodes > 1 and step.tasks != step.nodes:
            _log.warning(
                "srun started %d launchers on %d nodes, so each is a job of its own; for one job, "
                "give srun --ntasks-per-node=1",
                step.tasks,
                step.nodes,
            )
            step = None
        least, most = _node_counts(flags.nnodes or str(step.nodes if step else 1))
        if most == 1:
            return flags._on_one_node()
        if flags.standalone:
            raise UsageError("--standalone is for one node; leave it out, or leave out --nnodes")
        from resil.launch import RendezvousOptions

        run_id = flags.rdzv_id
        if step and not (flags.rdzv_endpoint or flags.master_addr):
            fields, run_id = flags._from_slurm(step), run_id or step.name
        else:
            fields = flags._from_endpoint()
        fields |= _conf(flags.rdzv_conf)
        local_addr = flags.local_addr and flags.local_addr.strip("[]")
        return Place(
            RendezvousOptions(min_nodes=least, max_nodes=most, local_addr=local_addr, **fields),
            run_id,
        )

    def _with_short_forms_spelt_out(self) -> "NodeFlags":
        ignore("--job-id is given", rdzv_id=self.job_id and self.rdzv_id)
        run_id = self.job_id or self.rdzv_id
        if run_id and (len(run_id) > 1000 or not run_id.isprintable()):
            raise UsageError("a job's id is one line of at most 1000 characters")
        flags = replace(self, rdzv_id=None if run_id == "none" else run_id)
        if not self.master:
            return flags
        ignore("--master is given", rdzv_endpoint=self.rdzv_endpoint)
        scheme, _, endpoint = self.master.rpartition("://")
        if scheme not in ("", "http", "etcd"):
            raise UsageError("--master takes HOST:PORT or etcd://HOST:PORT")
        backend = "etcd" if scheme == "etcd" else "c10d"
        return replace(flags, rdzv_endpoint=endpoint, rdzv_backend=backend)

    def _from_slurm(self, step: Step) -> dict[str, Any]:
        if self.rdzv_backend.startswith("etcd"):
            raise UsageError("--rdzv-backend etcd needs --rdzv-endpoint HOST:PORT")
        return {
            "endpoint": f"{step.first_host}:{self.master_port or step.port}",
            "node_rank": step.node_rank if self.node_rank is None else self.node_rank,
            "is_host": step.node_rank == 0,
            "run_name": step.name,
            "rejoin_timeout_s": _SLURM_REJOIN_S,
        }

    def _from_endpoint(self) -> dict[str, Any]:
        from resil.launch._spec.options import Endpoint

        fields: dict[str, Any] = {"node_rank": self.node_rank}
        if self.rdzv_endpoint:
            ignore(
                "--rdzv-endpoint is given",
                master_addr=self.master_addr,
                master_port=self.master_port,
            )
        if self.rdzv_backend != "static":
            backend = "etcd" if self.rdzv_backend == "etcd-v2" else self.rdzv_backend
            if backend == "etcd" and not self.rdzv_id:
                raise UsageError("etcd serves many jobs, so name this one with --rdzv-id")
            return fields | {"backend": backend, "endpoint": self.rdzv_endpoint or "localhost"}
        if self.node_rank is None and not (
            self.rdzv_endpoint or self.master_addr or self.master_port
        ):
            raise UsageError(
                "several nodes need a place to meet; give each the same --rdzv-endpoint HOST:PORT"
            )
        host = (self.master_addr or _LOOPBACK).strip("[]")
        endpoint = Endpoint(host, _STATIC_PORT if self.master_port is None else self.master_port)
        if self.rdzv_endpoint:
            endpoint = Endpoint.parse(self.rdzv_endpoint, _STATIC_PORT)
        is_host = None if self.node_rank is None else self.node_rank == 0
        return fields | {"endpoint": str(endpoint), "is_host": is_host}

    def _on_one_node(self) -> Place:
        """Where the workers' store listens. Port 0 is any free one."""
        from resil.launch._spec.options import Endpoint

        if self.node_rank:
            raise UsageError(f"--node-rank {self.node_rank} needs --nnodes; one node has rank 0")
        host, port = self.master_addr or self.local_addr, self.master_port
        if self.standalone or self.rdzv_backend != "static":
            why = (
                "--standalone picks a free port"
                if self.standalone
                else "one node needs no rendezvous"
            )
            ignore(
                why,
                rdzv_endpoint=self.rdzv_endpoint,
                master_addr=self.master_addr,
                master_port=self.master_port,
            )
            ignore(why, rdzv_backend=self.rdzv_backend not in ("static", "c10d"))
            host, port = self.local_addr, None
        elif self.rdzv_endpoint:
            ignore(
                "--rdzv-endpoint is given",
                master_addr=self.master_addr,
                master_port=self.master_port,
            )
            host, port = Endpoint.parse(self.rdzv_endpoint, _STATIC_PORT)
        ignore("one node needs no rendezvous", rdzv_conf=self.rdzv_conf)
        return Place(None, self.rdzv_id, _loopback_address(host), port or 0)


def workers_under_slurm() -> int | None:
    """One for each GPU, when srun has started one launcher on each node."""
    step, gpus = slurm_step(), os.environ.get("SLURM_GPUS_ON_NODE", "")
    return int(gpus) or None if step and step.tasks == step.nodes and gpus.isdecimal() else None


def _node_counts(text: str) -> tuple[int, int]:
    counts = re.fullmatch(r"(\d{1,9})(?::(\d{1,9}))?", text)
    if not counts or not 0 < int(counts[1]) <= int(counts[2] or counts[1]):
        raise UsageError(f"--nnodes takes N or MIN:MAX, from 1 up, not {text!r}")
    return int(counts[1]), int(counts[2] or counts[1])


def _conf(text: str | None) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for pair in filter(str.strip, (text or "").split(",")):
        typed, _, value = map(str.strip, pair.partition("="))
        key, flag = _OLDER_KEYS.get(typed, typed), f"--rdzv-conf {typed[:40]}"
        if key in ("user", "password"):
            raise UsageError(f"{flag} would show in ps; set RESIL_ETCD_{key.upper()} instead")
        if not value:
            raise UsageError("--rdzv-conf takes KEY=VALUE pairs, as in join_timeout=900,is_host=1")
        if key in _DURATION_KEYS:
            fields[f"{key}_s"] = _values.duration(flag, value)
        elif key in _TEXT_KEYS:
            fields[key] = value
        elif key == "keep_alive_max_attempt":
            fields[key] = _values.integers(flag, value, "5")[0]
        elif key == "is_host":
            fields[key] = _values.boolean(flag, value)
        else:
            known = ", ".join([*_DURATION_KEYS, *_TEXT_KEYS, "keep_alive_max_attempt", "is_host"])
            _log.warning("%s has no effect: resil knows %s", flag, known)
    if "ca_cert" in fields or "ssl_cert" in fields:
        fields.setdefault("protocol", "https")
    return fields


def _loopback_address(host: str | None) -> str:
    from resil.launch._rendezvous import addresses

    if host is None:
        return _LOOPBACK
    if addresses.is_loopback(bare := host.strip("[]")):
        return addresses.numeric(bare)
    _log.warning("using %s, not %s: a job on one node listens on loopback alone", _LOOPBACK, host)
    return _LOOPBACK
