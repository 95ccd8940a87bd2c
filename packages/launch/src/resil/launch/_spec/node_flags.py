"""Reduce the many ways to say where a job's nodes meet to one `RendezvousOptions`."""

import logging
import os
import re
import socket
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from resil.core import UsageError, parse_duration
from resil.core.options import Option, integer, option
from resil.core.system.environment import Step, slurm_step
from resil.launch._spec import addresses, values
from resil.launch._spec.addresses import Endpoint
from resil.launch._spec.options import NODES, RendezvousOptions

_log = logging.getLogger("resil.launch")

_LOOPBACK = "127.0.0.1"
_STATIC_PORT = 29500
_NO_RENDEZVOUS = "one node needs no rendezvous"
_SLURM_REJOIN_S = 30.0  # Slurm replaces no node within a job, so a long wait is useless.

_TIMEOUTS = [f"{what}_timeout" for what in ("join", "rejoin", "last_call", "read", "close")]
_CONF_KEYS: dict[str, Any] = {
    **dict.fromkeys([*_TIMEOUTS, "keep_alive_interval"], parse_duration),
    **dict.fromkeys(["protocol", "ca_cert", "ssl_cert", "ssl_cert_key", "etcd_prefix"], str),
    "keep_alive_max_attempt": integer,
    "is_host": values.boolean,
}
_OLDER_KEYS = {"timeout": "join_timeout", "cacert": "ca_cert"}
_OLDER_KEYS |= {"cert": "ssl_cert", "key": "ssl_cert_key"}


class Place(NamedTuple):
    rendezvous: RendezvousOptions | None
    run_id: str | None
    store_address: str = _LOOPBACK  # Only a job on one node uses this and the port.
    store_port: int = 0


@dataclass(frozen=True, kw_only=True)
class NodeFlags:
    # fmt: off
    nnodes: str | None = option(NODES, "--nnodes N|MIN:MAX",
        "Run on this many nodes. The default is 1, or those of srun.", torchrun=True,
        rivals="standalone")
    rdzv_endpoint: str | None = option(NODES, "--rdzv-endpoint HOST:PORT",
        "The nodes meet here, at one of them or at etcd.", torchrun=True, rivals="master")
    rdzv_backend: str = option(NODES, "--rdzv-backend c10d|etcd",
        "With etcd, the job outlives any of its nodes.", default="static", torchrun=True)
    rdzv_id: str | None = option(NODES, "--rdzv-id ID",
        "The nodes know their job by this name. --job-id is the same.", torchrun=True,
        rivals="job_id")
    rdzv_conf: str | None = option(NODES, "--rdzv-conf KEY=VALUE",
        "Set join_timeout, is_host and more, with commas between.", torchrun=True)
    master: str | None = option(NODES, "--master [etcd://]HOST:PORT",
        "This is short for --rdzv-endpoint with --rdzv-backend.", rivals="rdzv_endpoint")
    job_id: str | None = option(None, "--job-id ID", rivals="rdzv_id")
    master_port: int | None = option(None, "--master-port PORT", "", integer, torchrun=True)
    master_addr: str | None = option(None, "--master-addr HOST", torchrun=True)
    local_addr: str | None = option(None, "--local-addr HOST", torchrun=True)
    node_rank: int | None = option(None, "--node-rank N", "", integer, torchrun=True)
    standalone: bool = option(None, "--standalone", torchrun=True, rivals="nnodes node_rank")
    # fmt: on

    def place(self, in_allocation: bool) -> Place:
        """With `in_allocation`, suppose that srun has started us, to check a future job."""
        flags = self._with_short_forms_spelt_out()
        step = Step("slurm", 2, 2, 0, "first") if in_allocation else slurm_step()
        step = None if flags.standalone else step
        if step and flags.nnodes is None and step.nodes > 1 and step.tasks != step.nodes:
            counts = f"srun started {step.tasks} launchers on {step.nodes} nodes"
            fix = "for one job, give srun --ntasks-per-node=1"
            _log.warning("%s, so each is a job of its own; %s", counts, fix)
            step = None
        least, most = _node_counts(flags.nnodes or str(step.nodes if step else 1))
        if most == 1:
            return flags.on_one_node()
        if flags.standalone:
            raise UsageError("--standalone is for one node; leave it out, or leave out --nnodes")
        run_id = flags.rdzv_id
        if step and not (flags.rdzv_endpoint or flags.master_addr):
            fields, run_id = flags.from_slurm(step), run_id or step.name
        else:
            fields = flags.in_indexed_job().from_endpoint()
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

    def _ignore_master(self, why: str) -> None:
        ignore(why, master_addr=self.master_addr, master_port=self.master_port)

    def from_slurm(self, step: Step) -> dict[str, Any]:
        if self.rdzv_backend.startswith("etcd"):
            raise UsageError("--rdzv-backend etcd needs --rdzv-endpoint HOST:PORT")
        return {
            "endpoint": f"{step.first_host}:{self.master_port or step.port}",
            "node_rank": step.node_rank if self.node_rank is None else self.node_rank,
            "is_host": step.node_rank == 0,
            "run_name": step.name,
            "rejoin_timeout_s": _SLURM_REJOIN_S,
        }

    def in_indexed_job(self) -> "NodeFlags":
        """Kubernetes names the pods JOB-0, JOB-1 and so on, under the domain of their service."""
        index = os.environ.get("JOB_COMPLETION_INDEX", "")
        host = socket.gethostname()
        name, dot, _ = host.partition(".")
        if self.rdzv_endpoint or self.master_addr or not name.endswith(f"-{index}") or not index:
            return self
        domain = (host if dot else socket.getfqdn(host)).removeprefix(name)
        if not domain:
            raise UsageError(
                f"the pod {name} has no domain, so it cannot find the others; set the pod's "
                "subdomain to the name of a headless Service"
            )
        first = f"{name.removesuffix(index)}0{domain}"
        port = self.master_port or _STATIC_PORT
        return replace(
            self, rdzv_endpoint=f"{first}:{port}", master_port=None, node_rank=int(index)
        )

    def from_endpoint(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"node_rank": self.node_rank}
        if self.rdzv_endpoint:
            self._ignore_master("--rdzv-endpoint is given")
        if self.rdzv_backend != "static":
            backend = "etcd" if self.rdzv_backend == "etcd-v2" else self.rdzv_backend
            if backend == "etcd" and not self.rdzv_id:
                raise UsageError("etcd serves many jobs, so name this one with --rdzv-id")
            return fields | {"backend": backend, "endpoint": self.rdzv_endpoint or "localhost"}
        if self.node_rank is None and not (
            self.rdzv_endpoint or self.master_addr or self.master_port
        ):
            raise UsageError(
                "several nodes need a place to meet; give each the same --master HOST:PORT"
            )
        host = (self.master_addr or _LOOPBACK).strip("[]")
        endpoint = Endpoint(host, _STATIC_PORT if self.master_port is None else self.master_port)
        if self.rdzv_endpoint:
            endpoint = Endpoint.parse(self.rdzv_endpoint, _STATIC_PORT)
        is_host = None if self.node_rank is None else self.node_rank == 0
        return fields | {"endpoint": str(endpoint), "is_host": is_host}

    def on_one_node(self) -> Place:
        """Choose where the worker store listens. Port 0 stands for any free one."""
        if self.node_rank:
            raise UsageError(f"--node-rank {self.node_rank} needs --nnodes; one node has rank 0")
        host, port = self.master_addr or self.local_addr, self.master_port
        if self.standalone or self.rdzv_backend != "static":
            why = "--standalone picks a free port" if self.standalone else _NO_RENDEZVOUS
            ignore(why, rdzv_endpoint=self.rdzv_endpoint)
            self._ignore_master(why)
            ignore(why, rdzv_backend=self.rdzv_backend not in ("static", "c10d"))
            host, port = self.local_addr, None
        elif self.rdzv_endpoint:
            self._ignore_master("--rdzv-endpoint is given")
            host, port = Endpoint.parse(self.rdzv_endpoint, _STATIC_PORT)
        ignore(_NO_RENDEZVOUS, rdzv_conf=self.rdzv_conf)
        return Place(None, self.rdzv_id, _loopback_address(host), port or 0)


def ignore(why: str, **given: object) -> None:
    """Tell the user that these options change nothing, for each that was given."""
    for name, value in given.items():
        if value:
            _log.warning("--%s has no effect: %s", name.replace("_", "-"), why)


def workers_under_slurm() -> int | None:
    """Ask for a worker on each GPU, if srun has started one launcher on each node."""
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
        if parse := _CONF_KEYS.get(key):
            name = f"{key}_s" if parse is parse_duration else key
            fields[name] = Option(None, "--rdzv-conf", parse=parse).value_of(value, flag)
        else:
            _log.warning("%s has no effect: resil knows %s", flag, ", ".join(_CONF_KEYS))
    if "ca_cert" in fields or "ssl_cert" in fields:
        fields.setdefault("protocol", "https")
    return fields


def _loopback_address(host: str | None) -> str:
    if host is None:
        return _LOOPBACK
    if addresses.is_loopback(bare := host.strip("[]")):
        return addresses.numeric(bare)
    _log.warning("using %s, not %s: a job on one node listens on loopback alone", _LOOPBACK, host)
    return _LOOPBACK
